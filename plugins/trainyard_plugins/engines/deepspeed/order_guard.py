"""Stops a run whose ranks use different parameters, before ZeRO matches unlike tensors.

ZeRO gathers and reduces in the order in which each rank meets its layers. A rank that follows the
order of its previous micro-batch does nothing here. One that leaves it says so in the store, and
goes on only if all the others leave it in the same way.
"""

import itertools
from collections.abc import Sequence
from datetime import timedelta

from torch import nn

from trainyard.errors import RunFailed
from trainyard_plugins.base.mesh import Axis

PATIENCE = timedelta(seconds=30)
_guards = itertools.count()


class OrderGuard:
    def __init__(self, network: nn.Module, data: Axis) -> None:
        assert data.group is not None
        self.store, self.ranks, self.prefix = data.group.get_group_store(), data.size, f"order/{next(_guards)}"
        self.network, self.passes = network, 0
        self.expected: list[str] = []
        self.seen: list[str] = []
        self.on_known_path = True
        for name, parameter in network.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(lambda _, name=name: self.meet(f"the gradient of {name}"))

    def watch_gathering(self, gathered_whole: Sequence[nn.Module]) -> None:
        inside = {part for module in gathered_whole for part in module.modules()}
        for name, module in self.network.named_modules():
            if module in gathered_whole or (module not in inside and list(module.parameters(recurse=False))):
                module.register_forward_pre_hook(lambda *_, name=name: self.meet(f"layer {name}"), prepend=True)

    def meet(self, event: str) -> None:
        if not self.network.training:  # evaluation reduces nothing, and ends no pass
            return
        position = len(self.seen)
        self.seen.append(event)
        self.on_known_path &= self.expected[position : position + 1] == [event]
        if self.on_known_path:
            return
        key = f"{self.prefix}/{self.passes}/{position}"
        if (first := self.store.compare_set(key, "", event).decode()) != event:
            raise self._different(f"this rank reached {event} where another reached {first}")
        if self.passes and self.seen[:-1] == self.expected[:position]:  # in the first pass, all ranks speak
            if self.store.add(f"{key}/count", 1) == self.ranks:
                self.store.set(f"{key}/all", "")
            try:
                self.store.wait([f"{key}/all"], PATIENCE)
            except RuntimeError:
                usual = "".join(self.expected[position : position + 1])
                raise self._different(f"this rank reached {event} where the others went on to {usual}") from None

    def end_pass(self) -> None:
        self.meet("the end of the micro-batch")
        self.expected, self.seen, self.on_known_path = self.seen, [], True
        self.passes += 1

    @staticmethod
    def _different(detail: str) -> RunFailed:
        return RunFailed(
            f"The ranks use different parameters: {detail}. ZeRO would add up unlike gradients. "
            "Set sharding.stage=0, or sharding.stage=1 without overlap, or run every layer on every rank."
        )
