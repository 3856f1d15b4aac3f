"""What a rank holds of the model's state, by name and box: the bridge between flat buffers and checkpoints."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor, nn

from trainyard_plugins.base.boxes import Box, Placement, TensorSource
from trainyard_plugins.state.buffers import FlatBuffer, Segment
from trainyard_plugins.state.rank_state import RankState

WEIGHT = "weight"  # the kind of the masters; the optimizer's state has its own kinds


class Codec(Protocol):
    """Reads and writes a slice's state of one kind, where that is not stored in fp32."""

    def read(self) -> Tensor:
        """Returns a flat fp32 copy on the host."""

    def write(self, values: Tensor) -> None: ...


@dataclass(frozen=True)
class OwnedSlice:
    placement: Placement
    flat_buffer: FlatBuffer
    segment: Segment
    copies: int  # how many ranks hold these very elements
    is_chosen_copy: bool  # true on exactly one of them
    state: dict[str, Tensor] = field(default_factory=dict, compare=False)  # the optimizer's, from allocation.py
    codecs: dict[str, Codec] = field(default_factory=dict, compare=False)  # for the kinds that are not in fp32

    @property
    def master(self) -> Tensor:
        return self.segment.of(self.flat_buffer.master)

    def boxes(self, kind: str) -> Iterator[tuple[Box, Tensor]]:
        """Yields the values in fp32, box by box: views of the rank's memory or, with a codec, of a copy."""
        if kind in self.codecs:
            return self.cut(self.codecs[kind].read())
        return self.cut(self.master if kind == WEIGHT else self.state[kind])

    def cut(self, flat: Tensor) -> Iterator[tuple[Box, Tensor]]:
        """Yields views of a tensor as long as the slice, each shaped like the box of the whole parameter that it is."""
        boxes = list(self.placement.box.cover(self.segment.start, self.segment.start + self.segment.length))
        for box, part in zip(boxes, flat.split([box.size for box in boxes]), strict=True):
            yield box, part.view(box.shape)


def list_slices(state: RankState, placements: Mapping[nn.Parameter, Placement]) -> list[OwnedSlice]:
    mesh, slices = state.mesh, []
    for flat_buffer in state.flat_buffers:
        for segment in flat_buffer.segments:
            placement = placements[segment.parameter]
            replicated_over = [mesh.replicas] if placement.split_by_tp else [mesh.replicas, mesh.tensor]
            if placement.tied_across_stages:
                replicated_over.append(mesh.ends)
            if not state.replicas_share_the_work:
                replicated_over.append(mesh.expert_data if placement.split_by_ep else mesh.data)
            copies, index = 1, 0
            for axis in replicated_over:
                copies, index = copies * axis.size, index * axis.size + axis.rank
            chosen = zlib.crc32(placement.name.encode()) % copies  # spreads the writing over the copies
            slices.append(OwnedSlice(placement, flat_buffer, segment, copies, index == chosen))
    return slices


@torch.no_grad()
def fill(slices: list[OwnedSlice], kind: str, source: TensorSource) -> None:
    for owned in slices:
        codec = owned.codecs.get(kind)
        if codec is None:
            _read_into(owned.boxes(kind), owned.placement.name, source)
        else:
            values = torch.empty(owned.segment.length, dtype=torch.float32, device="cpu")
            _read_into(owned.cut(values), owned.placement.name, source)
            codec.write(values)


def _read_into(views: Iterator[tuple[Box, Tensor]], name: str, source: TensorSource) -> None:
    for box, view in views:
        view.copy_(source.read(name, box))


def load_weights(state: RankState, slices: list[OwnedSlice], source: TensorSource) -> None:
    """Fills the masters, and makes them the weights that forward reads."""
    fill(slices, WEIGHT, source)
    publish_masters(state)


def publish_masters(state: RankState) -> None:
    for flat_buffer in state.flat_buffers:
        if flat_buffer.written is not None:
            flat_buffer.written.copy_(flat_buffer.master)
    state.publish()
