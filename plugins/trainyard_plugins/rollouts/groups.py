"""A prompt with its completions, as ranks exchange it and as a checkpoint keeps it."""

import base64
import math
from dataclasses import dataclass, field, replace
from statistics import fmean, stdev
from typing import Any

import numpy as np

DEVIATION_FLOOR = 1e-4


@dataclass
class Group:
    sample: int  # the prompt's number in the data
    prompt: list[int]
    completions: list[list[int]]
    # For each token of each completion. `sampler` is always there; `old` and `reference` where the loss needs them.
    log_probs: dict[str, list[list[float]]]
    rewards: list[float | None] = field(default_factory=list)  # None: no reward applies to this completion
    scores: list[dict[str, Any]] = field(default_factory=list)  # each reward by name, and what it has logged

    @property
    def scored(self) -> list[float]:
        return [reward for reward in self.rewards if reward is not None]

    @property
    def has_signal(self) -> bool:
        return len(set(self.scored)) > 1

    def advantages(self, is_scaled: bool) -> list[float]:
        if not self.has_signal:
            return [0.0] * len(self.completions)
        mean, scale = fmean(self.scored), stdev(self.scored) + DEVIATION_FLOOR if is_scaled else 1.0
        return [0.0 if reward is None else (reward - mean) / scale for reward in self.rewards]

    def to_json(self) -> dict[str, Any]:
        """Arrays are in base64, as a step may have millions of tokens."""
        log_probs = {name: [_encoded(one, "<f4") for one in each] for name, each in self.log_probs.items()}
        return vars(self) | {"completions": [_encoded(one, "<u4") for one in self.completions], "log_probs": log_probs}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Group":
        log_probs = {name: [_decoded(one, "<f4") for one in each] for name, each in stored["log_probs"].items()}
        completions = [_decoded(one, "<u4") for one in stored["completions"]]
        return replace(cls(**stored), completions=completions, log_probs=log_probs)


def _encoded(values: list[Any], dtype: str) -> str:
    return base64.b64encode(np.array(values, dtype).tobytes()).decode()


def _decoded(text: str, dtype: str) -> list[Any]:
    return np.frombuffer(base64.b64decode(text), dtype).tolist()


def mean(values: list[float]) -> float:
    return fmean(values) if values else math.nan
