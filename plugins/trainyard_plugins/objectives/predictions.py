"""The two forms in which a network hands its prediction to the objective."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from trainyard.plan.shape import loss_chunk_tokens
from trainyard_plugins.base.batch import IGNORED, Batch, on_host, send
from trainyard_plugins.base.collectives import spread
from trainyard_plugins.base.products import multiply
from trainyard_plugins.objectives.cross_entropy import output_loss, token_loss_sum
from trainyard_plugins.objectives.log_probs import output_log_probs
from trainyard_plugins.objectives.objective import TokenLosses
from trainyard_plugins.objectives.softmax import Vocabulary


@dataclass(frozen=True)
class ModelOutput:
    """What a model has computed whole: logits, or an object that has them."""

    value: Any

    def output(self) -> Any:
        return self.value

    def log_probs(self, labels: Tensor) -> Tensor:
        logits = self._logits.flatten(0, -2).float()
        return -F.cross_entropy(logits, labels.flatten(), ignore_index=IGNORED, reduction="none").view(labels.shape)

    def label_log_probs(self, batch: Batch) -> Tensor:
        return self.log_probs(batch["labels"])

    def cross_entropy_sum(self, batch: Batch, loss_weight: float, by_row: Tensor | None = None) -> Tensor:
        losses = -self.log_probs(batch["labels"])
        if by_row is not None:
            by_row += losses.detach().sum(1, dtype=by_row.dtype)
        return losses.flatten().sum()

    def logits_at(self, places: Tensor) -> Tensor:
        return self._logits.detach().flatten(0, -2)[places]

    def tempered(self, temperature: float) -> "ModelOutput":
        return self if temperature == 1 else ModelOutput(self._logits / temperature)

    def token_loss_sum(self, batch: Batch, loss_weight: float, token_losses: TokenLosses) -> Tensor:
        logits = self._logits.flatten(0, -2)
        places = send((on_host(batch)["labels"].flatten() != IGNORED).nonzero().flatten(), logits.device)
        return token_losses(logits[places].float(), places).sum()

    @property
    def _logits(self) -> Tensor:
        return getattr(self.value, "logits", self.value)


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

    @torch.no_grad()
    def logits_at(self, places: Tensor) -> Tensor:
        rows = self.hidden.flatten(0, -2)[places].to(self.weight.dtype)
        return self.vocabulary.whole(multiply(rows, self.weight.T))

    def tempered(self, temperature: float) -> "HiddenStates":
        if temperature == 1:
            return self
        cap = self.vocabulary.softcap and self.vocabulary.softcap / temperature
        return HiddenStates(self.hidden / temperature, self.weight, replace(self.vocabulary, softcap=cap))

    def token_loss_sum(self, batch: Batch, loss_weight: float, token_losses: TokenLosses) -> Tensor:
        return token_loss_sum(self.hidden, self.weight, batch, loss_weight, self.vocabulary, token_losses)

    def _logits(self, hidden: Tensor) -> Tensor:
        return self.vocabulary.whole(F.linear(spread(hidden, self.vocabulary.axis), self.weight))
