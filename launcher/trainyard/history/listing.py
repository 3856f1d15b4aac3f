"""One row for each run and sweep under a folder."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainyard.errors import Refused
from trainyard.history.differences import Stored, differing, main_keys, shown, stored_plan
from trainyard.history.finding import bytes_in, find_jobs
from trainyard.launch.status import RunStatus, observe, observe_in_job
from trainyard.runs.folder import RunFolder
from trainyard.sweeps.folder import SweepFolder

UNREADABLE = "unreadable"


@dataclass(kw_only=True)
class Row:
    dir: Path
    kind: str
    state: str
    step: int = 0  # of a sweep, its points that have ended
    steps: int | None = None
    loss: float | None = None
    eval_loss: float | None = None
    tokens_per_second: float | None = None
    bytes: int = 0
    keys: dict[str, str] = field(default_factory=dict)  # in which the runs differ, or that a sweep varies


def list_jobs(top: str) -> list[Row]:
    runs, sweeps = find_jobs(top)
    keys, readable = [], {}
    for run in runs:
        keys.append(_keys_of(plan := stored_plan(run)))
        if keys[-1]:  # whole Plans would keep the garbage collector busy
            readable[run] = {"steps": plan["steps"], "data": plan.get("data")}
    statuses = {status.dir: status for status in _observed(readable)}
    names, rows, texts = differing(keys), list(map(_sweep_row, sweeps)), dict[tuple[str, str], str]()

    def text(name: str, value: Any) -> str:
        if (name, repr(value)) not in texts:
            texts[name, repr(value)] = shown(name, value)
        return texts[name, repr(value)]

    for run, own in zip(runs, keys, strict=True):
        row = Row(dir=run.path, kind="run", state=UNREADABLE, bytes=bytes_in(run.path))
        if run.path in statuses:
            for name in ("state", "step", "steps", "loss", "eval_loss", "tokens_per_second"):
                setattr(row, name, getattr(statuses[run.path], name))
            row.keys = {name: text(name, own[name]) for name in names if name in own}
        rows.append(row)
    return sorted(rows, key=lambda row: row.dir)


def _keys_of(plan: Stored) -> dict[str, Any]:
    try:
        return main_keys(plan)
    except (KeyError, TypeError):
        return {}


def _observed(runs: dict[RunFolder, Stored]) -> list[RunStatus]:
    try:
        return observe(list(runs), plans=list(runs.values()))
    except Refused:  # the scheduler is not here, or does not answer
        return list(map(observe_in_job, runs))


def _sweep_row(path: Path) -> Row:
    from trainyard.sweeps.results import collect  # which imports the resolver

    row = Row(dir=path, kind="sweep", state=UNREADABLE, bytes=bytes_in(path))
    try:
        record, result = SweepFolder(path).read(), collect(SweepFolder(path))
    except Refused:
        return row
    row.state, row.steps = result.state, len(result.points)
    row.step = sum(point.state in ("finished", "pruned", "failed") for point in result.points)
    row.keys = {axis.partition("=")[0]: axis.partition("=")[2] for axis in record.axes}
    if result.best:
        best = observe_in_job(RunFolder(result.best.dir))
        row.loss, row.eval_loss, row.tokens_per_second = best.loss, best.eval_loss, best.tokens_per_second
    return row


def usual_values(rows: list[Row]) -> dict[str, str]:
    """Returns the values that more than half of the runs have, and at least two."""
    runs = [row for row in rows if row.kind == "run" and row.state != UNREADABLE]
    counts = Counter(pair for row in runs for pair in row.keys.items())
    return {name: value for (name, value), count in counts.items() if count > max(1, len(runs) / 2)}
