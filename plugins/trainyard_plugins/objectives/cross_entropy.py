"""The output layer and the cross-entropy in one, so that the full logits never exist.

Only counted tokens are looked at, a chunk at a time. Each chunk's gradients are formed while its
logits are at hand, already times the loss weight, which is what keeps them from underflowing in fp16.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trainyard.plan.shape import loss_chunk_tokens
from trainyard_plugins.base.batch import IGNORED, Batch, on_host, send
from trainyard_plugins.base.collectives import spread
from trainyard_plugins.base.products import add_product, multiply
from trainyard_plugins.objectives.objective import TokenLosses
from trainyard_plugins.objectives.softmax import Vocabulary, chunk_loss

ChunkLoss = Callable[[Tensor, slice, float], tuple[Tensor, Tensor]]  # as chunk_loss, for a part of the rows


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

    def of_chunk(logits: Tensor, part: slice, scale: float) -> tuple[Tensor, Tensor]:
        return chunk_loss(logits, targets[part], scale, vocabulary)

    total, each = _in_chunks(rows, weight, of_chunk, loss_weight, vocabulary)
    if by_row is not None:
        by_row.index_add_(0, send(counted // batch["labels"].shape[1], hidden.device), each.to(by_row.dtype))
    return total


def token_loss_sum(
    hidden: Tensor, weight: Tensor, batch: Batch, loss_weight: float, vocabulary: Vocabulary, token_losses: TokenLosses
) -> Tensor:
    """The same for any loss of a token's logits, whose gradient autograd finds a chunk at a time."""
    rows, _, counted = counted_rows(hidden, weight, batch, vocabulary)
    places = send(counted, hidden.device)

    @torch.enable_grad()
    def of_chunk(logits: Tensor, part: slice, scale: float) -> tuple[Tensor, Tensor]:
        losses = token_losses(vocabulary.whole(logits.requires_grad_().float()), places[part])
        return losses.detach()[:, None], torch.autograd.grad(losses.sum() * scale, logits)[0]

    return _in_chunks(rows, weight, of_chunk, loss_weight, vocabulary)[0]


def _in_chunks(
    rows: Tensor, weight: Tensor, of_chunk: ChunkLoss, scale: float, vocabulary: Vocabulary
) -> tuple[Tensor, Tensor]:
    with torch.autocast(rows.device.type, enabled=False):
        return _OutputLoss.apply(rows, weight.to(rows.dtype), of_chunk, scale, vocabulary, torch.is_grad_enabled())


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, of_chunk: ChunkLoss, scale: float, vocabulary: Vocabulary, trains: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.scale = scale or 1.0
        row_gradient = torch.empty_like(rows) if trains and ctx.needs_input_grad[0] else None
        trains_weight, weight_gradient = trains and ctx.needs_input_grad[1], None
        total = rows.new_zeros((), dtype=torch.float32)
        each = rows.new_empty(len(rows), dtype=torch.float32)
        chunk = loss_chunk_tokens(-(-vocabulary.size // vocabulary.axis.size), rows.shape[1])
        for start in range(0, len(rows), chunk):
            part = slice(start, start + chunk)
            loss, slope = of_chunk(multiply(rows[part], weight.T), part, ctx.scale)
            each[part] = loss[:, 0]
            total += loss.sum()
            if row_gradient is not None:
                row_gradient[part] = multiply(slope, weight)
            if trains_weight:
                weight_gradient = add_product(weight_gradient, slope.T, rows[part])
            del slope
        if trains_weight and len(rows) == 0:
            weight_gradient = torch.zeros_like(weight)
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
