"""Gives a blueprint's parameters memory, one at a time, so that stage 3 never holds the whole model."""

from collections.abc import Callable

import torch
from torch import nn

from trainyard.plan import Plan
from trainyard_plugins.base.blueprint import Blueprint
from trainyard_plugins.base.boxes import TensorSource
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.base.host_memory import return_freed_pages
from trainyard_plugins.base.mesh import Mesh


def allocate(
    blueprint: Blueprint, source: TensorSource, plan: Plan, mesh: Mesh, shard: Callable[[nn.Parameter], None] | None
) -> None:
    """Frozen parameters get their values here. The others get theirs from the masters, once those exist."""
    dtype = DTYPES[plan.config.precision.weights]
    for parameter, placement in blueprint.placements.items():
        if parameter in blueprint.encoders:
            values = blueprint.encoders[parameter](source.read(placement.name, placement.box).to(mesh.device), dtype)
            return_freed_pages()
        else:
            values = torch.empty(placement.box.shape, dtype=dtype, device=mesh.device)
            if not parameter.requires_grad:
                values.copy_(source.read(placement.name, placement.box))
        torch.utils.swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
        del values
        if shard:
            shard(parameter)
            return_freed_pages()  # or each whole parameter would stay, between two shards
    for buffer in blueprint.network.buffers():  # in place: the blueprint refers to these very tensors
        if buffer.device != mesh.device:
            torch.utils.swap_tensors(buffer, buffer.to(mesh.device))
