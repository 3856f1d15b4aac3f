"""Communication that autograd can run backwards."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainyard_plugins.base.clock import communicating
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.base.sequences import own_tokens


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.axis.sum_(gradient.clone(memory_format=torch.contiguous_format)), None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis) -> Tensor:
        return axis.sum_(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
        ctx.way_back = (received, sent, axis)
        result = rows.new_empty(sum(received), rows.shape[1])
        with communicating():
            dist.all_to_all_single(result, rows.contiguous(), received, sent, group=axis.group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Exchange.apply(gradient, *ctx.way_back), None, None, None


class _SwapParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, parts: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return _swapped(parts, axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _swapped(gradient, ctx.axis), None


def _swapped(parts: Tensor, axis: Axis) -> Tensor:
    result = parts.new_empty(parts.shape)
    with communicating():
        dist.all_to_all_single(result, parts.contiguous(), group=axis.group)
    return result


def swap_parts(parts: Tensor, axis: Axis) -> Tensor:
    """Sends `parts[r]` to rank r, and returns what each rank has sent here."""
    return _SwapParts.apply(parts, axis)


def _gathered(part: Tensor, axis: Axis) -> Tensor:
    parts = part.new_empty(axis.size, *part.shape)
    with communicating():
        dist.all_gather_into_tensor(parts.flatten(0, 1), part.contiguous(), group=axis.group)
    return parts.movedim(0, 1).flatten(1, 2)


def _summed_part(whole: Tensor, axis: Axis) -> Tensor:
    own_tokens(whole, axis)  # refuses rows that do not divide
    parts = whole.unflatten(1, (axis.size, -1)).movedim(1, 0).contiguous()
    own = torch.empty_like(parts[0])
    with communicating():
        dist.reduce_scatter_tensor(own, parts.flatten(0, 1), group=axis.group)
    return own


def _own_part(whole: Tensor, axis: Axis) -> Tensor:
    return own_tokens(whole, axis).clone(memory_format=torch.contiguous_format)


class _AlongSequence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, axis: Axis, forwards: Any, backwards: Any) -> Tensor:
        ctx.axis, ctx.backwards = axis, backwards
        return forwards(tensor, axis)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.backwards(gradient, ctx.axis), None, None, None


def gather_and_spread(part: Tensor, axis: Axis) -> Tensor:
    """Joins the ranks' parts of each sequence (dimension 1) for split layers, as `spread` would hand over the whole."""
    return _AlongSequence.apply(part, axis, _gathered, _summed_part) if axis.size > 1 else part


def sum_and_scatter(whole: Tensor, axis: Axis) -> Tensor:
    """Adds up the ranks' partial results, and leaves each rank its part of each sequence."""
    return _AlongSequence.apply(whole, axis, _summed_part, _gathered) if axis.size > 1 else whole


def gather_sequence(part: Tensor, axis: Axis) -> Tensor:
    """Joins the ranks' parts of each sequence into a replicated tensor."""
    return _AlongSequence.apply(part, axis, _gathered, _own_part) if axis.size > 1 else part


def scatter_sequence(whole: Tensor, axis: Axis) -> Tensor:
    """Leaves each rank its part of each sequence of a replicated tensor."""
    return _AlongSequence.apply(whole, axis, _own_part, _gathered) if axis.size > 1 else whole


def spread(tensor: Tensor, axis: Axis) -> Tensor:
    """Hands a replicated tensor to split layers. Each rank finds a part of its gradient."""
    return _Spread.apply(tensor, axis) if axis.size > 1 else tensor


def sum_parts(tensor: Tensor, axis: Axis) -> Tensor:
    """Adds up the ranks' partial results into a replicated tensor."""
    return _Sum.apply(tensor, axis) if axis.size > 1 else tensor


def exchange(rows: Tensor, sent: list[int], received: list[int], axis: Axis) -> Tensor:
    return _Exchange.apply(rows, sent, received, axis) if axis.size > 1 else rows
