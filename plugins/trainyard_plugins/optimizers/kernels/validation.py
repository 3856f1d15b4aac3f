"""Checks a kernel's arguments. Compiled code sees only addresses, so a mistake would corrupt memory."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from ..rules import Rule
from ..shards import Formats, Shard
from ..small_moments import LARGEST_CODES, block_count

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def device_of(shards: Sequence[Shard]) -> torch.device:
    return shards[0].master.device if shards else torch.device("cpu")


def formats_of(shards: Sequence[Shard]) -> Formats:
    formats = shards[0].formats if shards else ()
    if not (set(formats) == {torch.bfloat16} or set(formats) <= LARGEST_CODES.keys()):
        raise ValueError(f"State must be float32, or all bfloat16, or all of 8 bits, not {formats}.")
    return formats


class ShardLayout:
    """Keeps the sizes and device of valid shards, and checks each step's arguments against them."""

    def __init__(self, rule: Rule, shards: Sequence[Shard]) -> None:
        self.device = device_of(shards)
        self.formats = formats_of(shards)
        self.sizes = [shard.master.numel() for shard in shards]
        for index, shard in enumerate(shards):
            if len(shard.state) != len(rule.state_names):
                raise ValueError(f"Shard {index} needs one state tensor for each of {rule.state_names}.")
            self._check(f"Shard {index}'s master", shard.master, self.sizes[index], [torch.float32])
            for place, tensor in enumerate(shard.state):
                dtype = self.formats[place] if self.formats else torch.float32
                self._check(f"Shard {index}'s state", tensor, self.sizes[index], [dtype])
            if len(shard.scales) != sum(dtype in LARGEST_CODES for dtype in self.formats):
                raise ValueError(f"Shard {index} needs one tensor of scales for each state of 8 bits.")
            for scales in shard.scales:
                blocks = block_count(shard.start, self.sizes[index])
                self._check(f"Shard {index}'s scales", scales, blocks, [torch.uint8])
            if shard.half is not None:
                self._check(f"Shard {index}'s half", shard.half, self.sizes[index], list(DTYPE_NAMES))

    def check_step(self, grads: Sequence[Tensor], total: Tensor) -> torch.dtype:
        """Return the gradients' dtype."""
        if total.dtype != torch.float64 or total.device != self.device or not total.numel():
            raise ValueError(f"The total must be a non-empty float64 tensor on {self.device}.")
        if len(grads) != len(self.sizes):
            raise ValueError(f"There are {len(grads)} gradients for {len(self.sizes)} shards.")
        dtype = grads[0].dtype if grads else torch.float32
        if dtype not in DTYPE_NAMES:
            raise ValueError(f"Gradients must be fp32, bf16 or fp16, not {dtype}.")
        # This runs every step, so the loops stay in C unless there is a culprit to name.
        if not (
            list(map(Tensor.numel, grads)) == self.sizes
            and all(map(Tensor.is_contiguous, grads))
            and set(map(attrgetter("dtype"), grads)) <= {dtype}
            and self._all_on_device(grads)
        ):
            for index, grad in enumerate(grads):
                self._check(f"Gradient {index}", grad, self.sizes[index], [dtype])
        return dtype

    def _all_on_device(self, grads: Sequence[Tensor]) -> bool:
        if self.device.type == "cpu":
            return all(map(attrgetter("is_cpu"), grads))
        return set(map(Tensor.get_device, grads)) <= {self.device.index}

    def _check(self, what: str, tensor: Tensor, size: int, dtypes: list[torch.dtype]) -> None:
        if not tensor.is_contiguous():
            raise ValueError(f"{what} must be contiguous.")
        if tensor.numel() != size or tensor.dtype not in dtypes or tensor.device != self.device:
            wanted = " or ".join(map(str, dtypes))
            raise ValueError(
                f"{what} must have {size} elements of {wanted} on {self.device}, "
                f"not {tensor.numel()} of {tensor.dtype} on {tensor.device}."
            )
