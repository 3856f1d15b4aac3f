"""The keys in which runs differ."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainyard.config.overrides import format_value
from trainyard.config.schema import KEYS, build_config
from trainyard.config.typed_secrets import variable_for_secret
from trainyard.errors import Refused
from trainyard.migrations import migrated_plan
from trainyard.redaction import secret_variables
from trainyard.runs.folder import RunFolder
from trainyard.storage import as_stored, read_json_if_intact

Stored = dict[str, Any]
_NAME_THE_DATA = ("data.path", "data.dataset", "data.subset", "data.split", "data.eval_path", "data.eval_split")
_ORDER = {name: place for place, name in enumerate(KEYS)}
HIDDEN = "(a secret)"


def stored_plan(run: RunFolder) -> Stored:
    """Returns nothing for one that cannot be read. No variable of the environment is needed."""
    try:
        return migrated_plan(read_json_if_intact(run.plan) or {})
    except (Refused, KeyError, TypeError, AttributeError):
        return {}


def _derived(plan: Stored) -> Stored:
    values = {f"parallel.{axis}": plan["parallel"].get(axis, 1) for axis in ("dp", "cp", "tp", "pp", "ep")}
    values |= {"batch.global_size": plan["batch"]["global_size"], "batch.micro_size": plan["batch"]["micro_size"]}
    return values | {"train.steps": plan["steps"], "schedule.warmup_steps": plan["warmup_steps"]}


def main_keys(plan: Stored) -> Stored:
    """Returns what decides the result, and the layout. It needs no more than the stored values, and so is quick."""
    if not plan:
        return {}
    config = plan["config"]
    values = {name: config.get(name) for name in plan["learning"]} | {"sharding.stage": config["sharding.stage"]}
    return values | {name: config.get(name) for name in _NAME_THE_DATA} | _derived(plan)


def all_keys(plan: Stored) -> Stored:
    """Returns every key that had an effect."""
    stored = plan["config"]
    config = build_config({name: stored[name] for name in stored.keys() & KEYS.keys() - plan["references"].keys()})
    values = {
        name: stored.get(name, as_stored(config[name]))
        for name in KEYS
        if config.has_effect(name) and name != "run.dir"
    }
    return values | _derived(plan)


def shown(name: str, value: Any) -> str:
    """An earlier release may have stored a secret as it was typed."""
    return HIDDEN if variable_for_secret(name, value, secret_variables()) else format_value(value)


def differing(keys: Sequence[Mapping[str, Any]]) -> list[str]:
    """A key counts among the runs on which it has an effect."""
    first: dict[str, Any] = {}
    names = {name for values in keys for name, value in values.items() if first.setdefault(name, value) != value}
    return sorted(names, key=lambda name: _ORDER.get(name, len(_ORDER)))
