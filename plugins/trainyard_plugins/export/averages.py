"""The mean of several checkpoints' tensors."""

from collections.abc import Iterable

import torch
from torch import Tensor


def mean_of(tensors: Iterable[Tensor]) -> Tensor:
    """Holds one of them at a time. Equal ones give exactly their value, so what is frozen stays as it was."""
    rest = iter(tensors)
    mean = next(rest)
    for count, tensor in enumerate(rest, 2):
        mean = torch.where(mean == tensor, mean.float(), mean.float().lerp(tensor.float(), 1 / count))
    return mean
