"""This rank's place among the others. Neighbouring ranks share a layer: tp varies fastest, then cp, dp and pp."""

import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainyard.plan import Degrees
from trainyard_plugins.base.clock import communicating
from trainyard_plugins.base.messages import decode, encode

# A new group does not inherit the first one's timeout, and torch's default is 10 minutes under NCCL.
_group_options: dict[str, Any] = {}
_groups: dict[tuple[tuple[int, ...], str | None], Any] = {}


@dataclass(frozen=True)
class Axis:
    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            with communicating():
                dist.all_reduce(tensor, group=self.group)
        return tensor

    def any(self, holds: bool) -> bool:
        """For an axis on the host."""
        return bool(self.sum_(torch.tensor(int(holds))))

    def gather(self, value: Any, to_first: bool = False) -> list[Any]:
        """Returns every rank's value, which is plain data or tensors. With `to_first`, the other ranks get none."""
        if self.size == 1:
            return [value]
        device = torch.device("cuda" if dist.get_backend(self.group) == "nccl" else "cpu")
        own = torch.frombuffer(bytearray(encode(value)), dtype=torch.uint8)
        lengths = torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(own)
        sizes = self.sum_(lengths.to(device)).tolist()
        padded = torch.nn.functional.pad(own, (0, max(sizes) - len(own))).to(device)
        received = [torch.empty_like(padded) for _ in sizes if self.rank == 0 or not to_first]
        if to_first:
            dist.gather(padded, received or None, group=self.group, group_dst=0)
        else:
            dist.all_gather(received, padded, self.group)
        return [decode(part[:size].cpu().numpy().tobytes()) for part, size in zip(received, sizes, strict=False)]


ALONE = Axis()


@dataclass(frozen=True)
class Mesh:
    """The defaults describe one process with no process group."""

    device: torch.device = torch.device("cpu")
    world: Axis = Axis()
    host: Axis = Axis()  # all ranks, over gloo, for checkpoints, which have a thread of their own
    host_world: Axis = Axis()  # the same for the main thread
    data: Axis = Axis()  # the dp * cp ranks that hold the same layers, and add up their gradients
    host_data: Axis = Axis()  # the same ranks over gloo, for numbers that the host needs at once
    batch: Axis = Axis()  # those of them that get different sequences
    context: Axis = Axis()  # those that get different parts of the same sequences
    shards: Axis = Axis()  # those over which ZeRO spreads one copy of the state
    replicas: Axis = Axis()  # those that hold the same shard
    tensor: Axis = Axis()
    pipe: Axis = Axis()
    expert: Axis = Axis()  # data-parallel ranks that hold different experts
    expert_data: Axis = Axis()  # and those that hold the same ones
    expert_shards: Axis = Axis()  # those of them that lie in one group of shards
    ends: Axis = Axis()  # the first and the last stage

    @property
    def reports_loss(self) -> bool:
        """True on one of the ranks that work on the same sequences in the same stage, and so find the same loss."""
        return self.tensor.rank == self.context.rank == 0

    @property
    def place_in_stage(self) -> int:
        """Is the same for the ranks that pass hidden states along one pipeline."""
        return self.world.rank % (self.world.size // self.pipe.size)

    @property
    def is_first_stage(self) -> bool:
        return self.pipe.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipe.rank == self.pipe.size - 1


def join_process_group(device: str, timeout: timedelta) -> None:
    """From the variables that torch's elastic agent, or torchrun, has set."""
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    _group_options["timeout"] = timeout
    dist.init_process_group("nccl" if device == "cuda" else "gloo", **_group_options)


@cache
def build_mesh(degrees: Degrees, device: str) -> Mesh:
    """A collective: every rank creates every group, in the same order."""
    rank, size = dist.get_rank(), dist.get_world_size()
    grid = torch.arange(size).view(degrees.pp, degrees.reducing, degrees.tp)
    experts, sequences, groups = (grid.unflatten(1, (-1, near)) for near in (degrees.ep, degrees.cp, degrees.sharding))
    data = _axis(grid, 1, even_if_alone=True)  # DeepSpeed wants these as groups, whatever their size
    world = Axis(rank, size, dist.group.WORLD)
    has_experts = degrees.ep > 1
    return Mesh(
        device=torch.device("cuda", torch.cuda.current_device()) if device == "cuda" else torch.device("cpu"),
        world=world,
        host=Axis(rank, size, _host_group()),
        host_world=_axis(grid.flatten(), 0, backend="gloo") if device == "cuda" else world,
        data=data,
        host_data=_axis(grid, 1, backend="gloo") if device == "cuda" else data,
        batch=_axis(sequences, 1),
        context=_axis(sequences, 2),
        shards=_axis(groups, 2, even_if_alone=True),
        replicas=_axis(groups, 1),
        tensor=_axis(grid, 2, even_if_alone=True),
        pipe=_axis(grid, 0),
        expert=_axis(experts, 2),
        expert_data=_axis(experts, 1, even_if_alone=True) if has_experts else data,
        expert_shards=_axis(groups.unflatten(2, (-1, degrees.ep)), 2, even_if_alone=True) if has_experts else Axis(),
        ends=_axis(grid[[0, -1]], 0) if degrees.pp > 1 else Axis(),
    )


def group_of(ranks: tuple[int, ...], backend: str | None) -> Any:
    """A collective. One group for each set of ranks: every group costs a thread or a communicator."""
    if (ranks, backend) not in _groups:
        _groups[ranks, backend] = dist.new_group(list(ranks), backend=backend, **_group_options)
    return _groups[ranks, backend]


def _split_world(sets: list[tuple[int, ...]]) -> None:
    """Where NCCL is bound to its GPU, each new group is a split of the whole world. One split can make them all."""
    if any((ranks, None) not in _groups for ranks in sets):
        own = dist.split_group(split_ranks=list(map(list, sets)), **_group_options)
        for ranks in sets:
            _groups[ranks, None] = own if dist.get_rank() in ranks else dist.GroupMember.NON_GROUP_MEMBER


@cache
def _host_group() -> Any:
    return dist.new_group(backend="gloo", **_group_options)


def _axis(grid: Tensor, dim: int, even_if_alone: bool = False, backend: str | None = None) -> Axis:
    mine = Axis()
    if grid.shape[dim] > 1 or even_if_alone:
        sets = list(map(tuple, grid.movedim(dim, -1).reshape(-1, grid.shape[dim]).tolist()))
        if backend is None and getattr(dist.group.WORLD, "bound_device_id", None):
            _split_world(sets)
        for ranks in sets:
            group = group_of(ranks, backend)
            if dist.get_rank() in ranks:
                mine = Axis(ranks.index(dist.get_rank()), len(ranks), group)
    return mine
