"""The one optimizer step, for every layout and precision: two passes over memory, and one collective.

Muon adds its own passes and messages.
"""

import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from trainyard.plan import Plan
from trainyard.plan.schedules import learning_rate
from trainyard_plugins.base.clock import communicating
from trainyard_plugins.optimizers.shards import Scaling
from trainyard_plugins.state.rank_state import RankState
from trainyard_plugins.state.slices import OwnedSlice
from trainyard_plugins.step.scaler import LossScaler
from trainyard_plugins.step.torch_optimizer import TorchOptimizerKernel
from trainyard_plugins.step.updater import make_updaters


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float  # of the true mean gradient, before clipping
    lr: float
    loss_scale: float
    skipped: bool
    optimizer_seconds: float
    stop: bool  # some rank was asked to
    metric_sums: list[float]  # summed over the ranks


class Step:
    def __init__(
        self,
        plan: Plan,
        state: RankState,
        slices: list[OwnedSlice],
        notify: Callable[[str], None],
        hidden_matrices: Collection[str] | None = None,
    ) -> None:
        """A collective. `hidden_matrices` is the blueprint's."""
        self.plan, self.state, self.mesh = plan, state, state.mesh
        precision, clipping = plan.config.precision, plan.config.clipping
        self.scaler = LossScaler(precision)
        self.updates = 0  # skipped steps advance neither bias correction nor the schedule
        self.delay = plan.batch.accumulation if precision.delay_scale and precision.dtype != "fp32" else 1
        self.max_norm = clipping.max_norm if clipping.kind == "global_norm" else math.inf
        self.max_value = clipping.max_value if clipping.kind == "value" else math.inf

        # Kernels of one rule would each give the same warning.
        self.updaters = make_updaters(plan, state, slices, hidden_matrices, cache(notify))
        # The sum of squares, the sum of losses, and the number of ranks that want to stop.
        device = state.flat_buffers[0].master.device
        self.totals = torch.zeros(3, dtype=torch.float64, device=device)
        self.peers = self.mesh.world if device == self.mesh.device else self.mesh.host_world

    def loss_weight(self, count: int) -> float:
        """Returns what each micro-batch's loss sum is multiplied by. The reduction will divide by dp."""
        return self.scaler.state.scale * self.delay * self.mesh.data.size / max(count, 1)

    def run(self, loss_sum: Tensor, count: int, stop: bool, metric_sums: Tensor | None = None) -> StepResult:
        """`metric_sums` need a sum over all ranks too. They share the step's collective and its wait."""
        if metric_sums is not None and len(metric_sums):
            if len(self.totals) != 3 + len(metric_sums):
                self.totals = self.totals.new_zeros(3 + len(metric_sums))
            self.totals[3:].copy_(metric_sums, non_blocking=True)
        self.totals[1].copy_(loss_sum, non_blocking=True)
        self.totals[2].fill_(stop)
        with communicating() if self.mesh.data.size > 1 else nullcontext():
            self.state.synchronize()  # for reductions on other streams, and as backward is not the step's time
            started = time.perf_counter()
            if self.plan.wait_for_reduction:
                self.state.wait()
        gradients = self.state.gradients()
        self._sum_squares(gradients)
        self.share_totals()

        scale, lr = self.scaler.state.scale, learning_rate(self.plan, self.updates)
        scaling = Scaling(1 / (scale * self.delay), self.max_norm, self.max_value)
        for updater in self.updaters:
            settings = updater.settings | {"lr": lr * updater.rate}
            updater.kernel.update(updater.own(gradients), self.totals, scaling, settings, self.updates + 1)
        squares, loss, stops, *summed = self.totals.tolist()
        skipped = not math.isfinite(squares)

        del gradients
        self.state.clear_gradients()
        self.state.publish()
        self.updates += not skipped
        self.scaler.update(skipped)
        norm = math.inf if skipped else math.sqrt(squares) * scaling.unscale
        seconds = time.perf_counter() - started
        return StepResult(loss / max(count, 1), norm, lr, scale, skipped, seconds, stops > 0, summed)

    def _sum_squares(self, gradients: Sequence[Tensor]) -> None:
        if not self.updaters:  # a small model can leave a rank without a slice
            self.totals[0].zero_()
            return
        first, *others = self.updaters
        first.kernel.sum_squares(first.own(gradients), self.totals)
        for updater in others:
            part = torch.zeros_like(self.totals)
            updater.kernel.sum_squares(updater.own(gradients), part)
            self.totals += part

    @property
    def kernel_name(self) -> str:
        return " and ".join(dict.fromkeys(updater.kernel.name for updater in self.updaters))

    @property
    def torch_optimizers(self) -> list[TorchOptimizerKernel]:
        return [updater.kernel for updater in self.updaters if isinstance(updater.kernel, TorchOptimizerKernel)]

    def share_totals(self) -> None:
        """An overflow on any rank makes the sum non-finite on all, so it needs no flag of its own."""
        self.peers.sum_(self.totals)
