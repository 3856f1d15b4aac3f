"""The recent losses and gradient norms, and what lies far outside them."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

WINDOW, FEWEST = 32, 16  # steps
RANGES = 2  # how many times the window's range a spike lies above its highest value
# A flat stretch has next to no range. So a spike must also be this many times that value, and this much more.
LEAST = {"loss": (1.25, 0.1), "grad_norm": (5.0, 0.0)}


class SpikeDetector:
    """It is saved with each checkpoint, so that a resumed run judges as the unbroken one would."""

    def __init__(self, saved: Mapping[str, Sequence[float]] | None = None) -> None:
        self.values = {name: deque((saved or {}).get(name, ()), WINDOW) for name in LEAST}

    def saved(self) -> dict[str, list[float]]:
        return {name: list(values) for name, values in self.values.items()}

    def add(self, record: Mapping[str, Any]) -> list[str]:
        """Takes a step's metrics, and returns a phrase for each that is a spike."""
        if record["skipped"] or not record["grad_norm"] or not math.isfinite(record["loss"]):  # it taught nothing
            return []
        spikes = []
        for name, values in self.values.items():
            value, (factor, margin) = record[name], LEAST[name]
            if len(values) >= FEWEST:
                low, high = min(values), max(values)
                if value > max(high + RANGES * (high - low), factor * high, high + margin):
                    label = name.replace("grad_norm", "gradient norm")
                    spikes.append(f"its {label} is {value:.4g}, after {low:.4g} to {high:.4g}")
            values.append(value)
        return spikes
