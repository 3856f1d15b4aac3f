"""Tells a model's matrices from its gains, biases and other vectors, by the modules that hold them."""

import re
from dataclasses import replace

from torch import nn

from trainyard_plugins.base.blueprint import Blueprint

_MAPS = (nn.Linear, nn.Embedding, nn.modules.conv._ConvNd)


def with_roles(blueprint: Blueprint) -> Blueprint:
    placements = dict(blueprint.placements)
    for module in blueprint.network.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter in placements and _holds_vectors(module, name, placements[parameter].full_shape):
                placements[parameter] = replace(placements[parameter], holds_vectors=True)
    return replace(blueprint, placements=placements)


def _holds_vectors(module: nn.Module, name: str, shape: tuple[int, ...]) -> bool:
    """A norm may have gains for each head, a state space its rates for each channel, and a vector axes of length 1."""
    if isinstance(module, _MAPS) and name == "weight":
        return False
    is_norm = bool(re.search("Norm(?![a-z])", type(module).__name__))
    return (
        is_norm or name.endswith("bias") or name == "A_log" or (len(shape) > 2 and sum(size > 1 for size in shape) < 2)
    )
