"""What a rank holds of the model's state, by name and box: the bridge between slabs and checkpoints."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainyard_plugins.boxes import Box, Placement, TensorSource
from trainyard_plugins.engines.adapters import Adapter, Piece, Slab

WEIGHT = "weight"  # the kind of the masters; the optimizer's state has its own kinds


@dataclass(frozen=True)
class Holding:
    placement: Placement
    slab: Slab
    piece: Piece
    copies: int  # how many ranks hold these very elements
    is_chosen_copy: bool  # true on exactly one of them

    def boxes(self, kind: str) -> Iterator[tuple[Box, Tensor]]:
        """Views of the slab, each shaped like the box of the whole parameter that it is."""
        flat = self.piece.of(self.slab.master if kind == WEIGHT else self.slab.state[kind])
        boxes = list(self.placement.box.cover(self.piece.start, self.piece.start + self.piece.length))
        for box, part in zip(boxes, flat.split([box.size for box in boxes]), strict=True):
            yield box, part.view(box.shape)


def list_holdings(adapter: Adapter, placements: Mapping[nn.Parameter, Placement]) -> list[Holding]:
    mesh, holdings = adapter.mesh, []
    for slab in adapter.slabs:
        for piece in slab.pieces:
            placement = placements[piece.parameter]
            replicated_over = [] if placement.split_by_tp else [mesh.tensor]
            if placement.tied_across_stages:
                replicated_over.append(mesh.ends)
            if not adapter.replicas_share_the_work:
                replicated_over.append(mesh.expert_data if placement.split_by_ep else mesh.data)
            copies, index = 1, 0
            for axis in replicated_over:
                copies, index = copies * axis.size, index * axis.size + axis.rank
            chosen = zlib.crc32(placement.name.encode()) % copies  # spreads the writing over the copies
            holdings.append(Holding(placement, slab, piece, copies, index == chosen))
    return holdings


@torch.no_grad()
def fill(holdings: list[Holding], kind: str, source: TensorSource) -> None:
    for holding in holdings:
        for box, view in holding.boxes(kind):
            view.copy_(source.read(holding.placement.name, box))
