"""Rotary positions, which turn each element of a head's first half together with its partner in the second."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainyard_plugins.base.formulas import Formula
from trainyard_plugins.models.fused import stays_plain


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`cos` and `sin` broadcast over `x`. If they are narrower than a head, the rest of it stays as it is."""
    if stays_plain(x) or cos.requires_grad:
        return _turn(x, cos, sin, False)
    return _Rotation.apply(x, cos, sin)


def _turn(x: Tensor, cos: Tensor, sin: Tensor, backwards: bool) -> Tensor:
    half, rest = sin.shape[-1] // 2, x.shape[-1] - sin.shape[-1]
    first, second = -sin[..., :half], sin[..., half:]
    if backwards:
        first, second = second, first
    result = x * (F.pad(cos, (0, rest), value=1.0) if rest else cos)
    result[..., :half].addcmul_(x[..., half : 2 * half], first)
    result[..., half : 2 * half].addcmul_(x[..., :half], second)
    return result.to(x.dtype)


TURN = Formula(_turn, lambda draw: (draw(2, 256, 16, 128), draw(2, 256, 1, 128), draw(2, 256, 1, 128), False))


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return TURN(x, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return TURN(gradient, *ctx.saved_tensors, True), None, None
