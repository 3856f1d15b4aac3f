"""How a sweep's points stand, best first, read from their run folders."""

import shlex
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trainyard.config.overrides import override_name
from trainyard.errors import did_you_mean
from trainyard.launch.status import observe
from trainyard.runs.journal import last_with
from trainyard.sweeps.folder import SweepFolder, SweepRecord
from trainyard.sweeps.halving import Halving
from trainyard.sweeps.metric import value_of

NOT_BEGUN = "not begun"


@dataclass(frozen=True, kw_only=True)
class PointResult:
    name: str
    rank: int | None  # among the finished points that reported the metric
    state: str
    value: float | None
    step: int
    values: dict[str, str]
    dir: Path
    error: str | None
    pruned: str | None = None  # why
    group: str = ""  # its values of sweep.group_by, among which it is ranked


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    dir: Path
    metric: str
    goal: str
    points: list[PointResult]
    best_command: str | None  # of all groups
    remark: str | None  # why finished points have no rank
    under_way: bool
    group_commands: dict[str, str] = field(default_factory=dict)  # of the best point in each
    exit_code: int = 0
    # Of a remote job, which runs the whole sweep.
    job: str | None = None
    job_state: str | None = None
    detail: str | None = None  # where it runs, or why it waits
    error: str | None = None

    @property
    def best(self) -> PointResult | None:
        return _best(self.points, self.goal)

    @property
    def winners(self) -> dict[str, str]:
        """Returns commands, by their headings."""
        of_groups = {f"The best point with {group}": command for group, command in self.group_commands.items()}
        return of_groups or ({"The best point": self.best_command} if self.best_command else {})

    @cached_property
    def swept(self) -> list[str]:
        return list(dict.fromkeys(name for point in self.points for name in point.values))

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(point.state for point in self.points))

    @property
    def state(self) -> str:
        states = set(self.counts)
        if self.under_way:
            return "running" if "running" in (*states, self.job_state) else "queued"
        if self.job_state and (self.error or not states):
            return self.job_state
        if "failed" in states or states == {"pruned"}:
            return "failed"
        return "finished" if states <= {"finished", "pruned"} else "stopped"

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.exit_code == 0 and self.state != "failed",
            "dir": str(self.dir),
            "state": self.state,
            "metric": self.metric,
            "goal": self.goal,
            "counts": self.counts,
            "best_command": self.best_command,
            "group_commands": self.group_commands,
            "remark": self.remark,
            **({"job": self.job, "detail": self.detail, "error": self.error} if self.job else {}),
            "points": [asdict(point) | {"dir": str(point.dir)} for point in self.points],
        }


def count_in_state(folder: SweepFolder, *states: str) -> int:
    return sum(point.read_status().get("state") in states for point in folder.point_folders())


def is_under_way(folder: SweepFolder) -> bool:
    return folder.is_driven() or any(status.under_way for status in observe(folder.point_folders()))


def collect(folder: SweepFolder) -> SweepResult:
    record = folder.read()
    driven, halving = folder.is_driven(), Halving.open(folder)
    planned = {point.name: point.values for point in record.points}
    runs = [folder.point(name) for name in record.names]
    rows, reported = [], set[str]()
    for name, run, status in zip(record.names, runs, observe(runs, folder.has_workers()), strict=True):
        reported.update(last_with(run.metrics, "step") or ())
        trial = folder.read_trial(name) if record.trials else None
        state: str = status.state
        pruned = None
        if state == "prepared":
            state = "queued" if driven else NOT_BEGUN
        elif state == "stopped" and halving:
            state, pruned = halving.state_of(name)
        rows.append(
            PointResult(
                name=name,
                rank=None,
                state=state,
                value=value_of(run, record.metric),
                step=status.step,
                values=trial[1] if trial else planned.get(name, {}),
                dir=run.path,
                error=status.error,
                pruned=pruned,
            )
        )
    by_name = {row.name: row for row in rows}
    points = [
        point
        for group, names in record.groups(by_name).items()
        for point in _ranked([replace(by_name[name], group=group) for name in names], record.goal)
    ]
    best = _best(points, record.goal)
    unreported = any(point.state == "finished" for point in points) and record.metric not in reported
    remark = _unreported(record.metric, reported) if unreported and not best else None
    if all(point.state == "pruned" for point in points):
        remark = "No point is left: the last ones diverged. Try lower learning rates."
    return SweepResult(
        dir=folder.path,
        metric=record.metric,
        goal=record.goal,
        points=points,
        best_command=_command(record, best) if best else None,
        group_commands={point.group: _command(record, point) for point in points if point.group and point.rank == 1},
        remark=remark,
        under_way=driven or any(point.state in ("queued", "running") for point in points),
    )


def _best(points: list[PointResult], goal: str) -> PointResult | None:
    winners = (point for point in points if point.rank == 1)
    return (max if goal == "max" else min)(winners, key=lambda point: point.value or 0.0, default=None)


def _ranked(rows: list[PointResult], goal: str) -> list[PointResult]:
    ranks = [row for row in rows if row.state == "finished" and row.value is not None]
    ranks.sort(key=lambda row: row.value or 0.0, reverse=goal == "max")
    others = [row for row in rows if row.state != "finished" or row.value is None]
    others.sort(key=lambda row: -row.step if row.pruned else 0)  # those that came furthest first
    return [*(replace(row, rank=rank) for rank, row in enumerate(ranks, 1)), *others]


def _unreported(metric: str, reported: set[str]) -> str:
    return (
        f"No point reported {metric}.{did_you_mean(metric, reported)} "
        f"Set sweep.metric to one of: {', '.join(sorted(reported - {'version', 'step'}))}."
    )


def _command(record: SweepRecord, point: PointResult) -> str:
    """Returns the command that trains the point as a run of its own, in a new folder."""
    words = ["trainyard", "train", *(word for folder in record.config_dirs for word in ("--config-dir", folder))]
    if record.config_name != "config":
        words += ["--config-name", record.config_name]
    for text in record.overrides:
        name = override_name(text)
        if text in record.axes:
            words.append(f"{text.partition('=')[0]}={point.values[name]}")
        elif name != "run.dir" and name.partition(".")[0] != "sweep":
            words.append(text)
    return shlex.join([*words, *record.undo])
