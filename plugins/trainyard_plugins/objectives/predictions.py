"""The two forms in which a network hands its prediction to the objective."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainyard.plan.shape import loss_chunk_tokens
from trainyard_plugins.base.batch import IGNORED, Batch
from trainyard_plugins.base.collectives import spread, sum_parts
from trainyard_plugins.objectives.cross_entropy import output_loss
from trainyard_plugins.objectives.log_probs import output_log_probs
from trainyard_plugins.objectives.softmax import Vocabulary


@dataclass(frozen=True)
class ModelOutput:
    """What a model has computed whole: logits, or an object that has them."""

    value: Any

    def output(self) -> Any:
        return self.value

    def log_probs(self, labels: Tensor) -> Tensor:
        logits = getattr(self.value, "logits", self.value).flatten(0, -2).float()
        return -F.cross_entropy(logits, labels.flatten(), ignore_index=IGNORED, reduction="none").view(labels.shape)

    def label_log_probs(self, batch: Batch) -> Tensor:
        return self.log_probs(batch["labels"])

    def cross_entropy_sum(self, batch: Batch, loss_weight: float, by_row: Tensor | None = None) -> Tensor:
        losses = -self.log_probs(batch["labels"])
        if by_row is not None:
            by_row += losses.detach().sum(1, dtype=by_row.dtype)
        return losses.flatten().sum()


@dataclass(frozen=True)
class HiddenStates:
    """The input of the output layer, and this rank's rows of that layer."""

    hidden: Tensor
    weight: Tensor
    vocabulary: Vocabulary

    def output(self) -> Tensor:
        return self._logits(self.hidden)

    def log_probs(self, labels: Tensor) -> Tensor:
        def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
            return ModelOutput(self._logits(hidden)).log_probs(targets)

        size = loss_chunk_tokens(self.vocabulary.size, self.hidden.shape[-1])
        chunks = zip(self.hidden.flatten(0, -2).split(size), labels.flatten().split(size), strict=True)
        return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks]).view(labels.shape)

    def label_log_probs(self, batch: Batch) -> Tensor:
        return output_log_probs(self.hidden, self.weight, batch, self.vocabulary)

    def cross_entropy_sum(self, batch: Batch, loss_weight: float, by_row: Tensor | None = None) -> Tensor:
        return output_loss(self.hidden, self.weight, batch, loss_weight, self.vocabulary, by_row)

    def _logits(self, hidden: Tensor) -> Tensor:
        vocabulary = self.vocabulary
        logits = F.linear(spread(hidden, vocabulary.axis), self.weight)
        if vocabulary.axis.size > 1:
            others_after = vocabulary.size - vocabulary.first - logits.shape[-1]
            logits = sum_parts(F.pad(logits, (vocabulary.first, others_after)), vocabulary.axis)
        return (logits / vocabulary.softcap).tanh() * vocabulary.softcap if vocabulary.softcap else logits
