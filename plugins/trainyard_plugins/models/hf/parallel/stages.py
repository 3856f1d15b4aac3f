"""One pipeline stage of a transformers model, by the family's own plan.

Every stage runs the model's own forward, which makes the masks and positions. It starts at the stage's first block,
and ends after its last.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from trainyard_plugins.base.blueprint import Placements
from trainyard_plugins.base.mesh import ALONE
from trainyard_plugins.models.hf.anatomy import text_blocks, towers
from trainyard_plugins.models.hf.parallel.sequence_parallel import after, before


def ends(model: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    """Returns the modules of the first stage and of the last, or raises NotImplementedError with the cause."""
    modules, blocks = dict(model.named_modules()), text_blocks(model)
    planned = [modules[name] for name in dict.fromkeys(_planned_names(model)) if name in modules]
    stack = next((module for module in planned if isinstance(module, nn.ModuleList) and list(module) == blocks), None)
    if stack is None:
        raise NotImplementedError("transformers has no plan that lists its blocks for a pipeline")
    head = getattr(model, "score", None) or model.get_output_embeddings()
    first = [module for module in planned[: planned.index(stack)] if module is not head] + towers(model)
    last = [*planned[planned.index(stack) + 1 :], head]
    placed = {parameter for module in (*first, stack, *last) for parameter in module.parameters()}
    for name, parameter in model.named_parameters():
        if parameter not in placed:
            raise NotImplementedError(f"its plan in transformers gives {name} no stage")
    return first, last


def _planned_names(model: Any) -> Iterator[str]:
    for prefix, module in model.named_modules():
        yield from (f"{prefix}.{name}".removeprefix(".") for name in getattr(module, "_pp_plan", None) or ())


class _Done(Exception):
    pass


class Stage:
    def __init__(self, model: Any, layers: range) -> None:
        """Takes the other stages' parameters out of the model."""
        blocks, (first, last) = text_blocks(model), ends(model)
        self.blocks = [blocks[index] for index in layers]
        self.is_first, self.is_last = layers.start == 0, layers.stop == len(blocks)
        self.width = model.get_input_embeddings().embedding_dim
        at_first, at_last = ({weight for module in end for weight in module.parameters()} for end in (first, last))
        self.tied = at_first & at_last
        self.incoming: Tensor | None = None
        self.outgoing: Tensor | None = None
        self.stand_in: Tensor | None = None
        foreign = [block for block in blocks if block not in self.blocks]
        for module in (*foreign, *([] if self.is_first else first), *([] if self.is_last else last)):
            for held in (module._modules, module._parameters, module._buffers):
                held.clear()
            # DeepSpeed prints the model, and a norm would look for its weight.
            module.extra_repr = str  # type: ignore[method-assign]
        for block in foreign:
            for hooks in (block._forward_pre_hooks, block._forward_hooks):
                hooks.clear()
            block.forward = lambda *_, **__: self.stand_in
        if not self.is_first:
            before(self.blocks[0], self._take_incoming, ALONE)
        if not self.is_last:
            after(self.blocks[-1], self._stop, ALONE)

    def own(self, model: Any, placements: Placements) -> Placements:
        return {
            parameter: replace(placements[parameter], tied_across_stages=parameter in self.tied)
            for parameter in model.parameters()
        }

    def starting_from(self, incoming: Tensor | None, inputs: dict[str, Any]) -> dict[str, Any]:
        """Returns the model's inputs. On a later stage, the embeddings only give the shape."""
        if incoming is None:
            return inputs
        others: dict[str, Any] = {name: value for name, value in inputs.items() if name != "input_ids"}
        self.incoming, self.stand_in = incoming, incoming.new_zeros(()).expand(*inputs["input_ids"].shape, self.width)
        return others | {"inputs_embeds": self.stand_in}

    def _take_incoming(self, *_: Any) -> Tensor:
        incoming, self.incoming = self.incoming, None
        assert incoming is not None
        return incoming

    def result_of(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        with suppress(_Done):
            model(**inputs)
        result, self.outgoing = self.outgoing, None
        assert result is not None
        return result

    def _stop(self, hidden: Tensor, *_: Any) -> Tensor:
        self.outgoing = hidden
        raise _Done
