"""Cuts a parameter while it is on the meta device, so that no rank ever holds the whole of it."""

from dataclasses import replace

import torch
from torch import nn

from trainyard_plugins.base.blueprint import Placements
from trainyard_plugins.base.boxes import share
from trainyard_plugins.base.mesh import Axis


def cut(placements: Placements, parameter: nn.Parameter, dim: int, ranks: Axis, by_ep: bool = False) -> None:
    before = placements[parameter]
    box = before.box.narrow(dim, share(before.box.shape[dim], ranks.size, ranks.rank))
    parameter.data = torch.empty(box.shape, device="meta")
    after = replace(before, box=box)
    placements[parameter] = replace(after, split_by_ep=True) if by_ep else replace(after, split_by_tp=True)


def halves(placements: Placements, parameter: nn.Parameter, dim: int) -> list[nn.Parameter]:
    """Returns two parameters that take the place of one. Each is a box of the same tensor in a checkpoint."""
    both, parts = placements.pop(parameter), []
    for index in range(2):
        box = both.box.narrow(dim, share(both.box.shape[dim], 2, index))
        parts.append(nn.Parameter(torch.empty(box.shape, device="meta"), parameter.requires_grad))
        placements[parts[-1]] = replace(both, box=box)
    return parts
