"""Defines the whole config, and a flat index of its keys."""

from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from operator import attrgetter
from typing import Any, get_args, get_origin, get_type_hints, is_typeddict

from trainyard.config.keys import LAYOUT, KeyInfo, key
from trainyard.config.sections.checking import Check
from trainyard.config.sections.cluster import ClusterConfig
from trainyard.config.sections.data import Data
from trainyard.config.sections.layout import BatchConfig, Parallel, Sharding
from trainyard.config.sections.model import Lora, Model
from trainyard.config.sections.numerics import Clipping, Precision
from trainyard.config.sections.optimization import Optimizer, Schedule
from trainyard.config.sections.rollout import Rollout
from trainyard.config.sections.sweep import Sweep
from trainyard.config.sections.tracking import TrackerConfig
from trainyard.config.sections.training import CheckpointConfig, Run, TaskConfig, Train


@dataclass(frozen=True, kw_only=True)
class Config:
    """Holds what the user set and what Trainyard chose. `None` means "derive"; the Plan holds the result."""

    model: Model = field(default_factory=Model)
    lora: Lora = field(default_factory=Lora)
    data: Data = field(default_factory=Data)
    task: TaskConfig = field(default_factory=TaskConfig)
    rollout: Rollout = field(default_factory=Rollout)
    parallel: Parallel = field(default_factory=Parallel)
    sharding: Sharding = field(default_factory=Sharding)
    precision: Precision = field(default_factory=Precision)
    clipping: Clipping = field(default_factory=Clipping)
    optimizer: Optimizer = field(default_factory=Optimizer)
    schedule: Schedule = field(default_factory=Schedule)
    batch: BatchConfig = field(default_factory=BatchConfig)
    train: Train = field(default_factory=Train)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    run: Run = field(default_factory=Run)
    tracker: TrackerConfig = field(default_factory=TrackerConfig)
    sweep: Sweep = field(default_factory=Sweep)
    check: Check = field(default_factory=Check)
    deepspeed: dict[str, Any] = key({}, "Tuning keys that go into DeepSpeed's config as they are.", LAYOUT)

    def __getitem__(self, name: str) -> Any:
        return attrgetter(name)(self)

    @property
    def row_tokens(self) -> int:
        """Counts the tokens of a sequence as the model sees it: a prompt is followed by its completion."""
        return self.data.seq_len + self.rollout.max_tokens * self.data.has_prompts

    def has_effect(self, name: str) -> bool:
        needs = KEYS[name].info.needs
        return needs is None or bool(needs.holds(self))


@dataclass(frozen=True)
class Key:
    name: str
    type: Any
    default: Any
    info: KeyInfo

    @property
    def is_open(self) -> bool:
        """Says whether this is a mapping whose inner keys are the user's to choose."""
        return get_origin(self.type) is dict


def _is_text(kind: Any) -> bool:
    parts = tuple(get_type_hints(kind).values()) if is_typeddict(kind) else get_args(kind)
    if get_origin(kind) is dict:
        return _is_text(parts[1])
    return kind is str or any(map(_is_text, parts))


SECTIONS: dict[str, type] = {"": Config}


def _index(section: Any, prefix: str) -> Iterator[Key]:
    for member in fields(section):
        name = prefix + member.name
        if isinstance(member.type, type) and is_dataclass(member.type):
            SECTIONS[name] = member.type
            yield from _index(member.type, name + ".")
        else:
            yield Key(name, member.type, {} if member.default is MISSING else member.default, member.metadata["key"])


KEYS: dict[str, Key] = {entry.name: entry for entry in _index(Config, "")}
# The keys that name what a run reads its model and its data from.
INPUT_KEYS = (
    "data.path", "data.eval_path", "data.dataset", "data.tokenizer", "data.chat_template", "model.path",
    "lora.init_from", "train.init_from", "task.teacher", "task.reward_model", "data.image_folder",
)  # fmt: skip
CHOSEN_KEYS = tuple(name for name, entry in KEYS.items() if entry.info.is_chosen)
CHOSEN_LAYOUT_KEYS = tuple(name for name in CHOSEN_KEYS if KEYS[name].info.role is LAYOUT)
OPEN_PREFIXES = tuple(f"{name}." for name, entry in KEYS.items() if entry.is_open)
TEXT_KEYS = frozenset(name for name, entry in KEYS.items() if _is_text(entry.type))


def holds_text(name: str) -> bool:
    """Says whether this key, or the open mapping that it lies in, holds text or a list of texts."""
    return name in TEXT_KEYS or name.rpartition(".")[0] in TEXT_KEYS


def build_config(values: Mapping[str, Any]) -> Config:
    """Builds a Config from valid values under their dotted names."""
    arguments: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    for name, value in values.items():
        section, _, leaf = name.rpartition(".")
        arguments[section][leaf] = tuple(value) if isinstance(value, list) else value
    for name in reversed(list(SECTIONS)[1:]):  # inner sections first
        parent, _, leaf = name.rpartition(".")
        arguments[parent][leaf] = SECTIONS[name](**arguments[name])
    return Config(**arguments[""])


def changed_config(config: Config, values: Mapping[str, Any]) -> Config:
    """Returns a copy with these valid values, of keys that lie directly in a section."""
    by_section: dict[str, dict[str, Any]] = {}
    for name, value in values.items():
        section, _, leaf = name.partition(".")
        if isinstance(value, list):
            value = tuple(value)
        if config[name] != value:
            by_section.setdefault(section, {})[leaf] = value
    if not by_section:
        return config
    return replace(config, **{section: replace(config[section], **leaves) for section, leaves in by_section.items()})
