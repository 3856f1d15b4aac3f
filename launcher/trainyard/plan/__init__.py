"""The Plan: everything that was decided. No later stage derives a degree, a batch size or a dtype."""

import json
from contextlib import chdir
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from trainyard.config.interpolation import Interpolator, Unresolved
from trainyard.config.schema import KEYS, Config, build_config, changed_config
from trainyard.config.sections.cluster import LEAST_SAVE_AHEAD_SECONDS
from trainyard.config.values import BadValue, convert
from trainyard.errors import Refused
from trainyard.migrations import migrated_plan
from trainyard.plan.course import Course
from trainyard.plan.data import PreparedData
from trainyard.plan.shape import Shape
from trainyard.storage import read_json, write_json

SLOW_DISK = 10  # how many times its estimate a save may take
OF_A_LAUNCH = ("cluster.", "tracker.", "check.", "run.", "checkpoint.store")


@dataclass(frozen=True)
class Degrees:
    dp: int
    tp: int
    pp: int
    ep: int
    cp: int = 1
    replicas: int = 1  # of each of stage 3's shards

    @property
    def reducing(self) -> int:
        """Counts the ranks whose gradients are added up."""
        return self.dp * self.cp

    @property
    def sharding(self) -> int:
        """Counts the ranks over which ZeRO spreads one copy of the state."""
        return self.reducing // self.replicas


@dataclass(frozen=True)
class BatchSizes:
    global_size: int
    micro_size: int
    accumulation: int


@dataclass(frozen=True, kw_only=True)
class Plan:
    config: Config
    references: dict[str, Any]  # keys whose value came from the environment, as they were written
    working_dir: str
    device: str
    world_size: int
    procs_per_node: int
    parallel: Degrees
    stage_layers: list[int]  # blocks in each pipeline stage
    batch: BatchSizes
    steps: int
    warmup_steps: int
    wait_for_reduction: bool  # gradients may still be in flight when backward returns
    shape: Shape | None
    data: PreparedData | None  # None until it is prepared
    learning: dict[str, Any]  # what a resume must leave as it is
    deepspeed: dict[str, Any]
    node_memory_gib: int | None = None  # what a batch job asks for, if anything
    save_ahead_seconds: int = LEAST_SAVE_AHEAD_SECONDS
    route: str | None = None  # for model=hf, the first that the ranks try; None if the check could not tell
    estimated_bytes: int | None = None  # of tensors on the fullest device
    estimated_step_seconds: float | None = None
    estimated_parts: dict[str, float] | None = None  # of that step
    estimated_memory: dict[str, int] | None = None  # the parts of those bytes
    sampling_rows: int | None = None  # the completions that a rank samples at once
    samples_gathered: bool = False  # stage 3's weights stay whole while it does
    keeps_result: bool = True  # false for a run that is only timed, which writes no last checkpoint
    memory_fix: dict[str, Any] = field(default_factory=dict)  # changes that learn the same in less memory
    pause_step: int | None = None  # for a point of a pruned sweep, which also stops once it has diverged
    chosen: dict[str, str] = field(default_factory=dict)  # the keys that the user left unset, each with its reason
    reads_weights_again: bool = False  # those at model.path, which its checkpoints do not replace
    roles_by_shape: bool = False  # the run began when every parameter of two dimensions counted as a matrix
    quantizes_experts: bool = False  # false for a run that began when stacked experts were left out
    course: Course = field(default_factory=Course)
    parent: dict[str, Any] | None = None  # of a branch: the `run`, the `checkpoint` and its `step`
    run_id: str | None = None  # by which a folder and a store are known to hold the same run
    fallbacks: list[dict[str, Any]] = field(default_factory=list)  # layouts in ever less memory, for `in_next_layout`

    @property
    def longest_silence(self) -> int:
        """The seconds for which loading, the first step or a save may give no sign of life."""
        cluster = self.config.cluster
        return cluster.hang_timeout_seconds + max(cluster.start_timeout_seconds, SLOW_DISK * self.save_ahead_seconds)

    @property
    def trims_padding(self) -> bool:
        return self.config.batch.trim_padding and self.config.has_effect("batch.trim_padding")

    @property
    def least_vocab(self) -> int:
        return least_vocab(self.config, self.data)

    def layers_of_stage(self, stage: int) -> range:
        return range(sum(self.stage_layers[:stage]), sum(self.stage_layers[: stage + 1]))

    def in_working_dir(self) -> chdir:
        """Enters the folder where the run's own paths start, if it is here."""
        return chdir(self.working_dir if Path(self.working_dir).is_dir() else ".")

    def in_next_layout(self) -> "Plan":
        """Returns this Plan in the first of its fallbacks, which changes only keys that were chosen."""
        derived = _with_classes(self.fallbacks[0])
        changed = self.rechosen(derived.pop("changes"), "the layout before it ran out of memory")
        return replace(changed, fallbacks=self.fallbacks[1:], **derived)

    def rechosen(self, values: dict[str, Any], reason: str) -> "Plan":
        chosen = self.chosen | dict.fromkeys(values, reason)
        return replace(self, config=changed_config(self.config, values), chosen=chosen)

    def stored_config(self) -> dict[str, Any]:
        return json.loads(json.dumps({name: self.config[name] for name in KEYS} | self.references))

    def save(self, path: Path) -> None:
        derived = {name: value for name, value in asdict(self).items() if name != "config"}
        write_json(path, {**derived, "config": self.stored_config()})

    @classmethod
    def load(cls, path: Path, to_launch: bool = True) -> "Plan":
        """Without `to_launch`, the variables that only a launch reads need not be set."""
        try:
            stored = _with_classes(migrated_plan(read_json(path)))
            for name in [name for name in stored["references"] if not to_launch and name.startswith(OF_A_LAUNCH)]:
                del stored["references"][name], stored["config"][name]
            stored["config"] = _restore_config(stored["config"], stored["references"])
            return cls(**{member.name: stored[member.name] for member in fields(cls) if member.name in stored})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Refused(f"{path} is not a Plan that can be read: {error}") from error


def _with_classes(stored: dict[str, Any]) -> dict[str, Any]:
    classes = {"parallel": Degrees, "batch": BatchSizes, "shape": Shape, "data": PreparedData}
    if "course" in stored:
        stored = stored | {"course": Course.from_json(stored["course"])}
    return stored | {name: kind(**stored[name]) for name, kind in classes.items() if stored.get(name)}


def least_vocab(config: Config, data: PreparedData | None) -> int:
    """Returns the rows that a published model's embedding must grow to, or 0 if no tokens are added."""
    return data.vocab if data and config.data.added_tokens else 0


def _restore_config(values: dict[str, Any], references: dict[str, Any]) -> Config:
    interpolator = Interpolator(values, literal=lambda name: name not in references)
    resolved = {}
    for name in references:
        try:
            resolved[name] = convert(interpolator.resolve(name), KEYS[name].type, KEYS[name].info)
        except Unresolved as error:
            raise Refused(f"{name} cannot be resolved: {error}.") from error
        except BadValue as error:
            raise Refused(f"{name}, read from the environment, must be {error}.") from error
    return build_config(values | resolved)
