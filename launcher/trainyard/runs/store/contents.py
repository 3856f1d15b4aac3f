"""What a store holds."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from trainyard.host.objects import Found, ObjectStore
from trainyard.runs.checkpoints import MANIFEST, REFERENCE, step_of

LEASE, PLAN, METRICS = "lease.json", "plan.json", "metrics.jsonl"
CHECKPOINTS, BASIS = "checkpoints", "basis"
SETTINGS = (PLAN, "config.yaml")  # which each launch writes anew
HISTORY = (METRICS, "environment.json", "skips.json", "tracker.json", REFERENCE)


def checkpoint_name(step: int) -> str:
    return f"{CHECKPOINTS}/step-{step:08d}"


def is_of_a_start(name: str) -> bool:
    return name.startswith(f"{BASIS}/start-")


@dataclass(frozen=True)
class Contents:
    objects: dict[str, Found]  # those with a run's names; the user may keep others beside them

    @classmethod
    def of(cls, store: ObjectStore) -> "Contents":
        top = {name: found for name, found in store.list_top().items() if name in (LEASE, *SETTINGS, *HISTORY)}
        return cls(top | store.list_below(CHECKPOINTS) | store.list_below(BASIS))

    @property
    def manifests(self) -> list[str]:
        """Names the folders that have one: the run's checkpoints, and those that it started from."""
        return sorted(name.removesuffix(f"/{MANIFEST}") for name in self.objects if name.endswith(f"/{MANIFEST}"))

    @property
    def steps(self) -> list[int]:
        steps = {folder: step_of(PurePosixPath(folder).name) for folder in self.manifests}
        return sorted(step for folder, step in steps.items() if step is not None and folder == checkpoint_name(step))

    @property
    def foreign(self) -> str | None:
        """Names an object of the user's that a run here would overwrite or remove."""
        return None if LEASE in self.objects or self.steps else min(self.objects, default=None)
