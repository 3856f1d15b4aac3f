"""The output layer and each label's log-probability in one, so that the full logits never exist.

A token's gradient is not known before its whole document has been summed, so backward forms the logits again.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from trainyard.plan.shape import loss_chunk_tokens
from trainyard_plugins.base.batch import Batch, send
from trainyard_plugins.base.products import add_product, multiply
from trainyard_plugins.objectives.cross_entropy import counted_rows
from trainyard_plugins.objectives.softmax import Vocabulary, chunk_loss


def output_log_probs(hidden: Tensor, weight: Tensor, batch: Batch, vocabulary: Vocabulary) -> Tensor:
    """Returns them in fp32 and in the shape of the labels, with 0 for a token that does not count."""
    rows, targets, places = counted_rows(hidden, weight, batch, vocabulary)
    with torch.autocast(hidden.device.type, enabled=False):
        values = _LogProbs.apply(rows, weight.to(rows.dtype), targets, vocabulary)
    labels = batch["labels"]
    return values.new_zeros(labels.numel()).index_copy(0, send(places, hidden.device), values).view(labels.shape)


def _chunks(rows: Tensor, vocabulary: Vocabulary) -> Iterator[slice]:
    size = loss_chunk_tokens(-(-vocabulary.size // vocabulary.axis.size), rows.shape[1])
    return (slice(start, start + size) for start in range(0, len(rows), size))


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, targets: Tensor, vocabulary: Vocabulary) -> Tensor:
        ctx.save_for_backward(rows, weight, targets)
        ctx.vocabulary = vocabulary
        losses = rows.new_empty(len(rows), dtype=torch.float32)
        for part in _chunks(rows, vocabulary):
            losses[part] = chunk_loss(multiply(rows[part], weight.T), targets[part], 1.0, vocabulary)[0][:, 0]
        return losses.neg_()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, targets = ctx.saved_tensors
        row_gradient = torch.empty_like(rows)
        weight_gradient = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for part in _chunks(rows, ctx.vocabulary):
            logits = multiply(rows[part], weight.T)
            slope = chunk_loss(logits, targets[part], -outer[part, None], ctx.vocabulary)[1]
            row_gradient[part] = multiply(slope, weight)
            if weight_gradient is not None:
                add_product(weight_gradient, slope.T, rows[part])
            del logits, slope
        return row_gradient, weight_gradient, None, None
