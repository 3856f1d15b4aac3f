"""Which samples each step sees. That depends on the seed alone; the layout only deals them out."""

from collections.abc import Iterator
from itertools import accumulate

import numpy as np

from trainyard.plan import Plan

ROUND_PASSES = 64
# Changing any of these changes the order of runs that resume.
MOST_LISTED, ROUNDS = 1 << 18, 6
_ODD, _WORD = 0x9E3779B97F4A7C15, (1 << 64) - 1


def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    # numpy promises that RandomState's stream never changes, which a resume after an upgrade needs.
    return np.random.RandomState([seed, epoch]).permutation(size)


def _as_in_transformers(seed: int, epoch: int, size: int) -> np.ndarray:
    import torch  # which the launcher needs for no other order

    return torch.randperm(size, generator=torch.Generator().manual_seed(seed + epoch)).numpy()


class _Scrambled:
    """A shuffle that needs no table: a Feistel network over the next power of four, applied until it lands inside."""

    def __init__(self, seed: int, epoch: int, size: int) -> None:
        self.size, self.bits = size, ((size - 1).bit_length() + 1) // 2
        self.keys = np.random.RandomState([seed, epoch]).randint(1 << 62, size=ROUNDS, dtype=np.int64).tolist()

    def __getitem__(self, index: int) -> int:
        mask = (1 << self.bits) - 1
        while True:
            left, right = index >> self.bits, index & mask
            for key in self.keys:
                mixed = (right + key) * _ODD & _WORD
                left, right = right, left ^ ((mixed ^ mixed >> 32) * _ODD & _WORD) >> (64 - self.bits)
            index = left << self.bits | right
            if index < self.size:
                return index


class Order:
    """Each pass over a source is a new shuffle of all of it, and a batch may reach across its end."""

    def __init__(self, plan: Plan, samples: int) -> None:
        self.seed, self.sizes, self.course = plan.config.train.seed, plan.batch, plan.course
        self.counts = [rows for rows, _ in plan.data.sources] if plan.data and self.course.phases else [samples]
        self._kind = plan.config.train.order
        self._firsts = [0, *accumulate(self.counts)]
        self._most_listed = MOST_LISTED if plan.config.data.in_place else samples
        self._shuffles: dict[int, tuple[int, np.ndarray | _Scrambled]] = {}  # by source, with its epoch

    def _shuffle(self, epoch: int, size: int) -> np.ndarray | _Scrambled:
        if self._kind == "transformers":
            return _as_in_transformers(self.seed, epoch, size)
        return (_permutation if size <= self._most_listed else _Scrambled)(self.seed, epoch, size)

    def sample(self, position: int) -> int:
        source, place = self.course.phase_at(position).at(position) if self.course.phases else (0, position)
        size = self.counts[source]
        epoch, index = divmod(place, size)
        if self._shuffles.get(source, (None,))[0] != epoch:
            self._shuffles[source] = (epoch, self._shuffle(epoch, size))
        return self._firsts[source] + int(self._shuffles[source][1][index])

    def batch(self, number: int) -> list[int]:
        """`number` is the global batch's place in the run's order."""
        first = self.course.position_of(number, self.sizes.global_size)
        return list(map(self.sample, range(first, first + self.sizes.global_size)))

    def micro_batches(self, number: int, data_rank: int) -> list[list[int]]:
        micro, own = self.sizes.micro_size, self.sizes.accumulation * self.sizes.micro_size
        first = self.course.position_of(number, self.sizes.global_size) + data_rank * own
        return [list(map(self.sample, range(at, at + micro))) for at in range(first, first + own, micro)]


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
