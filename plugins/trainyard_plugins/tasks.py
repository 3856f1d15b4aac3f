"""A task says what a micro-batch is worth. The loss of a step is the sum of losses over the sum of counts."""

from typing import Any, Protocol

import torch.nn.functional as F
from torch import Tensor

IGNORED = -100  # the label of a token that does not count
Batch = dict[str, Tensor]


class Task(Protocol):
    def count(self, batch: Batch) -> int:
        """Known before any forward pass."""

    def inputs(self, batch: Batch) -> Tensor: ...

    def loss_sum(self, output: Any, batch: Batch) -> Tensor: ...


class CausalLanguageModelling:
    """`labels[i]` is the token that follows `input_ids[i]`."""

    def count(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORED).sum())

    def inputs(self, batch: Batch) -> Tensor:
        return batch["input_ids"]

    def loss_sum(self, output: Any, batch: Batch) -> Tensor:
        logits = getattr(output, "logits", output).flatten(0, 1).float()
        return F.cross_entropy(logits, batch["labels"].flatten(), ignore_index=IGNORED, reduction="sum")
