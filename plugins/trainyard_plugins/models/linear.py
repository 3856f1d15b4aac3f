"""The product of a linear layer, which a converter may replace whatever the layer does around it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainyard_plugins.base.products import multiply, prefers_onednn

Multiply = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # the input, the weight and the bias


def product(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """A converter sets `layer.multiply` to a function with the parameters of F.linear."""
    return getattr(layer, "multiply", linear)(x, layer.weight, bias)


def linear_forward(layer: Any, input: Tensor) -> Tensor:
    return product(layer, input, layer.bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not prefers_onednn(x.device, x.dtype) or torch.is_autocast_enabled("cpu"):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias)


def shaped_like(rows: Tensor, x: Tensor) -> Tensor:
    """Gives new rows the leading dimensions of `x`. A model may change the result in place, unlike a view."""
    return torch.ops.aten._unsafe_view(rows, (*x.shape[:-1], rows.shape[1]))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return shaped_like(products(rows, weight.T, bias), x)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), gradient, needs = ctx.saved_tensors, outer.reshape(-1, outer.shape[-1]), ctx.needs_input_grad
        return (
            shaped_like(products(gradient, weight), outer) if needs[0] else None,
            products(gradient.T, rows) if needs[1] else None,
            gradient.sum(0) if needs[2] else None,
        )


def products(
    left: Tensor, right: Tensor, bias: Tensor | None = None, low: Tensor | None = None, up: Tensor | None = None
) -> Tensor:
    """Returns `left @ right + bias + low @ up`. As one operator, selective recomputation keeps it as one result."""
    return torch.ops.trainyard.products(left, right, bias, low, up)


def _products(left: Tensor, right: Tensor, bias: Tensor | None, low: Tensor | None, up: Tensor | None) -> Tensor:
    result = multiply(left, right, bias)
    return result if low is None or up is None else result.addmm_(low, up)


_library = torch.library.Library("trainyard", "FRAGMENT")
_library.define("products(Tensor left, Tensor right, Tensor? bias, Tensor? low, Tensor? up) -> Tensor")
_library.impl("products", _products, "CompositeExplicitAutograd")
_library.impl("products", lambda left, right, *_: left.new_empty(left.shape[0], right.shape[1]), "Meta")
