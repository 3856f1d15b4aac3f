"""Which samples each step sees. That depends on the seed alone; the layout only deals them out."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from trainyard.plan import BatchSizes

ROUND_PASSES = 64


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, size: int) -> np.ndarray:
    # numpy promises that RandomState's stream never changes, which a resume after an upgrade needs.
    return np.random.RandomState([seed, epoch]).permutation(size)


def sample_indices(seed: int, size: int, positions: range) -> list[int]:
    """Each epoch is a new shuffle, and a batch may reach across its end."""
    return [int(_shuffle(seed, position // size, size)[position % size]) for position in positions]


def batch_indices(seed: int, size: int, global_size: int, number: int) -> list[int]:
    return sample_indices(seed, size, range(number * global_size, (number + 1) * global_size))


def micro_batch_indices(seed: int, size: int, sizes: BatchSizes, number: int, data_rank: int) -> list[list[int]]:
    """`number` is the global batch's place in the run's order."""
    first = number * sizes.global_size + data_rank * sizes.accumulation * sizes.micro_size
    starts = range(first, first + sizes.accumulation * sizes.micro_size, sizes.micro_size)
    return [sample_indices(seed, size, range(at, at + sizes.micro_size)) for at in starts]


def evaluation_rounds(size: int, micro_size: int, ranks: int, rank: int) -> Iterator[tuple[list[range], bool]]:
    """Each sample once: one rank's micro-batches for each round, and whether they count.

    Collectives need all ranks to run equally many, so a rank with nothing left repeats a sample.
    """
    done = 0
    for width in (micro_size, 1):
        while passes := min((size - done) // (width * ranks), ROUND_PASSES):
            first = done + rank * passes * width
            yield [range(at, at + width) for at in range(first, first + passes * width, width)], True
            done += passes * width * ranks
    if done < size:
        yield [range(min(done + rank, size - 1), min(done + rank + 1, size))], done + rank < size
