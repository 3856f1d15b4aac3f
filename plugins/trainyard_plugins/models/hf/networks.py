"""How a transformers model is run on a packed batch."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from trainyard.plan.survey import PACKED, PACKED_ROUTES, PADDED
from trainyard_plugins.base.batch import Batch, on_host, send, with_positions
from trainyard_plugins.base.blueprint import Output
from trainyard_plugins.base.mesh import ALONE, Axis
from trainyard_plugins.base.sequences import own_tokens
from trainyard_plugins.models.attention import Documents
from trainyard_plugins.models.hf.attention import attention_arguments, install_attention, keep_own_attention
from trainyard_plugins.models.hf.parallel.context_parallel import balanced_over_whole_rows
from trainyard_plugins.models.hf.parallel.stages import Stage
from trainyard_plugins.models.hf.sight import has_images, in_rows, seeing
from trainyard_plugins.models.hf.state import Separation, StateReset
from trainyard_plugins.models.hf.unpacking import PADDING, idle_pass, padding_of, unpack
from trainyard_plugins.objectives.criterion import Criterion
from trainyard_plugins.objectives.predictions import HiddenStates, ModelOutput
from trainyard_plugins.objectives.softmax import Vocabulary
from trainyard_plugins.objectives.split import joined


def network_for(
    route: str,
    model: Any,
    criterion: Criterion,
    in_step: Axis = ALONE,
    context: Axis = ALONE,
    with_bounds: Collection[str] = (),
) -> Any:
    """The ranks of `in_step` must all run the model equally often. Those of `context` share each packed row."""
    if route in PACKED_ROUTES:
        return (ChunkedNetwork if route == PACKED else PackedNetwork)(model, criterion, context, with_bounds)
    return UnpackedNetwork(model, criterion, in_step, pads=route == PADDED)


def output_vocabulary(model: Any) -> Vocabulary:
    softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return Vocabulary(model.get_output_embeddings().out_features, softcap=softcap)


def balancing_weight(model: Any) -> float:
    """Returns 0 for a model that gives no balancing loss."""
    settings = model.config.get_text_config()
    return getattr(settings, "router_aux_loss_coef", 0.0) if getattr(settings, "output_router_logits", False) else 0.0


class PackedNetwork(nn.Module):
    """Documents stay packed, and go through our attention function."""

    def __init__(self, model: Any, criterion: Criterion, context: Axis, with_bounds: Collection[str]) -> None:
        super().__init__()
        self.context, self.state = context, StateReset(model, with_bounds)
        self.stage: Stage | None = None  # set once the model has been cut for a pipeline
        self.own_attention = model.config._attn_implementation
        self.model, self.criterion, self.attention = model, criterion, install_attention(model)
        self.balancing_weight = balancing_weight(model)
        if self.balancing_weight:  # a hook collects the routers' logits, and the compiler cannot follow it
            for name, module in model.named_modules():
                if name.endswith(".experts"):
                    module.stays_eager = True
        fuse_gelu(model)

    @contextmanager
    def for_generation(self) -> Iterator[Any]:
        """Gives the model back its own attention, mixers and output layer."""
        head, self.state.separation = vars(self.model.get_output_embeddings()), None
        ours = head.pop("forward", None)
        self.model.set_attn_implementation(self.own_attention)
        yield self.model
        install_attention(self.model)
        if ours:
            head["forward"] = ours

    def forward(self, batch: Batch, incoming: Tensor | None, loss_weight: float) -> Output:
        tokens = self.criterion.objective.inputs(batch)
        placed, real = with_positions(batch, tokens), None
        if self.balancing_weight:
            needed = self.criterion.objective.needed_tokens(on_host(batch))
            real = send(~padding_of(on_host(placed)["position_ids"], needed), tokens.device)
        own, positions = (own_tokens(rows, self.context).contiguous() for rows in (tokens, placed["position_ids"]))
        inputs: dict[str, Any] = {"input_ids": own, "position_ids": positions, "use_cache": False}
        inputs |= attention_arguments(placed, real, self.context)
        with seeing(self.model, inputs, batch) if has_images(batch) else nullcontext(inputs) as inputs:
            self.state.separation = Separation(inputs["documents"], inputs["input_ids"].shape)
            if self.stage:
                inputs = self.stage.starting_from(incoming, inputs)
                if not self.stage.is_last:
                    return Output(self.stage.result_of(self.model, inputs), None)
            with balanced_over_whole_rows(self.model, real, self.context):
                result, loss = self._run(inputs, own.shape, batch, loss_weight)
        count = self.criterion.objective.count(on_host(batch)) if self.balancing_weight and self.training else 0
        if count and getattr(result, "aux_loss", None) is not None:
            loss = loss + result.aux_loss * (self.balancing_weight * count)
        return Output(None, loss)

    def _run(self, inputs: dict[str, Any], rows: torch.Size, batch: Batch, loss_weight: float) -> tuple[Any, Tensor]:
        result = self.model(**inputs)
        prediction = joined(ModelOutput(in_rows(result.logits, rows)), self.context)
        return result, self.criterion(prediction, batch, loss_weight)


class _Catcher(nn.Module):
    """Stands in for the output layer while the model runs, and keeps its input."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = torch.empty(0, dtype=dtype)  # Mamba asks for its format

    def forward(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden.detach()[..., :0]


class ChunkedNetwork(PackedNetwork):
    """The logits never exist whole."""

    def __init__(self, model: Any, criterion: Criterion, context: Axis, with_bounds: Collection[str]) -> None:
        super().__init__(model, criterion, context, with_bounds)
        head = model.get_output_embeddings()
        self.head_name = next(name for name, module in model.named_modules() if module is head)
        # The loss is the layer's own forward, so that ZeRO stage 3 gathers its weight.
        head.forward = partial(self._loss_sum, head, output_vocabulary(model))

    def _loss_sum(self, head: Any, vocabulary: Vocabulary, hidden: Tensor, batch: Batch, loss_weight: float) -> Tensor:
        prediction = joined(HiddenStates(hidden, head.weight, vocabulary), self.context)
        return self.criterion(prediction, batch, loss_weight)

    def _run(self, inputs: dict[str, Any], rows: torch.Size, batch: Batch, loss_weight: float) -> tuple[Any, Tensor]:
        head = self.model.get_submodule(self.head_name)
        catcher = _Catcher(head.weight.dtype)
        self.model.set_submodule(self.head_name, catcher)
        try:
            result = self.model(**inputs)
        finally:
            self.model.set_submodule(self.head_name, head)
        return result, head(in_rows(catcher.hidden, rows), batch, loss_weight)


class UnpackedNetwork(nn.Module):
    """Each document gets a row of its own, as the model would attend, or carry a state, from one into the next."""

    def __init__(self, model: Any, criterion: Criterion, in_step: Axis, pads: bool) -> None:
        super().__init__()
        self.model, self.criterion, self.in_step, self.pads = model, criterion, in_step, pads
        self.attention, self.balancing_weight = keep_own_attention(model), balancing_weight(model)

    def for_generation(self) -> AbstractContextManager[Any]:
        return nullcontext(self.model)

    def forward(self, batch: Batch, incoming: Tensor | None, loss_weight: float) -> Output:
        tokens, needed = self.criterion.objective.inputs(batch), self.criterion.objective.needed_tokens(on_host(batch))
        # A balancing loss would count the padding, so such a model sees no row but the document's own.
        documents = Documents.of(with_positions(batch, tokens))
        passes = unpack(documents, needed, shortest=0.0 if self.pads else 1.0, one_by_one=bool(self.balancing_weight))
        most = max(1, *self.in_step.gather(len(passes)))
        while len(passes) < most:
            passes.append(idle_pass())

        logits, imbalance = None, 0.0
        for places in passes:
            targets = send(places.masked_fill(places == PADDING, tokens.numel()).flatten(), tokens.device)
            rows = torch.cat([tokens.flatten(), tokens.new_zeros(1)])[targets].view(places.shape)
            result = self.model(input_ids=rows, use_cache=False)
            if logits is None:  # with one spare row, which takes the padding
                logits = result.logits.new_zeros(tokens.numel() + 1, result.logits.shape[-1])
            logits.index_add_(0, targets, result.logits.flatten(0, 1))
            if self.training and getattr(result, "aux_loss", None) is not None:
                imbalance += result.aux_loss * int(needed.flatten()[places[places != PADDING]].sum())
        assert logits is not None
        loss = self.criterion(ModelOutput(logits[:-1].unflatten(0, tokens.shape)), batch, loss_weight)
        terms_per_token = self.criterion.objective.count(on_host(batch)) / max(1, int(needed.sum()))
        return Output(None, loss + imbalance * (self.balancing_weight * terms_per_token))


def fuse_gelu(model: nn.Module) -> None:
    """The same function, in one pass over memory and not eight."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation):
            model.set_submodule(name, nn.GELU(approximate="tanh"))
