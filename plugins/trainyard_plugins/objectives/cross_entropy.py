"""The output layer and the cross-entropy in one, so that the full logits never exist.

Only counted tokens are looked at, a chunk at a time. Each chunk's gradients are formed while its
logits are at hand, already times the loss weight, which is what keeps them from underflowing in fp16.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from trainyard.plan.shape import loss_chunk_tokens
from trainyard_plugins.base.batch import IGNORED, Batch, on_host, send
from trainyard_plugins.base.collectives import spread
from trainyard_plugins.base.mesh import Axis


@dataclass(frozen=True)
class Vocabulary:
    """`weight` holds the rows from `first` on, and the other ranks of `axis` hold the rest."""

    size: int
    first: int = 0
    axis: Axis = Axis()
    softcap: float | None = None


def counted_rows(hidden: Tensor, weight: Tensor, batch: Batch, vocabulary: Vocabulary) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the counted tokens' hidden states in the format of the product, their targets, and their places."""
    labels = on_host(batch)["labels"].flatten()
    counted = (labels != IGNORED).nonzero().squeeze(1)
    targets = send(labels[counted] - vocabulary.first, hidden.device)
    rows = hidden.flatten(0, -2)
    with torch.no_grad():
        dtype = F.linear(rows[:1], weight[:1]).dtype  # as autocast and the op lists would have it
    if len(counted) < len(labels):
        rows = rows.index_select(0, send(counted, hidden.device))
    return spread(rows.to(dtype), vocabulary.axis), targets, counted


def output_loss(
    hidden: Tensor, weight: Tensor, batch: Batch, loss_weight: float, vocabulary: Vocabulary, by_row: Tensor | None
) -> Tensor:
    """The sum of the counted tokens' losses, in fp32."""
    rows, targets, counted = counted_rows(hidden, weight, batch, vocabulary)
    with torch.autocast(hidden.device.type, enabled=False):
        total, each = _OutputLoss.apply(
            rows, weight.to(rows.dtype), targets, loss_weight, vocabulary, torch.is_grad_enabled()
        )
    if by_row is not None:
        by_row.index_add_(0, send(counted // batch["labels"].shape[1], hidden.device), each.to(by_row.dtype))
    return total


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, targets: Tensor, scale: float, vocabulary: Vocabulary, trains: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.scale = scale or 1.0
        row_gradient = torch.empty_like(rows) if trains and ctx.needs_input_grad[0] else None
        weight_gradient = torch.empty_like(weight) if trains and ctx.needs_input_grad[1] else None
        total = rows.new_zeros((), dtype=torch.float32)
        each = rows.new_empty(len(rows), dtype=torch.float32)
        chunk = loss_chunk_tokens(-(-vocabulary.size // vocabulary.axis.size), rows.shape[1])
        for start in range(0, len(rows), chunk):
            part = slice(start, start + chunk)
            loss, slope = chunk_loss(rows[part].mm(weight.t()).float(), targets[part], ctx.scale, vocabulary)
            each[part] = loss[:, 0]
            total += loss.sum()
            slope = slope.to(rows.dtype)
            if row_gradient is not None:
                torch.mm(slope, weight, out=row_gradient[part])
            if weight_gradient is not None:
                weight_gradient.addmm_(slope.t(), rows[part], beta=1 if start else 0)
            del slope
        if weight_gradient is not None and len(rows) == 0:
            weight_gradient.zero_()
        ctx.gradients = (row_gradient, weight_gradient)
        ctx.mark_non_differentiable(each)
        return total, each

    @staticmethod
    def backward(ctx: Any, outer: Tensor, _each: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        correction = outer / ctx.scale  # 1, unless the caller's weight was not the one announced
        if correction.is_cuda or correction != 1:  # on a GPU, looking would cost more than multiplying
            gradients = [part if part is None else part.mul_(correction) for part in gradients]
        return (*gradients, None, None, None, None)


def chunk_loss(logits: Tensor, targets: Tensor, scale: float | Tensor, vocabulary: Vocabulary) -> tuple[Tensor, Tensor]:
    """Returns each token's loss and, in the memory of `logits`, its gradient times `scale`, which may be a column."""
    axis, cap_slope = vocabulary.axis, None
    if vocabulary.softcap:
        cap_slope = logits.div_(vocabulary.softcap).tanh_().square().neg_().add_(1)
        logits.mul_(vocabulary.softcap)
    largest = logits.amax(1, keepdim=True)
    if axis.size > 1:
        dist.all_reduce(largest, dist.ReduceOp.MAX, axis.group)
    is_mine = ((targets >= 0) & (targets < logits.shape[1])).unsqueeze(1).float()
    column = targets.clamp(0, logits.shape[1] - 1).unsqueeze(1)
    picked = logits.sub_(largest).gather(1, column) * is_mine
    picked, mass = axis.sum_(torch.stack([picked, logits.exp_().sum(1, keepdim=True)]))
    slope = logits.mul_(scale / mass).scatter_add_(1, column, is_mine * -scale)
    return mass.log() - picked, slope if cap_slope is None else slope.mul_(cap_slope)
