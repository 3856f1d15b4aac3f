"""A run's way through its data. A position counts the samples that came before; a place, those of one source."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any


@dataclass(frozen=True)
class Phase:
    """Spreads its sources evenly: it halves their list again and again, and gives each half its share so far."""

    start: int  # a position
    weights: list[float]
    places: list[int]  # of each source, at the start

    @cached_property
    def _sums(self) -> list[int]:
        exact = [Fraction(weight) for weight in self.weights]
        unit = math.lcm(*(weight.denominator for weight in exact))
        return [0, *accumulate(int(weight * unit) for weight in exact)]

    def _to_first_half(self, count: int, low: int, middle: int, high: int) -> int:
        part, whole = self._sums[middle] - self._sums[low], self._sums[high] - self._sums[low]
        return (2 * count * part + whole) // (2 * whole) if whole else 0

    def at(self, position: int) -> tuple[int, int]:
        """Returns the source of this position, and the place in it."""
        count, low, high = position - self.start, 0, len(self.weights)
        while high - low > 1:
            middle = (low + high) // 2
            before = self._to_first_half(count, low, middle, high)
            if self._to_first_half(count + 1, low, middle, high) > before:
                count, high = before, middle
            else:
                count, low = count - before, middle
        return low, self.places[low] + count

    def places_at(self, position: int) -> list[int]:
        def counts(count: int, low: int, high: int) -> Iterator[int]:
            if high - low == 1:
                yield self.places[low] + count
                return
            middle = (low + high) // 2
            first = self._to_first_half(count, low, middle, high)
            yield from counts(first, low, middle)
            yield from counts(count - first, middle, high)

        return list(counts(position - self.start, 0, len(self.weights)))


@dataclass(frozen=True, kw_only=True)
class Course:
    """The first four fields say where the present batch size took over: at a branch, or else at the very start."""

    step: int = 0
    number: int = 0  # of the global batch, which is ahead of the step by the skipped ones
    position: int = 0
    learned: int = 0  # samples, less the skipped ones
    first_step: int = 0  # after which this run began
    epoch: int | None = None  # in samples; None for a dataset of the user's
    phases: list[Phase] = field(default_factory=list)  # none for data that is one list
    repeats: int = 1  # steps in a row that learn from the same samples

    @classmethod
    def from_json(cls, stored: Mapping[str, Any] | None) -> "Course":
        return cls(**{**stored, "phases": [Phase(**phase) for phase in stored["phases"]]}) if stored else cls()

    def position_of(self, number: int, global_size: int) -> int:
        return self.position + (number // self.repeats - self.number // self.repeats) * global_size

    def learned_by(self, step: int, global_size: int) -> int:
        return self.learned + (-self.step // self.repeats - -step // self.repeats) * global_size

    def steps_to_learn(self, samples: float, global_size: int) -> int:
        return max(1, self.step + self.repeats * math.ceil((samples - self.learned) / global_size))

    def with_new_batch(self, step: int, number: int, old_size: int) -> "Course":
        number += -number % self.repeats  # samples that are under way stay as they are
        position, learned = self.position_of(number, old_size), self.learned_by(step, old_size)
        return replace(self, step=step, number=number, position=position, learned=learned)

    def phase_at(self, position: int) -> Phase:
        return self.phases[max(0, bisect_right(self.phases, position, key=lambda phase: phase.start) - 1)]


def epoch_samples(rows: Sequence[int], weights: Sequence[float]) -> int:
    """No row is lost: the source with the most rows for its weight is seen once, and the others repeat."""
    if len(weights) != len(rows) or not any(weights):
        return sum(rows)
    scale = max(count / weight for count, weight in zip(rows, weights, strict=True) if weight)
    return sum(round(scale * weight) for weight in weights)
