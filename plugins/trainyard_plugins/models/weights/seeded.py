"""Initial weights that depend on the seed and the parameter's name, and on nothing else."""

import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from trainyard_plugins.base.boxes import Box
from trainyard_plugins.base.seeds import derive_seed

TILE = 256
STANDARD_DEVIATION = 0.02


class SeededWeights:
    """Each square tile of a matrix has its own generator, so a rank draws little more than it keeps."""

    def __init__(
        self, seed: int, full_shapes: Mapping[str, tuple[int, ...]], scale_of: Callable[[str], float] = lambda name: 1.0
    ) -> None:
        self.seed, self.full_shapes, self.scale_of = seed, full_shapes, scale_of

    def read(self, name: str, box: Box) -> Tensor:
        if name.endswith(".bias"):
            return torch.zeros(box.shape)
        if len(box.shape) == 1:  # a norm's gain
            return torch.full(box.shape, self.scale_of(name))
        result, whole = torch.empty(box.shape), Box.whole(self.full_shapes[name])
        sides = (*[1] * (len(box.shape) - 2), TILE, TILE)
        corners = (range(s.start - s.start % side, s.stop, side) for s, side in zip(box.slices(), sides, strict=True))
        for corner in itertools.product(*corners):
            tile = Box(corner, sides).intersect(whole)
            part = tile and tile.intersect(box)
            if tile and part:
                generator = torch.Generator().manual_seed(derive_seed(self.seed, name, corner))
                result[part.slices(box)] = torch.randn(tile.shape, generator=generator)[part.slices(tile)]
        return result.mul_(STANDARD_DEVIATION * self.scale_of(name))
