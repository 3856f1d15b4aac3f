import socket
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trainyard_plugins.base.callback import Callback
from trainyard_plugins.training.trainer import Trainer

WINDOW, ALWAYS = 20, 18  # steps
NOTICEABLE_SHARE, NOTICEABLE_SECONDS = 0.2, 0.02  # of a step
PASS_OVER_FORWARD = 3  # backward is not timed, as it holds the waits for other ranks


class Stragglers(Callback):
    """Names a rank that is always slowest. All ranks end a step together, so each times what it does alone."""

    def __init__(self, trainer: Trainer, notify: Callable[[str], None]) -> None:
        self.trainer, self.notify, self.is_cuda = trainer, notify, trainer.mesh.device.type == "cuda"
        self.marks: list[Any] = []  # the start and the end of each block's forward, in turn
        self.own_seconds: list[float] = []
        self.step_seconds: list[float] = []
        self.named: set[int] = set()
        for block in trainer.blueprint.blocks or [trainer.blueprint.network]:
            # Inside the engine's own hooks, which wait for the block's weights.
            block.register_forward_pre_hook(self._mark)
            block.register_forward_hook(self._mark, prepend=True)

    def _mark(self, block: torch.nn.Module, *_: object) -> None:
        if not block.training:
            return
        if self.is_cuda:
            self.marks.append(torch.cuda.Event(enable_timing=True))
            self.marks[-1].record()
        else:
            self.marks.append(time.perf_counter())

    def _forward_seconds(self) -> float:
        """The step has waited for the device, so every event is complete."""
        spans, self.marks = zip(self.marks[::2], self.marks[1::2], strict=False), []
        return sum(start.elapsed_time(end) / 1e3 if self.is_cuda else end - start for start, end in spans)

    def after_step(self, record: dict[str, Any]) -> None:
        self.own_seconds.append(PASS_OVER_FORWARD * self._forward_seconds() + self.trainer.seconds_alone)
        self.step_seconds.append(record["step_seconds"])
        if len(self.own_seconds) < WINDOW:
            return
        mesh = self.trainer.mesh
        reports = mesh.host_world.gather((mesh.pipe.rank, socket.gethostname(), self.own_seconds))
        step = statistics.median(self.step_seconds)
        self.own_seconds, self.step_seconds = [], []
        if mesh.world.rank != 0:
            return
        for stage in range(mesh.pipe.size):  # stages have unlike work
            peers = {rank: seconds for rank, (its_stage, _, seconds) in enumerate(reports) if its_stage == stage}
            self._judge(peers, [host for _, host, _ in reports], step)

    def _judge(self, peers: dict[int, list[float]], hosts: Sequence[str], step: float) -> None:
        slowest = max(peers, key=lambda rank: statistics.median(peers[rank]))
        others = zip(*(seconds for rank, seconds in peers.items() if rank != slowest), strict=True)
        lags = [own - statistics.median(theirs) for own, theirs in zip(peers[slowest], others, strict=True)]
        noticeable = max(NOTICEABLE_SHARE * step, NOTICEABLE_SECONDS)
        if slowest not in self.named and sum(lag > noticeable for lag in lags) >= ALWAYS:
            self.named.add(slowest)
            node = slowest // self.trainer.plan.procs_per_node
            self.notify(
                f"Rank {slowest}, on node {node} ({hosts[slowest]}), is always the slowest: it needs about "
                f"{statistics.median(lags):.2g} s more for each step, and the others wait. Look at its device, its "
                "cores and its path to the data."
            )
