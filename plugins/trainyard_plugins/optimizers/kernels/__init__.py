"""Chooses the back end that runs a rule over a set of shards."""

import functools
import warnings
from collections.abc import Callable, Sequence

import torch

from ..rules import Rule
from ..shards import Formats, Shard
from .cpu import CpuKernel
from .cuda import CudaKernel
from .protocol import Kernel, KernelUnavailable
from .self_check import KernelFactory, self_check
from .torch_ops import TorchKernel
from .validation import device_of, formats_of

__all__ = ["Kernel", "make_kernel"]

COMPILED: dict[str, KernelFactory] = {"cpu": CpuKernel, "cuda": CudaKernel}


def make_kernel(
    rule: Rule, shards: Sequence[Shard], *, fused: bool = True, notify: Callable[[str], None] = warnings.warn
) -> Kernel:
    """Returns the compiled kernel for the shards' device. Without one, it tells `notify` why and uses torch ops."""
    if fused:
        device = device_of(shards)
        obstacle = find_obstacle(rule, device, formats_of(shards))
        if obstacle is None:
            return COMPILED[device.type](rule, shards)
        notify(f"The {rule.name} step on {device} runs in torch ops, which is slower: {obstacle}")
    return TorchKernel(rule, shards)


@functools.cache
def find_obstacle(rule: Rule, device: torch.device, formats: Formats = ()) -> str | None:
    """Build and check the compiled kernel, once a process. None means that it works."""
    if device.type not in COMPILED:
        return "there is no fused kernel for this kind of device."
    try:
        self_check(COMPILED[device.type], rule, device, formats)
    except KernelUnavailable as error:
        return str(error)
    return None
