"""The points of a sweep, each one checked before any starts."""

import hashlib
import json
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from trainyard.config.keys import LAYOUT
from trainyard.config.overrides import format_changes, run_dir_override
from trainyard.config.schema import KEYS, Config
from trainyard.config.sections.sweep import Sweep
from trainyard.config.validate import validate
from trainyard.errors import Refused, did_you_mean
from trainyard.launch.start import check_and_prepare
from trainyard.migrations import value_read_as_number
from trainyard.plan import Plan
from trainyard.resolver.checker import Checker
from trainyard.resolver.draft import Draft
from trainyard.resolver.estimates.run_time import RunTime, Totals, known_run_time
from trainyard.resolver.findings import ERROR, UNREADABLE, Finding
from trainyard.storage import read_json_if_intact
from trainyard.sweeps.folder import POINTS, Point, SweepFolder
from trainyard.sweeps.grammar import MAX_POINTS, Space, read_space
from trainyard.sweeps.metric import with_metric

SEARCH_SAMPLE = 200  # of a search's corners, how many are checked at first. Each trial is checked too.
# The draft holds what the others come to, whether they were set or derived.
_LAYOUT_KEYS = [
    name
    for name, key in KEYS.items()
    if key.info.role is LAYOUT
    and name
    not in ("parallel.dp", "batch.micro_size", "batch.accumulation", "cluster.procs_per_node", "cluster.device")
]


@dataclass(frozen=True)
class CheckedPoint:
    point: Point
    findings: list[Finding]
    same_as: str | None = None  # the point that runs in its place
    time: RunTime | None = None
    config: Config | None = None

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity is ERROR]

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.point.name,
            "overrides": self.point.overrides,
            "ok": not self.errors,
            "same_as": self.same_as,
            "time": self.time and self.time.to_json(),
            "findings": [finding.to_json() for finding in self.findings],
        }


@dataclass(frozen=True)
class SweepCheck:
    """For a search, the points are the corners of its space."""

    space: Space
    settings: Sweep
    directory: str | None
    points: list[CheckedPoint]
    chooses: bool = True  # as in its record

    @property
    def to_run(self) -> list[Point]:
        return [checked.point for checked in self.points if not checked.errors and not checked.same_as]

    @property
    def ok(self) -> bool:
        return bool(self.to_run)

    @property
    def totals(self) -> Totals | None:
        """Adds up the points that will run. A search's trials are each taken to cost what its average corner does."""
        times = [checked.time for checked in self.points if not checked.errors and not checked.same_as]
        return Totals.of(times, self.settings.trials)

    def to_json(self) -> dict[str, Any]:
        points, totals = [point.to_json() for point in self.points], self.totals
        ranking = {"metric": self.settings.metric, "goal": self.settings.goal}
        return {
            "ok": self.ok,
            **ranking,
            "trials": self.settings.trials,
            "time": totals and totals.to_json(),
            "points": points,
        }


def make_point(space: Space, values: Sequence[str], name: str | None = None) -> Point:
    """Names a point by its swept values, so that a sweep that is widened or reordered finds its earlier points."""
    swept = {axis.name: value for axis, value in zip(space.axes, values, strict=True)}
    return Point(name or _name_of(swept), swept, space.overrides_for(values))


def _name_of(swept: dict[str, str]) -> str:
    return hashlib.sha256(json.dumps(swept, sort_keys=True).encode()).hexdigest()[:10]


def _grid(space: Space, folder: SweepFolder | None, begun: set[str]) -> list[Point]:
    """Lists the points. One that has begun keeps its name."""
    points = [make_point(space, values) for values in space.combinations()]
    if not (folder and begun and folder.reads_text_as_numbers):
        return points
    unclaimed = begun - {point.name for point in points}
    for number, point in enumerate(points):
        stored_name = _name_of({name: value_read_as_number(name, value) for name, value in point.values.items()})
        if stored_name in unclaimed and point.name not in begun:
            unclaimed.remove(stored_name)
            points[number] = replace(point, name=stored_name)
    return points


def check_sweep(checker: Checker, overrides: Sequence[str]) -> SweepCheck:
    space = read_space(overrides, checker.composer)
    first, _ = checker.composer.compose(space.overrides_for(next(space.combinations())))
    config = validate(first).config
    _refuse_grouping(config.sweep, [axis.name for axis in space.axes])
    if config.sweep.trials:
        if not space.axes:
            raise Refused("sweep.trials needs something to choose, such as 'optimizer.lr=interval(1e-4,1e-3)'.")
        corners = islice(space.combinations(), 0, None, 1 + min(space.size, MAX_POINTS) // SEARCH_SAMPLE)
        points = [_check(checker, make_point(space, values), None)[0] for values in islice(corners, SEARCH_SAMPLE)]
        return _sweep_check(space, config, points)
    if endless := [axis.text for axis in space.axes if axis.interval]:
        raise Refused(f"{endless[0]} is for a search. Say how many points Optuna may try, as in sweep.trials=20.")
    if space.size > MAX_POINTS:
        raise Refused(
            f"These overrides have {space.size:,} combinations, and a sweep holds at most {MAX_POINTS:,} points. "
            "Narrow them, or let Optuna choose among them with sweep.trials=N."
        )
    folder = SweepFolder(config.run.dir) if config.run.dir else None
    begun = folder.begun_points() if folder else set()
    first_with: dict[Hashable, str] = {}
    points = []
    for point in _grid(space, folder, begun):
        checked, meaning = _check(checker, point, folder if point.name in begun else None)
        meaning = meaning and (meaning, *map(point.values.get, config.sweep.group_keys))  # each group needs its own
        if meaning in first_with:
            checked = replace(checked, same_as=first_with[meaning])
        elif meaning:
            first_with[meaning] = point.name
        points.append(checked)
    return _sweep_check(space, config, points)


def _refuse_grouping(settings: Sweep, swept: Sequence[str]) -> None:
    if settings.group_keys and settings.trials:
        raise Refused(
            "A search would spend its trials on the best group. List the values to try and leave out sweep.trials, "
            "or run one search for each group."
        )
    if unswept := [name for name in settings.group_keys if name not in swept]:
        raise Refused(
            f"sweep.group_by names {unswept[0]}, which is not swept.{did_you_mean(unswept[0], swept)} "
            "Give that key several values, or leave it out."
        )


def _sweep_check(space: Space, config: Config, points: list[CheckedPoint]) -> SweepCheck:
    folder = SweepFolder(config.run.dir) if config.run.dir else None
    earlier = folder.read() if folder and "axes" in (read_json_if_intact(folder.record) or {}) else None
    valid = [checked.config for checked in points if checked.config and not checked.errors]
    # A search has told Optuna its metric. A grid is ranked afresh.
    settings = with_metric(config.sweep, valid, (earlier.metric, earlier.goal) if earlier and earlier.trials else None)
    return SweepCheck(space, settings, config.run.dir, points, chooses=earlier is None or earlier.chooses)


def _check(checker: Checker, point: Point, resumed_in: SweepFolder | None) -> tuple[CheckedPoint, Hashable]:
    """Checks a point without the search for fixes, which costs many checks."""
    try:
        resolution = checker.resolve(_placed(checker, point, resumed_in) if resumed_in else point.overrides)
    except Refused as error:
        return CheckedPoint(point, [Finding(UNREADABLE, ERROR, str(error))]), None
    checked = CheckedPoint(
        point, resolution.findings, time=known_run_time(resolution.draft), config=resolution.draft.config
    )
    return checked, None if resolution.errors else _meaning(resolution.draft)


def _meaning(draft: Draft) -> Hashable:
    """Returns a value that is equal for points that differ only in operational keys, or in keys without effect."""
    config = draft.config
    layout = [config[name] if config.has_effect(name) else None for name in _LAYOUT_KEYS]
    found = draft.facts.data  # once the tokens are prepared, their digest is among the learning values
    data = (None if found.prepared else found.cache_folder, found.held_out_files)
    text = ascii((draft.learning, layout, draft.parallel, draft.batch, draft.procs_per_node, draft.device, data))
    return hashlib.sha256(text.encode()).digest()


def _placed(checker: Checker, point: Point, folder: SweepFolder) -> list[str]:
    """Gives the point a folder of its own and, below the sweep's store, a store of its own."""
    store = checker.composer.compose(point.overrides)[0].values.get("checkpoint.store")
    below = {"checkpoint.store": f"{str(store).rstrip('/')}/{POINTS}/{point.name}"} if store else {}
    return [*point.overrides, run_dir_override(folder.point(point.name).path), *format_changes(below)]


def plan_point(checker: Checker, point: Point, folder: SweepFolder) -> Plan:
    """Returns the point's Plan, with its data prepared and its folder fixed, or raises Refused."""
    report = check_and_prepare(checker, _placed(checker, point, folder))
    if report.plan is None:
        raise Refused(f"{' '.join(point.changes)}: {report.causes}")
    if written := checker.resolve(point.overrides).draft.validated.references.get("run.dir"):
        references = report.plan.references | {"run.dir": str(Path(written, POINTS, point.name))}
        return replace(report.plan, references=references)
    return report.plan
