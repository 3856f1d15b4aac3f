"""Each kind of model as one plain process would run it."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from trainyard.plan import Plan
from trainyard.plan.survey import PACKED_ROUTES
from trainyard.plan.trainable import freezes
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.base.boxes import Box
from trainyard_plugins.models.build import chosen_builder
from trainyard_plugins.models.custom import build_model
from trainyard_plugins.objectives.criterion import Criterion
from trainyard_plugins.objectives.predictions import ModelOutput
from trainyard_plugins.objectives.tasks import load_objective
from trainyard_plugins.training.unsplit import unsplit_model
from trainyard_plugins.verification.plain_decoder import PlainDecoder
from trainyard_plugins.verification.plain_fp8 import convert_plainly, plain_product
from trainyard_plugins.verification.plain_images import PlainImages
from trainyard_plugins.verification.plain_pairs import PlainPairs
from trainyard_plugins.verification.plain_rollouts import PlainDistillation, PlainPolicy

LossSum = Callable[[Batch], Tensor]
PlainModel = tuple[dict[str, nn.Parameter], LossSum]


class PlainLoss:
    """The plain form of each loss of ours or, as it has no other definition, the user's own task."""

    def __init__(self, plan: Plan) -> None:
        asked = plan.config.task
        self.own = load_objective(plan.config) if asked.is_own or asked.kind != "causal_lm" else None
        self.pairs = PlainPairs(asked) if asked.requires.pairs and not asked.is_own else None
        self.policy = PlainPolicy(plan.config) if asked.is_grpo else None
        self.of_tokens = PlainDistillation(plan.config) if asked.is_distill else self.policy

    def inputs(self, batch: Batch) -> Tensor:
        return self.own.inputs(batch) if self.own else batch["input_ids"]

    def needed(self, batch: Batch) -> Tensor:
        return self.own.needed_tokens(batch) if self.own else batch["labels"] >= 0

    def count(self, batch: Batch) -> int:
        if self.of_tokens:
            return self.of_tokens.count(batch)
        return self.own.count(batch) if self.own else int(self.needed(batch).sum())

    def sum(self, output: Any, batch: Batch) -> Tensor:
        if plain := self.pairs or self.of_tokens:
            return plain.sum(output, batch)
        if self.own:
            return Criterion(self.own)(ModelOutput(output), batch, 1.0)
        logits = getattr(output, "logits", output)
        return F.cross_entropy(logits.flatten(0, -2), batch["labels"].flatten(), reduction="sum")


def switch_off_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0


def plain_model(plan: Plan, start: Mapping[str, Tensor], loss: PlainLoss) -> PlainModel:
    """`start` holds the trained parameters."""
    if plan.config.model.is_built_in:
        return _decoder(plan, start, loss)
    if plan.config.model.is_hugging_face:
        return _hugging_face(plan, start, loss)
    if chosen_builder(plan):
        return _whole_blueprint(plan)
    model = build_model(plan)
    switch_off_dropout(model)
    convert_plainly(model, plan)
    return dict(model.named_parameters()), lambda batch: loss.sum(model(loss.inputs(batch)), batch)


def _positions(batch: Batch, tokens: Tensor) -> Tensor:
    return batch.get("position_ids", torch.arange(tokens.shape[1]).expand_as(tokens))


def _decoder(plan: Plan, start: Mapping[str, Tensor], loss: PlainLoss) -> PlainModel:
    assert plan.shape is not None
    weights = {name: nn.Parameter(values.clone()) for name, values in start.items()}
    if freezes(plan.config):
        blueprint, source = unsplit_model(plan)
        for part in blueprint.placements.values():
            if part.name not in start:
                weights[part.name] = nn.Parameter(source.read(part.name, part.box).float(), requires_grad=False)
    decoder = PlainDecoder(weights, plan.shape, plain_product(plan))

    def loss_sum(batch: Batch) -> Tensor:
        tokens = loss.inputs(batch)
        logits, imbalances = decoder(tokens, _positions(batch, tokens))
        total = loss.sum(logits, batch)
        for row, imbalance in enumerate(imbalances if plan.config.has_effect("model.aux_loss_weight") else ()):
            count = loss.count({name: field[row, None] for name, field in batch.items()})
            total = total + plan.config.model.aux_loss_weight * count * imbalance
        return total

    return weights, loss_sum


def transformers_model(plan: Plan) -> tuple[Any, dict[str, nn.Parameter]]:
    """Returns an ordinary fp32 model with random weights, and its parameters by their names in checkpoints."""
    from trainyard_plugins.models.converters.lora import add_adapters, stored_name
    from trainyard_plugins.models.hf.architecture import from_config
    from trainyard_plugins.models.hf.classifier import classifier
    from trainyard_plugins.models.hf.starting_weights import starting_config

    model = (classifier if plan.config.task.has_score_head else from_config)(
        starting_config(plan), attn_implementation="eager"
    )
    if plan.config.lora.rank:
        add_adapters(model, plan.config.lora)
    return model, {stored_name(name): parameter for name, parameter in model.named_parameters()}


def _round_frozen(model: Any, kind: str, with_experts: bool) -> None:
    """Each frozen weight goes through bitsandbytes and back. Only the choice of layers is the run's own."""
    from bitsandbytes import functional as bnb

    from trainyard_plugins.models.converters.quantized import linear_layers
    from trainyard_plugins.models.hf.parallel.experts import expert_stacks

    matrices = [
        layer.weight if isinstance(layer, nn.Linear) else layer.weight.T for layer in linear_layers(model).values()
    ]
    for experts, name in expert_stacks(model).values() if with_experts else ():
        matrices += [matrix.T if experts.is_transposed else matrix for matrix in getattr(experts, name)]
    for matrix in matrices:
        if matrix.requires_grad:
            continue
        if kind == "nf4":
            codes, state = bnb.quantize_4bit(matrix.contiguous(), compress_statistics=True, quant_type="nf4")
            matrix.copy_(bnb.dequantize_4bit(codes, state))
        else:
            matrix.copy_(bnb.int8_vectorwise_dequant(*bnb.int8_vectorwise_quant(matrix.half().contiguous())[:2]))


def _hugging_face(plan: Plan, start: Mapping[str, Tensor], loss: PlainLoss) -> PlainModel:
    model, weights = transformers_model(plan)
    switch_off_dropout(model.train())
    convert_plainly(model, plan)
    if frozen := weights.keys() - start.keys():
        _, source = unsplit_model(plan)
        for name in frozen:
            weights[name].detach().copy_(source.read(name, Box.whole(weights[name].shape)))
            weights[name].requires_grad_(False)
    if plan.config.model.quantize != "none":
        _round_frozen(model, plan.config.model.quantize, plan.quantizes_experts)

    seen = PlainImages(plan)

    def balancing(result: Any) -> Any:
        imbalance = getattr(result, "aux_loss", None)
        return 0.0 if imbalance is None else imbalance * model.config.get_text_config().router_aux_loss_coef

    def balancing_over_all(documents: Sequence[Tensor]) -> Any:
        rows = pad_sequence(list(documents), batch_first=True)
        is_real = pad_sequence([torch.ones_like(document) for document in documents], batch_first=True)
        return balancing(model(input_ids=rows, attention_mask=is_real, use_cache=False))

    def run_alone(document: Tensor, images: Sequence[Any]) -> Any:
        if not plan.config.task.has_score_head:
            return model(input_ids=document[None], use_cache=False, **seen.arguments(document, images))
        if not loss.pairs:  # the user's objective may read any token's score
            return SimpleNamespace(logits=model.score(model.base_model(input_ids=document[None], use_cache=False)[0]))
        # The classifier finds the token to score by itself. Its one score stands at every place.
        model.config.get_text_config().pad_token_id = plan.data and plan.data.pad_token
        score = model(input_ids=document[None], use_cache=False).logits
        return SimpleNamespace(logits=score.expand(1, len(document), 1))

    def each_document_alone(batch: Batch) -> Tensor:
        tokens, needed = loss.inputs(batch), loss.needed(batch).flatten()
        cuts = (_positions(batch, tokens).flatten() == 0).nonzero().flatten()[1:].tolist()
        documents, counts = tokens.flatten().tensor_split(cuts), [part.sum() for part in needed.tensor_split(cuts)]
        results = list(map(run_alone, documents, seen.of_documents(batch, len(documents))))
        logits = torch.cat([result.logits[0] for result in results]).unflatten(0, tokens.shape)
        if plan.route in PACKED_ROUTES and getattr(results[0], "aux_loss", None) is not None:
            ends = [*cuts, tokens.numel()]  # a row's last document is padding, unless it has something to learn
            is_real = [count or end % tokens.shape[1] for count, end in zip(counts, ends, strict=True)]
            balance = balancing_over_all(list(compress(documents, is_real))) if any(counts) else 0.0
        else:
            weighted = (balancing(result) * count for result, count in zip(results, counts, strict=True))
            balance = sum(weighted) / needed.sum().clamp(min=1)
        return loss.sum(logits, batch) + balance * loss.count(batch)

    return weights, each_document_alone


def _whole_blueprint(plan: Plan) -> PlainModel:
    """A plugin that builds its own part builds all of it for one process."""
    blueprint, source = unsplit_model(plan)
    for parameter, part in blueprint.placements.items():
        values = source.read(part.name, part.box).to(torch.float32, copy=True)
        torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
    switch_off_dropout(blueprint.network)
    weights = {part.name: parameter for parameter, part in blueprint.placements.items()}
    return weights, lambda batch: blueprint.network(batch, None, 1.0).loss_sum
