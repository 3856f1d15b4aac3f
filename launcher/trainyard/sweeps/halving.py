"""Successive halving. All points train to a rung and pause, and then the better half goes on to the next.

Whoever sees a rung's last point end makes the decision, so nothing has to stay up. It rests on the points' metrics
alone, and each launch makes it again from the first rung.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean

from trainyard.config.sections.sweep import Sweep
from trainyard.launch.start import write_plan
from trainyard.launch.supervisor import saved_step
from trainyard.plan import Plan
from trainyard.plan.course import Course
from trainyard.runs.folder import RunFolder
from trainyard.runs.journal import last_with, records_between
from trainyard.runs.pauses import diverged_at
from trainyard.storage import read_json_if_intact, write_json
from trainyard.sweeps.folder import SweepFolder, SweepRecord
from trainyard.sweeps.metric import MOST_SMOOTHED_STEPS

SMOOTHED_SHARE = 0.25  # of the steps up to a rung, the last ones whose mean counts


@dataclass(kw_only=True)
class Ladder:
    rungs: int
    concurrency: int | None  # for the job that queues the next rung
    alive: list[str]
    rung: int = 0  # that the living points are on their way to; `rungs` stands for the run's end
    pruned: dict[str, str] = field(default_factory=dict)  # why, by name


def _has_run_out_of_patience(run: RunFolder) -> bool:
    """Such a point has got as far as it will, so it stands at every later rung."""
    return (
        bool((last_with(run.metrics, "step") or {}).get("stopped_early"))
        and run.read_status().get("state") == "finished"
    )


def _own_steps(run: RunFolder) -> range:
    """A branch has its parent's steps behind it."""
    stored = read_json_if_intact(run.plan) or {}
    return range(Course.from_json(stored.get("course")).first_step, stored.get("steps", 0))


class Halving:
    def __init__(self, folder: SweepFolder, ladder: Ladder, record: SweepRecord | None = None) -> None:
        self.folder, self.ladder, self.record = folder, ladder, record or folder.read()

    @classmethod
    def begin(cls, folder: SweepFolder, settings: Sweep) -> "Halving | None":
        """Starts at the first rung. Without pruning, it forgets what was pruned before."""
        if settings.prune == "none":
            folder.halving.unlink(missing_ok=True)
            return None
        record = folder.read()
        largest = max(map(len, record.groups(record.names).values()))
        rungs = min(settings.rungs, math.ceil(math.log2(largest)))  # no more than it takes to leave one point
        halving = cls(folder, Ladder(rungs=rungs, concurrency=settings.concurrency, alive=record.names), record)
        halving._save()
        return halving

    @classmethod
    def open(cls, folder: SweepFolder, record: SweepRecord | None = None) -> "Halving | None":
        stored = read_json_if_intact(folder.halving)
        return cls(folder, Ladder(**stored), record) if stored else None

    def _save(self) -> None:
        write_json(self.folder.halving, asdict(self.ladder))

    @property
    def places_at_next_rung(self) -> int:
        groups = self.record.groups(self.ladder.alive).values() if self.ladder.rung < self.ladder.rungs else ()
        return sum(math.ceil(len(names) / 2) for names in groups)

    def _pause_step(self, steps: range) -> int:
        return steps.start + math.ceil(len(steps) / 2 ** (self.ladder.rungs - self.ladder.rung))

    def with_pause(self, plan: Plan) -> Plan:
        return replace(plan, pause_step=self._pause_step(range(plan.course.first_step, plan.steps)))

    def _rung_step(self, run: RunFolder) -> int | None:
        """Returns the step of the present rung, if the point has got there."""
        step = self._pause_step(_own_steps(run))
        if not step or saved_step(run) >= step:
            return step
        return saved_step(run) if _has_run_out_of_patience(run) else None

    def first_to_run(self, unfinished: Mapping[str, Plan | None]) -> list[str]:
        """Returns the points that train first. A trial that is still to be chosen has no Plan."""
        due = []
        for name, plan in unfinished.items():
            run = self.folder.point(name)
            if plan and (
                saved_step(run) >= self._pause_step(range(plan.course.first_step, plan.steps)) or diverged_at(run)
            ):
                write_plan(plan, run)  # a later rung starts from the stored Plan, which may be an older command's
                run.write_status("stopped")
            else:
                due.append(name)
        return due or self.advance()

    def advance(self) -> list[str]:
        """Prunes, and returns the points that train next. Call it once no point is on its way to the present rung."""
        while self.ladder.rung < self.ladder.rungs:
            groups = self.record.groups(self.ladder.alive).values()
            self.ladder.alive = [name for names in groups for name in self._better_half(names)]
            self.ladder.rung += 1
            self._save()
            due = [name for name in self.ladder.alive if not self._rung_step(self.folder.point(name))]
            if due:
                return due
        return []

    def _better_half(self, names: list[str]) -> list[str]:
        """A point that failed, diverged or was cancelled is among the worse half."""
        ladder, metric = self.ladder, self.record.metric
        runs = {name: self.folder.point(name) for name in names}
        scores = {name: self.score(name) for name, run in runs.items() if self._rung_step(run) and not diverged_at(run)}
        sign = 1 if self.record.goal == "min" else -1
        # A tie goes by the name, which does not depend on the order of the points.
        ranked = sorted((sign * score, name) for name, score in scores.items() if score is not None)
        for place, (_, name) in enumerate(ranked, 1):
            if place > math.ceil(len(names) / 2):
                ranking = f"place {place} of {len(names)}"
                ladder.pruned[name] = f"{metric} {scores[name]:.5g} at step {self._rung_step(runs[name])}, {ranking}"
        return [name for name in scores if name not in ladder.pruned]

    def score(self, name: str) -> float | None:
        """Returns the metric at the present rung: held out, or else smoothed.

        A point that did not report it there gets None, and cannot be pruned.
        """
        run, metric = self.folder.point(name), self.record.metric
        step = self._rung_step(run)
        if step is None:
            return None
        smoothed = math.ceil(SMOOTHED_SHARE * (step - _own_steps(run).start))
        window = 1 if metric.startswith("eval_") else min(smoothed, MOST_SMOOTHED_STEPS)
        records = records_between(run.metrics, step - window + 1, step)
        values = [record[metric] for record in records if metric in record]
        finite = [value for value in values if isinstance(value, int | float)]
        if finite:
            return fmean(finite)
        worst = math.inf if self.record.goal == "min" else -math.inf
        return worst if values else None

    def state_of(self, name: str) -> tuple[str, str | None]:
        """Returns what to call a point that has stopped, and why it was pruned."""
        run = self.folder.point(name)
        if step := diverged_at(run):
            return "pruned", f"diverged at step {step}"
        if name in self.ladder.pruned:
            return "pruned", self.ladder.pruned[name]
        return "paused" if self._rung_step(run) else "stopped", None
