"""The trained weights of a running job, as a batch source may borrow them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor

from trainyard_plugins.state.rank_state import RankState
from trainyard_plugins.state.slices import WEIGHT, OwnedSlice, publish_masters


class LiveWeights:
    """Its methods are collectives."""

    def __init__(self, state: RankState, slices: Sequence[OwnedSlice], buffers: Mapping[str, Tensor]) -> None:
        self.state, self.slices, self.buffers = state, slices, buffers

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        own = {owned.placement.name: owned.placement.full_shape for owned in self.slices}
        return {name: shape for some in self.state.mesh.host_world.gather(own) for name, shape in some.items()}

    def whole(self, name: str) -> Tensor:
        values = torch.zeros(self.shapes[name], device=self.state.mesh.device)
        for owned in self.slices:
            if owned.is_chosen_copy and owned.placement.name == name:
                for box, part in owned.boxes(WEIGHT):
                    values[box.slices()] = part
        return self.state.mesh.world.sum_(values)

    def keep(self) -> Callable[[], AbstractContextManager[None]]:
        """Copies this rank's masters to the host. Within what it returns, the model has those weights again."""
        return partial(self._holding, self._copies())

    def _copies(self) -> list[Tensor]:
        self.state.synchronize()
        return [flat_buffer.master.to("cpu", copy=True) for flat_buffer in self.state.flat_buffers]

    def _load(self, masters: Sequence[Tensor]) -> None:
        self.state.synchronize()
        for flat_buffer, values in zip(self.state.flat_buffers, masters, strict=True):
            flat_buffer.master.copy_(values)
        publish_masters(self.state)

    @contextmanager
    def _holding(self, masters: Sequence[Tensor]) -> Iterator[None]:
        own = self._copies()
        self._load(masters)
        yield
        self._load(own)
