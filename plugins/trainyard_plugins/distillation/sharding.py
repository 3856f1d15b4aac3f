"""Spreads a frozen block's weights over ranks, and gathers them for as long as it runs."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from trainyard_plugins.base.clock import communicating
from trainyard_plugins.base.mesh import Axis


class ShardedBlock:
    """Give it each of its parameters once that has its values. All ranks must run the block together."""

    def __init__(self, block: nn.Module, ranks: Axis) -> None:
        self.ranks, self.shapes = ranks, dict[nn.Parameter, torch.Size]()
        self.own: torch.Tensor | None = None
        block.register_forward_pre_hook(self._gather)
        block.register_forward_hook(self._release)

    def take(self, parameter: nn.Parameter) -> None:
        self.shapes[parameter] = parameter.shape
        padded = F.pad(parameter.data.flatten(), (0, -parameter.numel() % self.ranks.size))
        part = padded.view(self.ranks.size, -1)[self.ranks.rank]
        self.own = part.clone() if self.own is None else torch.cat([self.own, part])
        parameter.data = part.new_empty(0)

    def _gather(self, *_: Any) -> None:
        if self.own is None:
            return
        whole = self.own.new_empty(self.ranks.size, len(self.own))
        with communicating():
            dist.all_gather(list(whole), self.own, self.ranks.group)
        widths = [-(-shape.numel() // self.ranks.size) for shape in self.shapes.values()]
        for (parameter, shape), parts in zip(self.shapes.items(), whole.split(widths, dim=1), strict=True):
            parameter.data = parts.flatten()[: shape.numel()].view(shape)

    def _release(self, *_: Any) -> None:
        for parameter in self.shapes:
            parameter.data = parameter.new_empty(0)
