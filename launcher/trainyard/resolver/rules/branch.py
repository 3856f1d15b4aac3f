"""A run that branches from another."""

from collections.abc import Iterator
from typing import Any

from trainyard.config.overrides import format_value
from trainyard.config.schema import KEYS, build_config
from trainyard.plan.schedules import scheduled_rate
from trainyard.resolver.course import sources_in_parent
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import NOTE, WARNING, Changes, Problem
from trainyard.resolver.rules.rule import rule

_FREE = (
    "optimizer.lr", "optimizer.weight_decay", "optimizer.betas", "optimizer.eps", "optimizer.momentum",
    "batch.global_size", "batch.micro_size", "train.branch_from",
)  # fmt: skip
_OF_THE_MIXTURE = ("data.weights", "data.phases", "data.max_tokens")
_NAME_THE_DATA = (
    "data.path",
    "data.dataset",
    "data.subset",
    "data.split",
    "data.max_tokens",
    "data.weights",
    "data.phases",
)
_NAME_FILES = ("model.path", "data.tokenizer", "lora.init_from", "train.init_from")
JUMP = 1.25  # of the schedule, from the parent's last step to the branch's first


def may_differ_in_a_branch(draft: Draft, name: str) -> bool:
    if name in _FREE or name.startswith(("schedule.", "clipping.")):
        return True
    if name in _NAME_FILES and draft.was_chosen(name):  # the parent's own, as seen from another directory
        return True
    if name == "optimizer.groups":  # which may move a matrix to a rule with other state
        return not draft.config.optimizer.is_muon
    if name == "data.path":  # other tokens under the same keys are a mistake
        stored = draft.facts.run.plan["config"]
        is_asked = any(
            not draft.was_chosen(key) and _as_list(draft.config[key]) != _as_list(stored.get(key))
            for key in _NAME_THE_DATA
        )
        return is_asked and draft.config.data.in_place
    return name in _OF_THE_MIXTURE and draft.config.data.in_place


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


@rule("branch-from", keys=("train.branch_from",))
def branch_from(draft: Draft) -> Iterator[Problem]:
    """A branch goes on from a run's newest checkpoint, or from the one that is named, and must have steps to take."""
    run = draft.facts.run
    if run.branch_problem:
        yield Problem(run.branch_problem)
    elif run.branch and draft.steps <= run.saved_step:
        longer = {
            "train.steps": run.saved_step + max(1, run.saved_step // 10),
            "train.epochs": None,
            "train.tokens": None,
        }
        yield Problem(
            f"The branch begins after step {run.saved_step:,}, and would end at step {draft.steps:,}. Its length "
            "counts its parent's steps too. Raise train.steps or train.tokens, or name an earlier checkpoint.",
            [longer],
        )


@rule("branch-rate", keys=("schedule.kind", "train.branch_from"), severity=WARNING)
def branch_rate(draft: Draft) -> Iterator[Problem]:
    """A branch follows its schedule from the step that it begins at, as if that had been the schedule all along."""
    run = draft.facts.run
    if not run.branch or draft.steps <= run.saved_step:
        return
    stored = run.plan["config"]
    parent = build_config(
        {
            name: stored[name]
            for name in KEYS
            if name.startswith("schedule.") and name in stored and name not in run.plan["references"]
        }
    )
    before = scheduled_rate(parent, run.plan["steps"], run.plan["warmup_steps"], run.updates) / parent.optimizer.lr
    now = scheduled_rate(draft.config, draft.steps, draft.warmup_steps, run.updates) / draft.config.optimizer.lr
    if max(now, before) > JUMP * min(now, before):
        rest = (draft.steps - run.saved_step) / draft.steps
        fixes: list[Changes] = [{"schedule": "wsd", "schedule.decay_fraction": rest}] if now < before else []
        yield Problem(f"At the branch the rate jumps from {before:.0%} of its peak to {now:.0%}.", fixes)


@rule("branch-sources", keys=("data.path", "train.branch_from"), severity=NOTE)
def branch_sources(draft: Draft) -> Iterator[Problem]:
    """Each source goes on from its own place. One whose tokens the parent did not have starts at its beginning."""
    if not (draft.facts.run.branch and draft.prepared and draft.config.data.in_place):
        return
    known = sources_in_parent(draft)
    if all(number is None for number in known):
        yield Problem(
            "No source has the tokens of one of the parent's, so all start at their beginning, and what they share "
            "with it is seen again. A list in data.path with no data.weights is one source.",
            severity=WARNING,
        )
    elif new := [entry for entry, number in zip(draft.config.data.entries, known, strict=False) if number is None]:
        yield Problem(f"These sources are new, and start at their beginning: {format_value(new)}.")
