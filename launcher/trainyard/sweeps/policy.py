"""What every driver of a sweep asks: may a point start, with which Plan, and what follows once it has ended.

The answers rest on the sweep's folder alone, so each job may have a Policy of its own.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

from trainyard.config.sections.sweep import Sweep
from trainyard.launch.status import observe
from trainyard.plan import Plan
from trainyard.resolver.checker import Checker
from trainyard.runs.completion import has_finished
from trainyard.runs.folder import RunFolder
from trainyard.sweeps.folder import Point, SweepFolder, SweepRecord
from trainyard.sweeps.halving import Halving
from trainyard.sweeps.points import plan_point
from trainyard.sweeps.search import Search


class Policy:
    def __init__(self, folder: SweepFolder, record: SweepRecord, checker: Checker | None = None) -> None:
        self.folder, self.record, self._checker = folder, record, checker
        self._points = {point.name: point for point in record.points}
        self._plans: dict[str, Plan] = {}  # of the points, if this process began the sweep
        self.unfinished = 0  # of them
        self._failed: set[str] = set()  # also those that could not write so into their folder

    @cached_property
    def checker(self) -> Checker:
        return self._checker or Checker(self.record.config_dirs, self.record.config_name, launching=True)

    @cached_property
    def search(self) -> Search | None:
        return Search(self.folder, self.record, self.checker) if self.record.trials else None

    def begin(self, settings: Sweep, signals: list[int]) -> list[str]:
        """Records the command, and returns the points that train first. Call it under the sweep's lock."""
        unfinished = [name for name in self.record.names if not signals and not self._has_finished(name)]
        self.unfinished = len(unfinished)
        self.folder.write(self.record)
        self.folder.cancel_request.unlink(missing_ok=True)
        RunFolder(self.folder.path).job.unlink(missing_ok=True)  # of a remote job that ran it before
        halving = Halving.begin(self.folder, settings)
        if signals:  # not all points were planned
            return []
        names = halving.first_to_run({name: self._plans.get(name) for name in unfinished}) if halving else unfinished
        self.mark_as_waiting(names)
        return names

    def _has_finished(self, name: str) -> bool:
        point, run = self.point(name), self.folder.point(name)
        if point is None:
            return False
        self._plans[name] = plan_point(self.checker, point, self.folder)
        if not has_finished(run, self._plans[name]):
            return False
        if run.read_status().get("state") != "finished":  # killed after its last checkpoint
            run.write_status("finished")
        self.point_ended(name, "finished")
        return True

    def mark_as_waiting(self, names: Sequence[str]) -> None:
        """How a point ended last time is no longer how it stands."""
        runs = [run for run in map(self.folder.point, names) if run.status.exists()]
        for run, status in zip(runs, observe(runs), strict=True):
            if not status.under_way:
                run.write_status("prepared")

    def point(self, name: str) -> Point | None:
        """Returns None for a trial whose values are still to be chosen."""
        return self.search.chosen(name) if self.search else self._points[name]

    def plan(self, name: str, on_chosen: Callable[[Plan], None] = lambda plan: None) -> tuple[Point, Plan]:
        """Plans a point up to the present rung. A search learns from what has ended, so ask as late as you can."""
        point = self.point(name)
        if point is None:
            assert self.search
            point, plan = self.search.choose(name, lambda plan: on_chosen(self.to_rung(plan)))
        else:
            plan = self._plans.get(name) or plan_point(self.checker, point, self.folder)
        return point, self.to_rung(plan)

    def to_rung(self, plan: Plan) -> Plan:
        halving = self.halving
        return halving.with_pause(plan) if halving else plan

    @property
    def halving(self) -> Halving | None:
        """Another job may have moved it on to the next rung."""
        return Halving.open(self.folder, self.record)

    def point_ended(self, name: str, state: str) -> None:
        if state == "failed":
            self._failed.add(name)
        if self.search:
            self.search.tell(name)

    def has_failed_too_often(self) -> bool:
        failed = {name for name in self.record.names if self.folder.point(name).read_status().get("state") == "failed"}
        return len(failed | self._failed) >= self.record.max_failures

    def may_start(self) -> bool:
        return not (self.folder.cancel_request.exists() or self.has_failed_too_often())

    def next_rung(self) -> list[str]:
        """Prunes and returns the points that go on, once none is on its way to the present rung."""
        halving = self.halving
        if not (halving and self.may_start()):
            return []
        statuses = observe(self.folder.point_folders())
        failures = sum(status.state == "failed" for status in statuses)  # with those whose job was killed
        if failures >= self.record.max_failures or any(status.under_way for status in statuses):
            return []
        return halving.advance()
