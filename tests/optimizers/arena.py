"""Test tensors at chosen alignments, with guard values on both sides."""

import torch

from trainyard_plugins.optimizers.shards import Shard

GUARD_SIZE = 16  # keeps 32-byte alignment in every format
GUARD_VALUE = 12288.0  # exact in every format, and large enough to show in a norm


class Arena:
    def __init__(self, device="cpu"):
        self._device = device
        self._generator = torch.Generator().manual_seed(0)
        self._buffers = []
        self._guards = []

    def tensor(self, size, dtype=torch.float32, offset=0, low=-1.0, high=1.0):
        start = GUARD_SIZE + offset
        buffer = torch.full((start + size + GUARD_SIZE,), GUARD_VALUE)
        buffer[start : start + size].uniform_(low, high, generator=self._generator)
        buffer = buffer.to(self._device, dtype)
        self._buffers.append(buffer)
        self._guards += [buffer[:start], buffer[start + size :]]
        return buffer[start : start + size]

    def shard(self, rule, size, half=torch.bfloat16, *, offset=0, state_offset=0, half_offset=0, **options):
        # Weights and state are away from zero, so that the error of even a one-element shard is relative.
        return Shard(
            self.tensor(size, offset=offset, low=0.5),
            tuple(self.tensor(size, offset=state_offset, low=2.0, high=3.0) for _ in rule.state_names),
            None if half is None else self.tensor(size, half, half_offset),
            **options,
        )

    def snapshot(self):
        """Every byte handed out."""
        return torch.cat([buffer.view(torch.uint8) for buffer in self._buffers]).cpu()

    def assert_guards_intact(self):
        assert all(bool((guard == GUARD_VALUE).all()) for guard in self._guards)
