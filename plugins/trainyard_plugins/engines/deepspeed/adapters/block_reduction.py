"""Gradients leave a block at a time, as soon as the block's backward has ended.

DeepSpeed sends a bucket only when the next gradient does not fit, wherever in a block that is.
"""

from collections.abc import Sequence
from typing import Any

from torch import nn

from trainyard_plugins.base.patching import patch


class Stage3Buckets:
    takes = "param"

    def __init__(self, zero: Any) -> None:
        self.zero = zero

    def send(self) -> None:
        for dtype in self.zero.ipg_buckets:
            self.zero._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads(dtype)


class Stage12Buckets(Stage3Buckets):
    """With overlap there are two buffers. One travels while the next block fills the other."""

    takes = "param i"

    def send(self) -> None:
        for dtype, bucket in self.zero.ipg_buckets.items():
            if bucket.params:
                self.zero.reduce_ipg_grads(comm_dtype=dtype)
                bucket.index = 1 - bucket.index


def reduce_by_block(buckets: Stage3Buckets, blocks: Sequence[nn.Module]) -> None:
    trained = {block: [weight for weight in block.parameters() if weight.requires_grad] for block in blocks}
    block_of = {weight: block for block, weights in trained.items() for weight in weights}
    current, arrived = None, 0

    def add_and_send(param: nn.Parameter, *group: int) -> None:
        nonlocal current, arrived
        if block_of.get(param) is not current:
            buckets.send()
            current, arrived = block_of.get(param), 0
        add(param, *group)
        arrived += 1
        if current is not None and arrived == len(trained[current]):
            buckets.send()
            arrived = 0

    add = patch(buckets.zero, "reduce_independent_p_g_buckets_and_remove_grads", add_and_send, takes=buckets.takes)
