import math
from collections.abc import Mapping

import torch
from torch import Tensor

from trainyard_plugins.base.batch import IGNORED, Batch
from trainyard_plugins.objectives.objective import Loss, Objective, Prediction

LARGEST_EXPONENT = 700  # of a float


class NextToken(Objective):
    """The cross-entropy of a language model. `labels[i]` is the token that follows `input_ids[i]`."""

    def __init__(self, sources: int = 0) -> None:
        """`sources` is the number of a mixture's parts, whose batches have each row's in the field `source`."""
        self.numbers = range(1, sources + 1)  # as in data.path
        self.sum_names = [f"{name}_source_{number}" for name in ("loss", "count") for number in self.numbers]

    def count(self, batch: Batch) -> int:
        return int(self.needed_tokens(batch).sum())

    def needed_tokens(self, batch: Batch) -> Tensor:
        return batch["labels"] != IGNORED

    def loss_sum(self, prediction: Prediction, batch: Batch, loss_weight: float) -> Tensor | Loss:
        if not self.numbers or "source" not in batch:
            return prediction.cross_entropy_sum(batch, loss_weight)
        counts = self.needed_tokens(batch).sum(1).double()
        losses = torch.zeros_like(counts)
        total = prediction.cross_entropy_sum(batch, loss_weight, losses)
        sums = counts.new_zeros(2, len(self.numbers)).index_add_(1, batch["source"], torch.stack([losses, counts]))
        return Loss(total, dict(zip(self.sum_names, sums.flatten(), strict=True)))

    def summarize(self, sums: Mapping[str, float], count: float) -> dict[str, float]:
        """A source that the step did not see has no loss."""
        seen = [number for number in self.numbers if sums[f"count_source_{number}"]]
        return {f"loss_source_{n}": sums[f"loss_source_{n}"] / sums[f"count_source_{n}"] for n in seen}

    def metrics(self, mean_loss: float) -> dict[str, float]:
        return {"perplexity": math.exp(min(mean_loss, LARGEST_EXPONENT))}
