"""What differed between runs, how they did, and where their losses part."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainyard.config.settings import flatten
from trainyard.errors import Refused
from trainyard.history.differences import all_keys, differing, shown, stored_plan
from trainyard.launch.status import observe_in_job, open_run
from trainyard.runs.folder import RunFolder, holds_sweep
from trainyard.runs.journal import all_records, last_with, latest_records, record_of
from trainyard.runs.step_parts import parts_of
from trainyard.storage import read_json_if_intact

Table = dict[str, list[Any]]  # a value for each run, or None
_OF_THE_DATA = {
    "digest": "training tokens",
    "samples": "sequences",
    "held_out_digest": "held-out tokens",
    "revision": "commit",
}
TIMED_STEPS, DIGEST_LETTERS = 100, 12


@dataclass(frozen=True)
class Parting:
    """Of one run against the first, over the steps that both have."""

    common_steps: int
    differs_at: int | None  # at all
    step: int | None  # by more than the tolerance
    losses: tuple[float | None, float | None] | None


def open_runs(names: Sequence[str]) -> list[RunFolder]:
    for name in names:
        if holds_sweep(name):
            raise Refused(f"{name} holds a sweep. Name some of its points, or see `trainyard status`.")
        if not stored_plan(open_run(name)):
            raise Refused(f"{name}/plan.json is not a Plan that can be read. Restore it.")
    return list(map(RunFolder, names))


def short_names(runs: Sequence[RunFolder]) -> list[str]:
    """Returns as little of their paths as tells them apart."""
    shared = Path(os.path.commonpath([run.path.parent for run in runs]))
    return [str(run.path.relative_to(shared)) for run in runs]


def _where_they_differ(rows: Sequence[dict[str, Any]]) -> Table:
    names = dict.fromkeys(name for row in rows for name in row)
    table = {name: [row.get(name) for row in rows] for name in names}
    return {name: values for name, values in table.items() if any(value != values[0] for value in values)}


def key_differences(runs: Sequence[RunFolder]) -> Table:
    keys = [all_keys(stored_plan(run)) for run in runs]
    return {name: [shown(name, own[name]) if name in own else None for own in keys] for name in differing(keys)}


def data_differences(runs: Sequence[RunFolder]) -> Table:
    prepared = [stored_plan(run).get("data") or {} for run in runs]
    return _where_they_differ(
        [{label: _short(one.get(name)) for name, label in _OF_THE_DATA.items()} for one in prepared]
    )


def software_differences(runs: Sequence[RunFolder]) -> Table:
    """The code is known by its digest."""
    rows = []
    for run in runs:
        recorded = (read_json_if_intact(run.submitted) or {}) | (read_json_if_intact(run.environment) or {})
        code = {f"code of {name}": _short(digest) for name, digest in recorded.pop("code", {}).items()}
        recorded.pop("version", None)
        rows.append({name.removeprefix("packages."): value for name, value in flatten(recorded)} | code)
    return _where_they_differ(rows)


def _short(value: Any) -> Any:
    return value[:DIGEST_LETTERS] if isinstance(value, str) else value


def metrics_of(runs: Sequence[RunFolder]) -> Table:
    statuses = list(map(observe_in_job, runs))
    common, rows = min(status.step for status in statuses), []
    for run, status in zip(runs, statuses, strict=True):
        recent = latest_records(run.metrics, TIMED_STEPS)
        last, evaluated = recent[-1] if recent else {}, last_with(run.metrics, "eval_loss") or {}
        row = {"step": status.step, "tokens": last.get("tokens"), "loss": status.loss}
        if any(other.step != common for other in statuses):
            row[f"loss at step {common}"] = (record_of(run.metrics, common) or {}).get("loss")
        row |= {name: value for name, value in evaluated.items() if name.startswith("eval_")}
        row |= {"evaluated at step": status.eval_step, "tokens_per_second": status.tokens_per_second}
        row |= {f"{name}_seconds": seconds for name, seconds in parts_of(recent).items()}
        rows.append(row | {name: last.get(name) for name in ("mfu", "peak_memory_bytes")})
    table = {name: [row.get(name) for row in rows] for row in rows for name in row}
    return {name: values for name, values in table.items() if any(value is not None for value in values)}


def _common_losses(first: RunFolder, second: RunFolder) -> Iterator[tuple[int, float | None, float | None]]:
    others = all_records(second.metrics)
    other = next(others, None)
    for record in all_records(first.metrics):
        while other and other["step"] < record["step"]:
            other = next(others, None)
        if other is None:
            return
        if other["step"] == record["step"]:
            yield record["step"], record.get("loss"), other.get("loss")


def parting(first: RunFolder, second: RunFolder, tolerance: float) -> Parting:
    count, differs_at = 0, None
    for count, (step, one, other) in enumerate(_common_losses(first, second), 1):
        if one != other:
            differs_at = differs_at or step
            if one is None or other is None or not math.isclose(one, other, rel_tol=tolerance):
                return Parting(count, differs_at, step, (one, other))
    return Parting(count, differs_at, None, None)
