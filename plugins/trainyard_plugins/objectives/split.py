"""A prediction whose tokens lie on several ranks, shown to the objective as a whole one."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trainyard_plugins.base.batch import Batch, DeviceBatch, on_host
from trainyard_plugins.base.collectives import gather_sequence, sum_parts
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.base.sequences import own_tokens
from trainyard_plugins.objectives.objective import Prediction, TokenLosses


@dataclass(frozen=True)
class SplitPrediction:
    """Every rank finds the same loss, and the part of its gradient that comes through the rank's own tokens."""

    own: Prediction
    ranks: Axis

    def output(self) -> Tensor:
        return gather_sequence(self.own.output(), self.ranks)

    def log_probs(self, labels: Tensor) -> Tensor:
        return gather_sequence(self.own.log_probs(own_tokens(labels, self.ranks)), self.ranks)

    def label_log_probs(self, batch: Batch) -> Tensor:
        return gather_sequence(self.own.label_log_probs(self._own_labels(batch)), self.ranks)

    def cross_entropy_sum(self, batch: Batch, loss_weight: float, by_row: Tensor | None = None) -> Tensor:
        total = self.own.cross_entropy_sum(self._own_labels(batch), loss_weight, by_row)
        if by_row is not None:
            self.ranks.sum_(by_row)
        return sum_parts(total, self.ranks)

    def logits_at(self, places: Tensor) -> Tensor:
        return self.output().detach().flatten(0, -2)[places]

    def tempered(self, temperature: float) -> "SplitPrediction":
        return SplitPrediction(self.own.tempered(temperature), self.ranks)

    def token_loss_sum(self, batch: Batch, loss_weight: float, token_losses: TokenLosses) -> Tensor:
        labels = batch["labels"]
        whole = own_tokens(torch.arange(labels.numel(), device=labels.device).view_as(labels), self.ranks).flatten()
        own = self.own.token_loss_sum(
            self._own_labels(batch), loss_weight, lambda logits, places: token_losses(logits, whole[places])
        )
        return sum_parts(own, self.ranks)

    def _own_labels(self, batch: Batch) -> Batch:
        labels = own_tokens(on_host(batch)["labels"], self.ranks).contiguous()
        return DeviceBatch({"labels": labels}, batch["labels"].device)


def joined(own: Prediction, ranks: Axis) -> Prediction:
    return SplitPrediction(own, ranks) if ranks.size > 1 else own
