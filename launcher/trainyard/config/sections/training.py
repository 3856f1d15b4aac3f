from dataclasses import dataclass

from trainyard.config.keys import LAYOUT, LEARNING, OPERATIONAL, key


@dataclass(frozen=True, kw_only=True)
class Train:
    """The course of the run."""

    steps: int = key(100, "Steps to run. A resume may raise it.", LEARNING, at_least=1)
    seed: int = key(0, "Decides initial weights, sample order and dropout.", LEARNING, at_least=0, below=2**32)
    recompute: bool = key(False, "Recompute each block's activations in backward, to save memory.", LAYOUT)
    init_from: str | None = key(None, "A run folder or checkpoint whose weights start a new run.", LEARNING)


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A checkpoint is also written at the end of a run, and when it is asked to stop."""

    every: int = key(500, "Steps between checkpoints; 0 is none in between.", OPERATIONAL, at_least=0)
    keep: int = key(2, "How many of the newest to keep.", OPERATIONAL, at_least=1)


@dataclass(frozen=True, kw_only=True)
class Run:
    """Where the run is kept."""

    dir: str | None = key(
        None, "The run folder; naming one again resumes it. Unset: a new one under runs/.", OPERATIONAL
    )
