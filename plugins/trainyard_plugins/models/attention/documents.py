"""Where the documents of a micro-batch begin and end."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainyard_plugins.base.batch import Batch, on_host, send
from trainyard_plugins.base.mesh import ALONE, Axis


class Documents(NamedTuple):
    """The offset of each document among the tokens of all rows, followed by the number of tokens.

    That last entry repeats until there is one entry more than tokens. The shape is then the same for every mix of
    lengths, so a compiled block is not compiled again.
    """

    host_bounds: Tensor
    device_bounds: Tensor
    ranks: Axis = ALONE  # that share the rows. The bounds are those of the whole rows
    # Where documents share their beginning: the token at each of their places, and each token's first place.
    spread: tuple[Tensor, Tensor] | None = None
    cache: Any = None  # a KeyValueCache

    @classmethod
    def of(cls, batch: Batch, ranks: Axis = ALONE) -> "Documents":
        """A document starts with each row, and wherever the positions do not go up by one."""
        host, device = on_host(batch), batch["position_ids"].device
        positions, spread = host["position_ids"], None
        if "branches" in host:
            tokens, places = _spread(positions.flatten(), host["branches"].flatten())
            positions, spread = positions.flatten()[None, tokens], (send(tokens, device), send(places, device))
        is_start = positions.diff(prepend=positions[:, :1]) != 1
        starts = is_start.flatten().nonzero().flatten()
        bounds = torch.full((positions.numel() + 1,), positions.numel(), dtype=torch.int32)
        bounds[: len(starts)] = starts
        return cls(bounds, send(bounds, device), ranks, spread, getattr(host, "cache", None))

    def lengths(self) -> list[int]:
        differences = self.host_bounds.diff()
        return differences[differences > 0].tolist()

    def runs(self) -> Iterator["Run"]:
        start = 0
        for length, members in groupby(self.lengths()):
            run = Run(start, len(list(members)), length)
            yield run
            start += run.documents * length


def _spread(positions: Tensor, is_branch: Tensor) -> tuple[Tensor, Tensor]:
    """A branch at position p goes on from the first p tokens of the last document, which are put before it again."""
    places = torch.arange(len(positions))
    first = torch.where(positions == 0, places, 0).cummax(0).values
    copies = 1 + positions * is_branch
    own = copies.cumsum(0) - 1
    owner = places.repeat_interleave(copies)
    before = own[owner] - torch.arange(len(owner))  # 0 for the token itself
    return torch.where(before == 0, owner, (first + positions)[owner] - before), own


class Run(NamedTuple):
    """Neighbouring documents of one length, which a kernel takes as one batch."""

    start: int
    documents: int
    length: int

    def of(self, tensor: Tensor) -> Tensor:
        """Views the run's part of [tokens, heads, ...] as [documents, heads, length, ...]."""
        tokens = tensor.narrow(0, self.start, self.documents * self.length)
        return tokens.unflatten(0, (self.documents, self.length)).transpose(1, 2)
