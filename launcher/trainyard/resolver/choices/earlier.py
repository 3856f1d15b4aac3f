"""A run that resumes keeps the values that it began with."""

from typing import Any

from trainyard.config.keys import LEARNING
from trainyard.config.schema import CHOSEN_KEYS, CHOSEN_LAYOUT_KEYS, KEYS
from trainyard.migrations import FIXED_DEFAULTS, FIXED_SEQ_LEN
from trainyard.resolver.choices.parent import INHERITED_KEYS
from trainyard.resolver.draft import Draft, with_choices

RUNS_OWN, PARENTS = "the run's own", "as in train.branch_from"
LENGTH_KEYS = ("train.steps", "train.epochs", "train.tokens")
_LEARNED = [name for name in CHOSEN_KEYS if KEYS[name].info.role is LEARNING]
# These are never chosen, and still a resume need not repeat them.
_CARRIED = (*FIXED_DEFAULTS, "checkpoint.keep_every")
_HARDWARE_KEYS = ("cluster.gpu", "check.device_memory_gib")


def with_runs_own(draft: Draft) -> Draft:
    run, batch = draft.facts.run, draft.config.batch
    if run.plan:
        values, reason = _stored_values(run.plan) | _own_commit(draft), PARENTS if run.branch else RUNS_OWN
    elif run.has_fixed_defaults:
        values, reason = _fixed_defaults(draft), "as in the sweep's other points"
    else:
        return draft
    if not all(map(draft.is_open, LENGTH_KEYS)):  # each stands for the others
        values = {name: value for name, value in values.items() if name not in LENGTH_KEYS}
    if (batch.micro_size and batch.accumulation) or not draft.is_open("batch.default_size"):
        del values["batch.global_size"]
    return with_choices(draft, values, reason)


def _stored_values(plan: dict[str, Any]) -> dict[str, Any]:
    stored = {name: value for name, value in plan["config"].items() if name not in plan["references"]}
    values = {name: stored[name] for name in _LEARNED if name in stored}
    for name in stored.keys() & set(_CARRIED):
        if (stored[name] or None) != (KEYS[name].default or None):
            values[name] = stored[name]
    values |= {name: stored[name] for name in INHERITED_KEYS if name in plan["chosen"] and name in stored}
    if "batch.micro_size" in plan["learning"]:
        values["batch.micro_size"] = plan["batch"]["micro_size"]
    return values | {"batch.global_size": plan["batch"]["global_size"]}


def _own_commit(draft: Draft) -> dict[str, Any]:
    """Holds the run to its commit, once the hub's main branch has moved on."""
    stored, found = draft.facts.run.plan["config"], draft.facts.model
    commit = None if "model.revision" in draft.facts.run.plan["references"] else stored.get("model.revision")
    is_same_model = stored.get("model.path") == draft.config.model.path
    return {"model.revision": commit} if commit and is_same_model and found and found.commit != commit else {}


def _fixed_defaults(draft: Draft) -> dict[str, Any]:
    config = draft.config
    values = {name: config[name] for name in _LEARNED if name != "optimizer.momentum"} | FIXED_DEFAULTS
    values["data.seq_len"] = FIXED_SEQ_LEN.get(config.data.kind, config.data.seq_len)
    return values | {"batch.global_size": config.batch.default_size}


def earlier_layout(draft: Draft) -> dict[str, Any] | None:
    """Returns the layout in which the run stopped, if the hardware and the layout keys that are set are the same.

    It may be one that the run fell back to, and another would round differently.
    """
    run = draft.facts.run
    if not run.plan:
        return None
    stored = run.plan["config"] | {"batch.micro_size": run.plan["batch"]["micro_size"]}
    ranks = {name: getattr(draft, name) for name in ("device", "world_size", "procs_per_node")}
    if any(run.plan[name] != value for name, value in ranks.items()):
        return None
    if any(stored.get(name) != draft.config[name] for name in _HARDWARE_KEYS):
        return None
    values = {name: stored.get(name, KEYS[name].default) for name in CHOSEN_LAYOUT_KEYS}
    for name, value in values.items():
        if not draft.is_open(name):
            is_as_it_was = draft.config[name] == value
        else:
            is_as_it_was = run.has_fixed_defaults or name in run.plan["chosen"]
        if not is_as_it_was:
            return None
    return values
