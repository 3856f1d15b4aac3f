"""A linear layer with a LoRA adapter. The scale and both additions ride on products, and take no pass of their own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainyard_plugins.base.dtypes import autocast_dtype
from trainyard_plugins.models.linear import products, shaped_like

NAME = "default"  # PEFT's, for a model's one adapter
Decode = Callable[[Tensor, Tensor], Tensor]  # from what a layer stores, and the tensor that it is for, to its matrix


def adapted_forward(layer: Any, x: Tensor) -> Tensor:
    """Takes the place of the forward of PEFT's layer."""
    base, down, up, dropout = layer.base_layer, layer.lora_A[NAME], layer.lora_B[NAME], layer.lora_dropout[NAME]
    scale, dropped = layer.scaling[NAME], dropout(x) if isinstance(dropout, nn.Dropout) and layer.training else None
    if not _is_a_product(up):  # tp gathers its result
        return torch.add(base(x), up(down(x if dropped is None else dropped)), alpha=scale)
    if _is_a_product(down) and (stored := _stored(base)) and autocast_dtype(x) == x.dtype == down.weight.dtype:
        return _Adapted.apply(x, dropped, down.weight, up.weight, scale, base.bias, *stored)
    result, low = base(x), down(x if dropped is None else dropped)
    return result.flatten(0, -2).addmm(low.flatten(0, -2), up.weight.T, alpha=scale).view(result.shape)


def _is_a_product(layer: Any) -> bool:
    """Says whether neither tp nor fp8 has changed a linear layer."""
    is_plain = "forward" not in vars(layer) or getattr(layer, "only_multiplies", False)
    return type(layer) is nn.Linear and is_plain and not hasattr(layer, "multiply")


def _stored(base: Any) -> tuple[Tensor, Decode] | None:
    if hasattr(base, "decode"):
        return base.packed, base.decode
    return (base.weight, _as_it_is) if _is_a_product(base) else None


def _as_it_is(weight: Tensor, _needed_by: Tensor) -> Tensor:
    return weight


class _Adapted(torch.autograd.Function):
    """The layer's own weight and bias are frozen."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        down: Tensor,
        up: Tensor,
        scale: float,
        bias: Tensor | None,
        stored: Tensor,
        decode: Decode,
    ) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        seen = rows if dropped is None else dropped.reshape(rows.shape)
        low = products(seen, down.T) * scale
        ctx.save_for_backward(seen, low, down, up, stored)
        ctx.scale, ctx.decode, ctx.drops = scale, decode, dropped is not None
        return shaped_like(products(rows, decode(stored, rows).T, bias, low, up.T), x)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        seen, low, down, up, stored = ctx.saved_tensors
        gradient = outer.reshape(-1, outer.shape[-1])
        of_low = products(gradient, up) * ctx.scale
        of_x = of_dropped = None
        if ctx.needs_input_grad[0]:
            adapters_part = () if ctx.drops else (of_low, down)
            of_x = shaped_like(products(gradient, ctx.decode(stored, gradient), None, *adapters_part), outer)
        if ctx.needs_input_grad[1]:
            of_dropped = shaped_like(products(of_low, down), outer)
        return of_x, of_dropped, products(of_low.T, seen), products(low.T, gradient).T, None, None, None, None
