"""The activation of a gated MLP. Backward computes it again, and so keeps one wide tensor less."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainyard_plugins.base.formulas import Formula
from trainyard_plugins.models.fused import stays_plain

aten = torch.ops.aten
# Each with its backward.
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "silu": (F.silu, aten.silu_backward),
    "gelu": (F.gelu, aten.gelu_backward),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), partial(aten.gelu_backward, approximate="tanh")),
}


def gated(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    if stays_plain(gate):
        return ACTIVATIONS[activation][0](gate) * up
    return _Gated.apply(gate, up, activation)


def _gate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation][0](gate).mul_(up)


def _gate_gradients(gradient: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return ACTIVATIONS[activation][1](gradient, gate).mul_(up), _gate(gate, gradient, activation)


GATE = Formula(_gate, lambda draw: (draw(512, 4096), draw(512, 4096), "silu"))
GATE_GRADIENTS = Formula(_gate_gradients, lambda draw: (draw(512, 4096), draw(512, 4096), draw(512, 4096), "silu"))


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return aten._unsafe_view(GATE(gate.flatten(0, -2), up.flatten(0, -2), activation), gate.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows = (part.flatten(0, -2) for part in (gradient, *ctx.saved_tensors))
        of_gate, of_up = GATE_GRADIENTS(*rows, ctx.activation)
        return of_gate.view(gradient.shape), of_up.view(gradient.shape), None
