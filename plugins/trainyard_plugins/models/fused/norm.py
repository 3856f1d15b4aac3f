"""RMSNorm, computed in fp32. Backward keeps the input and one number for each row."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainyard_plugins.base.formulas import Formula
from trainyard_plugins.models.fused import stays_plain


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """The gains are `offset + weight`. That sum is made in fp32, as half precision would lose a small weight."""
    if not offset and (x.device.type == "cuda" or stays_plain(x)):  # on a GPU, torch has a kernel
        return F.rms_norm(x, weight.shape, weight, eps)
    return _RmsNorm.apply(x, weight, eps, offset)


def _normalise(rows: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float32)
    scales = (lengths.square() / rows.shape[1] + eps).rsqrt()
    return _times(rows * scales, weight.float() + offset, rows.dtype), scales


def _norm_gradients(
    gradient: Tensor, rows: Tensor, weight: Tensor, scales: Tensor, offset: float, trains: bool
) -> tuple[Tensor, Tensor | None]:
    normal, gains = rows * scales, weight.float() + offset
    along = normal * gradient
    means, of_weight = along.mv(gains)[:, None] / rows.shape[1], along.sum(0).to(weight.dtype) if trains else None
    del along
    return _times(normal.mul_(-means).addcmul_(gradient, gains), scales, rows.dtype), of_weight


def _times(values: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Uses up `values`, and rounds in the same pass."""
    if values.dtype == dtype or torch.compiler.is_compiling():
        return values.mul_(factors).to(dtype)
    return torch.mul(values, factors, out=torch.empty_like(values, dtype=dtype))


NORMALISE = Formula(_normalise, lambda draw: (draw(512, 2048), draw(2048), 1e-6, 1.0))
NORM_GRADIENTS = Formula(
    _norm_gradients, lambda draw: (draw(512, 2048), draw(512, 2048), draw(2048), draw(512, 1).float(), 1.0, True)
)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        rows = x.reshape(-1, len(weight))
        result, scales = NORMALISE(rows, weight, eps, offset)
        ctx.save_for_backward(rows, weight, scales)
        ctx.offset = offset
        return torch.ops.aten._unsafe_view(result, x.shape)  # the model may change it in place, unlike a view

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, scales = ctx.saved_tensors
        trains = ctx.needs_input_grad[1]
        of_rows, of_weight = NORM_GRADIENTS(gradient.reshape(rows.shape), rows, weight, scales, ctx.offset, trains)
        return of_rows.view(gradient.shape), of_weight, None, None
