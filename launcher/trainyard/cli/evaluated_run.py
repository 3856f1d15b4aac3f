"""The keys under which `trainyard eval` finds a run's model and data, and the check that they are still the run's."""

import glob
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trainyard.config.overrides import format_value, override_name, parse_text_override, run_dir_override
from trainyard.config.schema import INPUT_KEYS, KEYS, changed_config
from trainyard.config.settings import flatten
from trainyard.config.typed_secrets import variable_for_secret
from trainyard.errors import Refused
from trainyard.migrations import FIXED_DEFAULTS
from trainyard.plan import OF_A_LAUNCH, Plan
from trainyard.plan.data import CACHE_FORMAT, read_prepared
from trainyard.redaction import secret_variables
from trainyard.resolver.facts.other_models import OTHER_MODEL_KEYS
from trainyard.runs.basis import RECORD, Basis, Named, Part, needs_start, other_model
from trainyard.runs.checkpoints import MANIFEST, checkpoint_path
from trainyard.runs.folder import RunFolder
from trainyard.runs.starts import kept_starts
from trainyard.runs.store.fetching import local_path
from trainyard.storage import read_json, read_json_if_intact

PATH_KEYS = (*INPUT_KEYS, "train.branch_from", "run.dir")
_OF_THE_TRAINING_DATA = (
    "dataset", "subset", "revision", "split", "eval_split", "eval_path", "eval_fraction", "weights", "max_records",
    "keep_tail", "phases", "max_tokens",
)  # fmt: skip
_COPIED_KEYS: dict[Part, str] = {
    "tokenizer": "data.tokenizer",
    "template": "data.chat_template",
    "adapter": "lora.init_from",
}


def from_here(override: str) -> str:
    """Makes a path that was typed now hold in the run's working directory."""
    name = override_name(override)
    if name not in PATH_KEYS or not (value := parse_text_override(override).value()):
        return override
    paths = [str(path) for path in (value if isinstance(value, list) else [value])]
    if name == "run.dir":  # which need not exist
        return run_dir_override(RunFolder(paths[0]).path)
    found = [str(Path(path).absolute()) if glob.glob(path) or Path(path).exists() else path for path in paths]  # noqa: PTH207
    return override if found == paths else f"{name}={format_value(found if isinstance(value, list) else found[0])}"


def other_files(typed: Sequence[str]) -> Any:
    """Returns the files to evaluate on, if they stand in for all of the run's data."""
    named = {override_name(text): text for text in typed if not text.startswith("~")}
    if "data.eval_path" not in named or "data.path" in named:
        return None
    return parse_text_override(named["data.eval_path"]).value()


def keys_of_run(plan: Plan, typed: Sequence[str]) -> dict[str, Any]:
    changes: dict[str, Any] = {"train.epochs": None, "train.tokens": None, "train.steps": plan.steps}
    # An older run's config.yaml lacks these.
    changes |= {name: plan.config[name] for name in FIXED_DEFAULTS if plan.config.has_effect(name)}
    if plan.data and plan.data.revision:
        commits = plan.data.revision.split(",")
        changes["data.revision"] = commits if len(commits) > 1 else commits[0]
    return changes | _of_the_basis(plan) | _of_this_machine(plan) | _of_other_data(plan, typed)


def _of_the_basis(plan: Plan) -> dict[str, Any]:
    """Returns the keys that lead to the run's own copies, of what has changed or may have been pruned."""
    config, basis, named = plan.config, Basis(plan.config.run.dir or ""), Named.of(plan.config)
    changes = {key: basis.trusted(part, named) for part, key in _COPIED_KEYS.items() if basis.change(part, named)}
    if config.lora.init_from and not config.task.requires.reference:  # the checkpoint has all of it
        changes["lora.init_from"] = None
    if starts := kept_starts(basis.run.path):
        changes["train.init_from"] = str(starts[0])
    elif not needs_start(config):
        changes["train.init_from"] = None
    return changes


def _of_this_machine(plan: Plan) -> dict[str, Any]:
    """A run from a cluster is evaluated on this machine's devices, with each holding whole layers."""
    stored = read_json(RunFolder(plan.config.run.dir or "").plan)
    changes: dict[str, Any] = {f"~{name}": None for name in stored["references"] if name not in plan.references}
    for name, value in flatten(stored["config"]):  # an older run may have one written out
        if name.startswith(OF_A_LAUNCH) and variable_for_secret(name, value, secret_variables()):
            changes[f"~{name}"] = None
    if plan.config.cluster.kind != "local":
        layout = [name for name in KEYS if name.startswith(("cluster.", "parallel.")) and plan.config.has_effect(name)]
        changes |= {f"~{name}": None for name in layout}
        changes |= {
            "sharding.group_size": None,
            "batch.accumulation": None,
            "batch.global_size": plan.batch.global_size,
        }
    return changes


def _of_other_data(plan: Plan, typed: Sequence[str]) -> dict[str, Any]:
    if {"data.eval_path", "data.eval_split"}.isdisjoint(map(override_name, typed)):
        return {}
    changes: dict[str, Any] = {"~data.eval_fraction": None, "~data.eval_path": None, "~data.eval_split": None}
    if "data.seq_len" in plan.chosen and plan.config.data.has_messages:
        changes["data.seq_len"] = None  # its records may be longer
    if files := other_files(typed):
        changes |= {f"~data.{name}": None for name in _OF_THE_TRAINING_DATA} | {"data.path": files}
    return changes


def as_trained(trained: Plan, now: Plan, typed: Sequence[str]) -> Plan:
    """Returns the Plan to evaluate, and refuses a model or held-out data that is not the run's."""
    if change := Basis(trained.config.run.dir or "").model_change(Named.of(now.config)):
        raise Refused(other_model(change))
    for name in {*OTHER_MODEL_KEYS}.difference(map(override_name, typed)):
        if trained.learning.get(name) != now.learning.get(name):
            raise Refused(f"{name} is not the model that the run had. Put that back or, to use this one, name it.")
    data, was, found = trained.config.data, trained.data, now.data
    names_data = any(override_name(text).startswith("data") for text in typed)
    if names_data or not (was and found and data.holds_out):
        return now
    if was.held_out_digest:
        is_same = found.held_out_digest == was.held_out_digest
    else:
        is_same = found.digest == was.digest or not data.eval_fraction
    if is_same:
        return now
    if was.format < CACHE_FORMAT and read_prepared(Path(was.folder)):  # the same files may read otherwise now
        return replace(now, data=was)
    key = "data.eval_path" if data.eval_paths else "data.dataset" if data.dataset else "data.path"
    raise Refused(
        f"The held-out data is not the run's, and may have been trained on: {format_value(trained.config[key])} in "
        f"{key} gives other tokens now. Put it back or, to evaluate on other data, name that in data.eval_path."
    )


def start_of(trained: Plan, now: Plan) -> tuple[Plan, Path | None]:
    """Returns the Plan and the checkpoint that give the model which the run began with."""
    config, run = trained.config, RunFolder(trained.config.run.dir or "")
    if trained.parent:
        own = checkpoint_path(run.checkpoints, trained.parent["step"])
        return now, _still_there(own if own.is_dir() else local_path(trained.parent["checkpoint"]))
    changes = {
        "lora.init_from": Basis(run.path).trusted("adapter", Named.of(config)) if config.lora.init_from else None
    }
    if config.train.init_from and not now.config.train.init_from:
        began_with = (read_json_if_intact(run.basis / RECORD) or {}).get("start") or config.train.init_from
        changes["train.init_from"] = str(_still_there(local_path(began_with)))
    return replace(now, config=changed_config(now.config, changes)), None


def _still_there(checkpoint: Path) -> Path:
    if not (checkpoint / MANIFEST).is_file():
        raise Refused(f"The run began from {checkpoint}, where that checkpoint is not to be found. Leave out --base.")
    return checkpoint
