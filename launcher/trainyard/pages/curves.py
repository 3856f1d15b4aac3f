"""A run's metrics in a bounded number of points."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import fmean

from trainyard.runs.journal import Record, all_records, last_with, sample

MOST_TEXTS = 20
MOST_STEPS_IN_A_SAMPLE = 32


@dataclass
class Curve:
    """Each point stands for neighbouring steps."""

    steps: list[int] = field(default_factory=list)
    means: list[float] = field(default_factory=list)
    lows: list[float] = field(default_factory=list)
    highs: list[float] = field(default_factory=list)

    def add(self, records: list[Record], name: str) -> None:
        finite = [record for record in records if type(record.get(name)) in (int, float)]
        if values := [record[name] for record in finite if math.isfinite(record[name])]:
            self.steps.append((finite[0]["step"] + finite[-1]["step"]) // 2)
            self.means.append(fmean(values))
            self.lows.append(min(values))
            self.highs.append(max(values))


def whole_curves(path: Path, points: int) -> tuple[dict[str, Curve], list[Record]]:
    """Reads every step, so that no spike is missed. Returns the curves, and the latest records that have samples."""
    records, curves, with_samples = all_records(path), defaultdict[str, Curve](Curve), list[Record]()
    first, last = next(all_records(path), None), last_with(path, "step")
    size = math.ceil((last["step"] - first["step"] + 1) / points) if first and last else 1
    while group := list(islice(records, max(1, size))):
        for name in dict.fromkeys(name for names in dict.fromkeys(map(tuple, group)) for name in names):
            curves[name].add(group, name)
        with_samples = [*with_samples, *(record for record in group if record.get("samples"))][-MOST_TEXTS:]
    return {name: curve for name, curve in curves.items() if curve.steps}, with_samples


def sampled_curve(path: Path, name: str, points: int) -> Curve:
    """Reads only some steps of a long run, for a page that has many."""
    curve = Curve()
    for records in sample(path, name, points, MOST_STEPS_IN_A_SAMPLE):
        curve.add(records, name)
    return curve
