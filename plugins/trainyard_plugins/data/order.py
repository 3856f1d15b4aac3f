"""Which samples each step sees. That depends on the seed alone; the layout only deals them out."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

import numpy as np

from trainyard.resolver.plan import BatchSizes
from trainyard_plugins.tasks import Batch


class Samples(Protocol):
    def __len__(self) -> int: ...

    def batch(self, indices: Sequence[int]) -> Batch: ...


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, size: int) -> np.ndarray:
    # numpy promises that RandomState's stream never changes, which a resume after an upgrade needs.
    return np.random.RandomState([seed, epoch]).permutation(size)


def sample_indices(seed: int, size: int, positions: range) -> list[int]:
    """Each epoch is a new shuffle, and a batch may reach across its end."""
    return [int(_shuffle(seed, position // size, size)[position % size]) for position in positions]


def micro_batches(samples: Samples, seed: int, sizes: BatchSizes, steps_done: int, data_rank: int) -> list[Batch]:
    first = steps_done * sizes.global_size + data_rank * sizes.accumulation * sizes.micro_size
    starts = range(first, first + sizes.accumulation * sizes.micro_size, sizes.micro_size)
    return [samples.batch(sample_indices(seed, len(samples), range(at, at + sizes.micro_size))) for at in starts]
