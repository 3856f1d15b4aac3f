"""Lays out the addresses and scalars that a compiled pass reads, as csrc/step.h declares them."""

import ctypes
import functools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ..rules.rule import Hyper, Rule
from ..shards import Scaling, Shard
from ..small_moments import BLOCK
from .source import trace
from .validation import DTYPE_NAMES, ShardLayout

HALF_KINDS = {torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}


@functools.cache
def arguments_type(coefficient_count: int) -> type[ctypes.Structure]:
    class Arguments(ctypes.Structure):
        _fields_ = (
            ("shards", ctypes.c_void_p),
            ("grads", ctypes.c_void_p),
            ("shard_count", ctypes.c_int64),
            ("tile_count", ctypes.c_int64),
            ("partials", ctypes.c_void_p),
            ("partial_count", ctypes.c_int64),
            ("total", ctypes.c_void_p),
            ("unscale", ctypes.c_double),
            ("max_norm", ctypes.c_double),
            ("max_value", ctypes.c_double),
            ("step", ctypes.c_int64),
            ("coefficients", ctypes.c_float * (2 * max(1, coefficient_count))),
        )

    return Arguments


class ShardTable:
    """The table is built once, on the shards' device. A step rewrites only the gradients' addresses, if they moved.

    Each shard is cut into tiles of `tile` elements, phased so that they start where the master is
    aligned to `pack` elements or, with small moments, where a block does. The sum of squares has a
    partial a tile, up to `max_partials`.
    """

    def __init__(
        self, rule: Rule, shards: Sequence[Shard], *, tile: int, pack: int = 1, max_partials: int = 2**63
    ) -> None:
        self._rule = rule
        self._layout = ShardLayout(rule, shards)
        self._coefficient_names = trace(rule).coefficient_names
        device = self._layout.device

        # Aliases keep the memory alive even if a tensor's `.data` is pointed elsewhere.
        self._owners = [
            tensor.detach()
            for shard in shards
            for tensor in (shard.master, *shard.state, *shard.scales, shard.half)
            if tensor is not None
        ]
        rows: list[int] = []
        self.tile_count = 0
        for shard in shards:
            size = shard.master.numel()
            phase = shard.start % BLOCK if self._layout.formats else shard.master.data_ptr() // 4 % pack
            phase = phase if size else 0
            rows += [self.tile_count, size, phase, *_row_ending(shard)]
            self.tile_count += -(-(phase + size) // tile)
        self.partial_count = max(1, min(self.tile_count, max_partials))

        self._rows = torch.tensor(rows, dtype=torch.int64, device=device)
        self._partials = torch.empty(self.partial_count, dtype=torch.float64, device=device)
        self._grads = torch.empty(len(shards), dtype=torch.int64, device=device)
        self._grad_addresses: list[int] = []
        self.arguments = arguments_type(len(self._coefficient_names))(
            shards=self._rows.data_ptr(),
            grads=self._grads.data_ptr(),
            shard_count=len(shards),
            tile_count=self.tile_count,
            partials=self._partials.data_ptr(),
            partial_count=self.partial_count,
        )

    def bind(self, grads: Sequence[Tensor], total: Tensor) -> str:
        """Point the arguments at this step's tensors. Returns the name of the gradients' format."""
        dtype = self._layout.check_step(grads, total)
        addresses = list(map(Tensor.data_ptr, grads))
        if addresses != self._grad_addresses:
            self._upload(addresses)
            self._grad_addresses = addresses
        self.arguments.total = total.data_ptr()
        return DTYPE_NAMES[dtype]

    def set_scalars(self, scaling: Scaling, hyper: Hyper, step: int) -> None:
        arguments = self.arguments
        arguments.unscale = scaling.unscale
        arguments.max_norm = scaling.max_norm
        arguments.max_value = scaling.max_value
        arguments.step = step
        both = self._rule.coefficients_by_decay(hyper, step)
        values = [getattr(coefficients, name) for name in self._coefficient_names for coefficients in both]
        arguments.coefficients[: len(values)] = values

    def _upload(self, addresses: list[int]) -> None:
        packed = struct.pack(f"{len(addresses)}q", *addresses)
        if self._grads.is_cpu:
            ctypes.memmove(self._grads.data_ptr(), packed, len(packed))
            return
        # A new pinned buffer each time: torch does not reuse it until the queued copy has run.
        staging = torch.empty(len(addresses), dtype=torch.int64, device="cpu", pin_memory=True)
        ctypes.memmove(staging.data_ptr(), packed, len(packed))
        self._grads.copy_(staging, non_blocking=True)


def _row_ending(shard: Shard) -> list[int]:
    (norm_weight_bits,) = struct.unpack("q", struct.pack("d", shard.norm_weight))
    half = (0, 0) if shard.half is None else (HALF_KINDS[shard.half.dtype], shard.half.data_ptr())
    arrays = map(Tensor.data_ptr, (shard.master, *shard.state))
    scales = [scales.data_ptr() for scales in shard.scales] or [0] * len(shard.state)
    return [int(shard.decays), norm_weight_bits, *half, *arrays, 0, *scales, shard.start // BLOCK, shard.seed]
