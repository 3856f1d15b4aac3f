"""Tells a repair from a command that abandons the job: its model, its data, its task or its starting weights."""

from typing import Any

from trainyard.config.schema import KEYS
from trainyard.config.settings import flatten
from trainyard.resolver.draft import Draft

_JOB_KEYS = (
    "model.path", "model.revision", "model.pretrained", "model._target_", "data.path", "data.dataset", "data.subset",
    "data.split", "data.eval_path", "data.eval_split", "data._target_", "task._target_", "train.init_from",
    "lora.init_from", "train.branch_from", "task.teacher", "task.reward_model",
)  # fmt: skip
_JOB_GROUPS = ("model", "data", "task", "experiment")


def keeps_job(before: Draft, after: Draft) -> bool:
    """Says whether a fix leaves all that the user named to learn from, or to start from."""
    asked, fixed = before.validated.settings, after.validated.settings
    for name in _JOB_KEYS:
        is_named = asked.origin(name).by_user and asked.values.get(name) is not None
        if is_named and fixed.values.get(name) != asked.values[name]:
            return False
    if before.config.checkpoint.store and not after.config.checkpoint.store:
        return False
    if before.config.task.requires.pairs and not after.config.task.requires.pairs:
        return False
    if before.config.task.kind in ("grpo", "distill") and after.config.task.kind != before.config.task.kind:
        return False
    if before.config.data.kind != "sample" and after.config.data.kind == "sample":
        return False
    if _names_a_model(before) and not _names_a_model(after):
        return False
    return not _drops_what_may_name_the_job(before, after)


def _names_a_model(draft: Draft) -> bool:
    return bool(draft.config.model.path) or not draft.config.model.is_built_in


def _drops_what_may_name_the_job(before: Draft, after: Draft) -> bool:
    """An unknown key that holds text, as another tool's base_model does, may be what the toy would stand in for."""
    is_on_defaults = after.config.data.kind == "sample" or not (
        _names_a_model(after) or "model" in after.validated.settings.choices
    )
    if not is_on_defaults:
        return False
    kept = [*after.validated.settings.values.values(), *after.validated.settings.choices.values()]
    unknown = {name: value for name, value in before.validated.settings.values.items() if name not in KEYS}
    gone = [(name, value) for name, value in unknown.items() if name not in after.validated.settings.values]
    return any(_may_name_the_job(name, value) and value not in kept for name, value in gone)


def _may_name_the_job(name: str, value: Any) -> bool:
    words = set(name.lower().replace(".", "_").split("_"))
    is_about_job = not words.isdisjoint((*_JOB_GROUPS, "dataset", "datasets", "path", "file", "checkpoint", "base"))
    return is_about_job and any(isinstance(part, str | list) for _, part in flatten({name: value}))
