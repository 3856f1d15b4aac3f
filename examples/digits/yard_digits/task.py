import torch.nn.functional as F
from torch import Tensor


class SmoothedClassification:
    """A task gives a sum and a count, never a mean: Trainyard divides once, over the whole global batch."""

    def __init__(self, smoothing: float = 0.05) -> None:
        self.smoothing = smoothing

    def count(self, batch: dict[str, Tensor]) -> int:
        return len(batch["labels"])

    def inputs(self, batch: dict[str, Tensor]) -> Tensor:
        return batch["inputs"]

    def loss_sum(self, output: Tensor, batch: dict[str, Tensor]) -> Tensor:
        return F.cross_entropy(output.float(), batch["labels"], label_smoothing=self.smoothing, reduction="sum")
