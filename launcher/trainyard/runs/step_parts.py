"""Where a run's steps spend their time, and what to try if one part takes too much."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from trainyard.units import format_seconds

MEASURED = ("data", "forward", "backward", "communication")
OF_ROLLOUTS = ("sampling", "scoring")
MUCH_SLOWER = 2.0  # times the estimate
NOTABLE_SHARE, NOTABLE_SECONDS = 0.3, 0.05  # of a step
_ADVICE = {
    "data": "Put the data or data.cache_dir on a faster disk, and keep slow work out of a dataset's __getitem__.",
    "communication": "That includes waiting for slower ranks. Try a larger batch.micro_size, a lower sharding.stage, "
    "and tp within one node.",
    "compute": "See whether other processes share the device, and which attention environment.json names. "
    "`trainyard plan --measure` times other layouts, and train.profile_step=N writes a trace.",
    "update": "Try without sharding.offload_optimizer, and see whether environment.json names a fused kernel.",
}
_DOINGS = {
    "data": "Waiting for data",
    "communication": "Communication",
    "compute": "Forward and backward",
    "update": "The update",
}


def parts_of(records: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Returns the median seconds of each part, and nothing for a run from before they were measured."""
    records = [record for record in records if "data_seconds" in record]
    if not records:
        return {}
    names = [*MEASURED, *(name for name in OF_ROLLOUTS if f"{name}_seconds" in records[0])]
    parts = {name: median(record[f"{name}_seconds"] for record in records) for name in names}
    rests = (record["step_seconds"] - sum(record[f"{name}_seconds"] for name in names) for record in records)
    return parts | {"update": max(0.0, median(rests))}


def slow_part(parts: Mapping[str, float], estimated: Mapping[str, float] | None) -> tuple[str, str] | None:
    """Returns the part's name and a message. Without an estimate, only a wait for data is known to be too long."""
    if not parts:
        return None
    found = {name: parts.get(name, parts["forward"] + parts["backward"]) for name in _ADVICE}
    step, expected = sum(found.values()), dict.fromkeys(found, 0.0) | dict(estimated or {})
    is_slow = estimated and step > MUCH_SLOWER * sum(expected.values())
    name = max(found, key=lambda part: found[part] - expected[part]) if is_slow else "data"
    if found[name] - expected[name] < max(NOTABLE_SHARE * step, NOTABLE_SECONDS):
        return None
    beside = f", against an estimate of {format_seconds(expected[name])}" if expected[name] else ""
    taken = f"{format_seconds(found[name])} of a step's {format_seconds(step)}"
    return name, f"This run is slow. {_DOINGS[name]}: {taken}{beside}. {_ADVICE[name]}"
