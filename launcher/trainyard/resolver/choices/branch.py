"""A branch is its parent's job with a few keys changed, so no other need be repeated, also when it resumes."""

import glob
import os
from contextlib import suppress
from typing import Any

from trainyard.config.keys import LAYOUT
from trainyard.config.schema import INPUT_KEYS, KEYS
from trainyard.resolver.choices.earlier import PARENTS
from trainyard.resolver.draft import Draft, Underivable, with_choices
from trainyard.storage import as_stored, is_url

_SECTIONS = ("model", "lora", "data", "task", "precision", "clipping", "optimizer", "schedule", "train")
# The keys that are chosen go over as they do for any resume.
_INHERITED = [
    name
    for name, key in KEYS.items()
    if name.partition(".")[0] in _SECTIONS and key.info.role is not LAYOUT and not key.info.is_chosen
    if name != "train.profile_step"
]
_RIVALS = (
    ("data.path", "data.dataset"),
    ("data.eval_path", "data.eval_split", "data.eval_fraction"),
    ("schedule.warmup_steps", "schedule.warmup_fraction"),
)
_PATH_KEYS = (*INPUT_KEYS, "data.cache_dir")
_DEFAULT_OPTIONS = (
    "model/tiny",
    "data/sample",
    "task/causal_lm",
    "clipping/global_norm",
    "optimizer/adamw",
    "schedule/cosine",
)


def with_parents_keys(draft: Draft) -> Draft:
    run = draft.facts.run
    if not (run.branch or run.plan.get("parent")):
        return draft
    stored = {name: value for name, value in run.plan["config"].items() if name not in run.plan["references"]}
    values = {name: stored[name] for name in _INHERITED if name in stored and not _is_asked_for(draft, name)}
    values.pop("model.revision", None)  # which the Plan holds whether or not it was set
    if run.plan["learning"].get("model.revision"):
        values["model.revision"] = stored.get("model.revision")
    for rivals in _RIVALS:
        if not all(map(draft.is_open, rivals)):
            values = {name: value for name, value in values.items() if name not in rivals}
    if (
        run.branch
        and not draft.is_open("data.weights")
        and as_stored(draft.config.data.weights) != stored.get("data.weights")
    ):
        # New weights hold from the branch on, and no phase of the past may replace them.
        values["data.phases"] = [
            one for one in stored.get("data.phases", ()) if round(one["at"] * run.plan["steps"]) > run.saved_step
        ]
    for name in values.keys() & set(_PATH_KEYS):
        values[name] = _from_here(values[name], run.plan["working_dir"], draft.facts.machine.working_dir)
    return with_choices(
        draft, {name: value for name, value in values.items() if value != as_stored(draft.config[name])}, PARENTS
    )


def _is_asked_for(draft: Draft, name: str) -> bool:
    """A value from the option of a group stands, if the user chose that option."""
    settings = draft.validated.settings
    if name not in settings.values:
        return False
    option = settings.origin(name).where.removeprefix("conf/").partition(".yaml")[0]
    return name.partition(".")[0] in settings.choices or option not in _DEFAULT_OPTIONS


def _from_here(value: Any, there: str, here: str) -> Any:
    if isinstance(value, list):
        return [_from_here(item, there, here) for item in value]
    if not value or there == here or is_url(value) or os.path.isabs(value):  # noqa: PTH117
        return value
    path = os.path.join(there, value)  # noqa: PTH118 - it may be a pattern, or a name on the hub
    return path if any(glob.iglob(path, recursive=True)) or any(glob.iglob(f"{path}.bin")) else value  # noqa: PTH207


def with_decay_from_the_branch(draft: Draft) -> Draft:
    run = draft.facts.run
    if not run.branch or (run.plan["config"]["schedule.kind"], draft.config.schedule.kind) != ("constant", "wsd"):
        return draft
    with suppress(Underivable):
        if draft.steps > run.saved_step:
            rest = {"schedule.decay_fraction": 1 - run.saved_step / draft.steps}
            return with_choices(draft, rest, "the decay begins at the branch")
    return draft
