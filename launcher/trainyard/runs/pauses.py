"""When a point of a pruned sweep stops before its end: at its rung, or because it has diverged."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainyard.plan import Plan
from trainyard.runs.folder import RunFolder
from trainyard.runs.journal import last_with, records_between

BAD_STEPS = 3  # in a row; fewer are a spike
FACTOR = 3  # times the first loss
LEAST_RISE = 2.0  # as a first loss near zero says little of the next batch's


@dataclass
class Divergence:
    """Watches a run for losses that stay far above the first, and for losses or gradients that are not finite."""

    ceiling: float | None = None
    bad_steps: int = 0

    @classmethod
    def after(cls, folder: RunFolder, step: int, began_after: int = 0) -> "Divergence":
        """Returns the watcher as it was after this step, so that a pause changes nothing."""
        watcher = cls()
        first = min(step, began_after + BAD_STEPS)
        for low, high in ((began_after + 1, first), (max(first, step - BAD_STEPS) + 1, step)):
            for record in records_between(folder.metrics, low, high):
                watcher.add(record)
        return watcher

    def add(self, record: Mapping[str, Any]) -> bool:
        """Says whether the run has diverged with this step."""
        loss = record.get("loss")
        # Weights that have blown up can give a finite loss. A skip is ordinary while a loss scale is coming down.
        is_stuck = record.get("skipped") and record["loss_scale"] <= 1
        if is_stuck or loss is None or not math.isfinite(loss):
            self.bad_steps += 1
        else:
            if self.ceiling is None:
                self.ceiling = loss + max((FACTOR - 1) * abs(loss), LEAST_RISE)
            self.bad_steps = self.bad_steps + 1 if loss > self.ceiling else 0
        return self.bad_steps >= BAD_STEPS


def diverged_at(folder: RunFolder) -> int | None:
    """Returns the step, if the run ended on diverging."""
    last = last_with(folder.metrics, "step") or {}
    return last["step"] if last.get("diverged") else None


def has_diverged(plan: Plan, folder: RunFolder) -> bool:
    return plan.pause_step is not None and diverged_at(folder) is not None


def has_paused(plan: Plan, folder: RunFolder, saved_step: int) -> bool:
    """Says whether a run that stopped did so by its Plan, and so is not to be started again."""
    return plan.pause_step is not None and (saved_step >= plan.pause_step or has_diverged(plan, folder))
