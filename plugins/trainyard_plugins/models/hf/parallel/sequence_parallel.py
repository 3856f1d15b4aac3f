"""Leaves each tp rank a part of every sequence, from the first block to the last, outside attention and MLP."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from trainyard_plugins.base.collectives import gather_sequence, scatter_sequence
from trainyard_plugins.base.mesh import Axis

Collective = Callable[[Tensor, Axis], Tensor]


def before(module: nn.Module, collective: Collective, tp: Axis) -> None:
    """Applies a collective to the hidden state that a module gets."""

    def change(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args:
            return (collective(args[0], tp), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": collective(kwargs["hidden_states"], tp)}

    module.register_forward_pre_hook(change, with_kwargs=True)


def after(module: nn.Module, collective: Collective, tp: Axis) -> None:
    """Applies a collective to the hidden state that a module gives."""

    def change(_module: nn.Module, _args: Any, result: Any) -> Any:
        if isinstance(result, tuple):
            return (collective(result[0], tp), *result[1:])
        return collective(result, tp)

    module.register_forward_hook(change)


def members(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the modules that a block calls."""
    for child in module.children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from members(child)
        else:
            yield child


def split_stream(blocks: Sequence[nn.Module], regions: Collection[nn.Module], tp: Axis) -> list[nn.Parameter]:
    """Returns the parameters that see only a part of the tokens. The `regions` gather and scatter by themselves."""
    before(blocks[0], scatter_sequence, tp)
    after(blocks[-1], gather_sequence, tp)
    on_parts: list[nn.Parameter] = []
    for block in blocks:
        on_parts += block.parameters(recurse=False)
        for member in members(block):
            if member in regions:
                continue
            if all(parameter.ndim < 2 for parameter in member.parameters()):  # a norm
                on_parts += member.parameters()
            else:
                before(member, _gather_rows, tp)
                after(member, scatter_sequence, tp)
    return on_parts


def _gather_rows(part: Tensor, tp: Axis) -> Tensor:
    if part.ndim != 3:
        raise NotImplementedError("its blocks do not keep the tokens in rows")
    return gather_sequence(part, tp)
