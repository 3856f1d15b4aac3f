"""Rectangular parts of tensors. A layout only decides which rank holds which box."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True)
class Box:
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def slices(self, within: "Box | None" = None) -> tuple[slice, ...]:
        """The index of this box in the whole tensor, or in the part `within` of it."""
        origin = within.offset if within else (0,) * len(self.shape)
        return tuple(slice(a - o, a - o + n) for a, o, n in zip(self.offset, origin, self.shape, strict=True))

    def narrow(self, dim: int, span: range) -> "Box":
        offset, shape = list(self.offset), list(self.shape)
        offset[dim], shape[dim] = offset[dim] + span.start, len(span)
        return Box(tuple(offset), tuple(shape))

    def intersect(self, other: "Box") -> "Box | None":
        low = tuple(map(max, self.offset, other.offset))
        high = (min(a.stop, b.stop) for a, b in zip(self.slices(), other.slices(), strict=True))
        shape = tuple(stop - start for start, stop in zip(low, high, strict=True))
        return Box(low, shape) if all(length > 0 for length in shape) else None

    def cover(self, start: int, stop: int, dim: int = 0) -> Iterator["Box"]:
        """The boxes that hold this box's flattened elements from `start` to `stop`, in that order."""
        if not self.shape and start < stop:
            yield self
            return
        row = math.prod(self.shape[dim + 1 :])
        while start < stop:
            index, inside = divmod(start, row)
            whole_rows = 0 if inside else (stop - start) // row
            if whole_rows:
                yield self.narrow(dim, range(index, index + whole_rows))
                start += whole_rows * row
            else:
                end = min(row, inside + stop - start)
                yield from self.narrow(dim, range(index, index + 1)).cover(inside, end, dim + 1)
                start += end - inside


def share(total: int, parts: int, index: int) -> range:
    """One of `parts` consecutive runs that differ in length by one at most."""
    return range(total * index // parts, total * (index + 1) // parts)


@dataclass(frozen=True)
class Placement:
    """Which part of which parameter of the whole model a rank's parameter is."""

    name: str
    full_shape: tuple[int, ...]
    box: Box
    split_by_tp: bool = False
    split_by_ep: bool = False
    tied_across_stages: bool = False  # the first and the last stage each hold a copy
    holds_vectors: bool = False  # such as gains or biases, in however many dimensions

    @classmethod
    def whole(cls, name: str, shape: Sequence[int]) -> "Placement":
        return cls(name, tuple(shape), Box.whole(shape))


class TensorSource(Protocol):
    def read(self, name: str, box: Box) -> Tensor: ...


class TensorsInMemory(dict[str, Tensor]):
    def read(self, name: str, box: Box) -> Tensor:
        return self[name][box.slices()]


class Overlaid:
    """Reads the tensors in `names` from `above`, and the others from `below`."""

    def __init__(self, names: set[str], above: TensorSource, below: TensorSource) -> None:
        self.names, self.above, self.below = names, above, below

    def read(self, name: str, box: Box) -> Tensor:
        return (self.above if name in self.names else self.below).read(name, box)
