from dataclasses import dataclass
from typing import Any, Literal

from trainyard.config.keys import OPERATIONAL, Needs, key

SEARCH = Needs("a search, which sweep.trials asks for", lambda c: c.sweep.trials)
HALVING = Needs("sweep.prune=halving", lambda c: c.sweep.prune == "halving")


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """How `trainyard sweep` runs its points. Its folder is run.dir."""

    params: dict[str, Any] = key({}, "For a file: keys or groups, each with a list or a sweep of values.", OPERATIONAL)
    metric: str | None = key(
        None,
        "The field of metrics.jsonl that ranks the points. Unset: eval_loss, else loss; for GRPO, the reward.",
        OPERATIONAL,
    )
    goal: Literal["min", "max"] | None = key(
        None, "Which end of the metric is best. Unset: max for an accuracy, a margin or a speed, else min.", OPERATIONAL
    )
    group_by: str | tuple[str, ...] = key(
        (), "Swept keys within whose values points are ranked and pruned, such as model.hidden.", OPERATIONAL
    )
    concurrency: int | None = key(
        None, "Most points at a time. Unset: what the devices or hosts allow, or 8 in a queue.", OPERATIONAL, at_least=1
    )
    max_failures: int = key(5, "Once this many points have failed, no more are started.", OPERATIONAL, at_least=1)
    trials: int | None = key(
        None, "Points for Optuna to choose. Unset: every combination.", OPERATIONAL, at_least=1, at_most=20_000
    )
    seed: int = key(0, "Of Optuna's sampler.", OPERATIONAL, SEARCH, at_least=0, below=2**32)
    prune: Literal["none", "halving"] = key(
        "none", "halving pauses all points at each rung, and only the better half goes on.", OPERATIONAL
    )
    rungs: int = key(
        3, "Most halvings. Three come at 1/8, 1/4 and 1/2 of the steps.", OPERATIONAL, HALVING, at_least=1, at_most=15
    )

    @property
    def group_keys(self) -> list[str]:
        return [self.group_by] if isinstance(self.group_by, str) else list(self.group_by)
