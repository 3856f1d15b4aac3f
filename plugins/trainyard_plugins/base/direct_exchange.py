"""All-gather and reduce-scatter as direct messages between the ranks, for gloo.

gloo's own all-gather copies its result twice, and its reduce-scatter is an all-reduce of a copy. Each takes three to
five times as long.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainyard_plugins.base.clock import communicating


class Exchange:
    """Messages on their way, with the interface of torch's Work."""

    def __init__(self, outgoing: list[Tensor], incoming: list[Tensor], group: dist.ProcessGroup) -> None:
        """Both lists have an entry for each rank of the group. This rank's own is not used."""
        self.messages: list[Any] = []
        for distance in range(1, group.size()):
            source, target = (group.rank() - distance) % group.size(), (group.rank() + distance) % group.size()
            if incoming[source].numel():
                self.messages.append(dist.irecv(incoming[source], group=group, group_src=source))
            if outgoing[target].numel():
                self.messages.append(dist.isend(outgoing[target], group=group, group_dst=target))

    def wait(self) -> None:
        while self.messages:
            with communicating():
                self.messages.pop().wait()


class Reduction:
    """Sends each rank its part, and adds what arrives to this rank's own, in place."""

    def __init__(self, parts: list[Tensor], group: dist.ProcessGroup) -> None:
        self.own = parts[group.rank()]
        self.arriving = [self.own if rank == group.rank() else torch.empty_like(self.own) for rank in range(len(parts))]
        self.exchange = Exchange(parts, self.arriving, group)

    def result(self) -> Tensor:
        self.exchange.wait()
        for part in self.arriving:
            if part is not self.own:
                self.own.add_(part)
        return self.own


def all_gather(
    output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
) -> Exchange:
    parts = list(output_tensor.detach().view(group.size(), -1))
    own = parts[group.rank()]
    if own.data_ptr() != input_tensor.data_ptr():
        own.copy_(input_tensor.detach().view(-1))
    exchange = Exchange([own] * group.size(), parts, group)
    if not async_op:
        exchange.wait()
    return exchange


def reduce_scatter(output: Tensor, input: Tensor, op: Any, group: dist.ProcessGroup, async_op: bool = False) -> None:
    """Uses up `input`, as DeepSpeed's callers allow."""
    assert op == dist.ReduceOp.SUM and not async_op
    total = Reduction(list(input.view(group.size(), -1)), group).result()
    if total.data_ptr() != output.data_ptr():
        output.copy_(total)
