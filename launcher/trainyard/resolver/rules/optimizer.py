"""The update rule, and the groups of parameters."""

import re
from collections.abc import Iterator, Sequence

from trainyard.config.sections.optimization import Group
from trainyard.plan.groups import idle_groups
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import Changes, Problem
from trainyard.resolver.rules import precision
from trainyard.resolver.rules.rule import rule
from trainyard.resolver.trained import Tensors, muon_tensors, trained_tensors


@rule("optimizer-groups", keys=("optimizer.groups",))
def optimizer_groups(draft: Draft) -> Iterator[Problem]:
    """Each group must take a trained parameter, or its settings would be ignored.

    For a model of your own, the workers try the patterns before step 1.
    """
    draft.require("optimizer.kind", "optimizer._target_")
    groups = draft.config.optimizer.groups
    if not groups:
        return
    faults = dict(_faults(draft))
    trained = _trained(draft)
    if trained and not faults:
        faults = dict(idle_groups(groups, trained))
    if not faults:
        return
    sound = [group for index, group in enumerate(groups) if index not in faults]
    fixes: list[Changes] = [{"optimizer.groups": sound}]
    if trained and not any(_faults(draft)):
        fixes.insert(0, {"optimizer.groups": _narrowest_first(groups, list(trained))})
    yield Problem(" ".join(faults.values()), fixes)


def _trained(draft: Draft) -> Tensors:
    draft.require("lora.rank", "lora.targets")
    return trained_tensors(draft.config, draft.known_shape, draft.facts.survey)


def _faults(draft: Draft) -> Iterator[tuple[int, str]]:
    """Yields what is wrong with a group on any model."""
    for index, group in enumerate(draft.config.optimizer.groups):
        subject = f"In optimizer.groups, the pattern {group['pattern']}"
        numbers = (group.get("lr", 0), group.get("weight_decay", 0))
        try:
            re.compile(group["pattern"])
        except (re.error, OverflowError, RecursionError) as error:
            yield index, f"{subject} is no regular expression: {error}. Any text is .* and a dot is [.]"
            continue
        if "rule" in group and not draft.config.optimizer.is_muon:
            yield index, f"{subject} has a rule, which needs optimizer=muon."
        elif any(number and not precision.SMALLEST_FP32 <= number <= precision.LARGEST_FP32 for number in numbers):
            yield index, f"{subject} has a rate or decay that fp32, in which the step computes, cannot hold."


def _narrowest_first(groups: Sequence[Group], names: Sequence[str]) -> list[Group]:
    return sorted(groups, key=lambda group: sum(bool(re.search(group["pattern"], name)) for name in names))


@rule("muon-has-matrices", keys=("optimizer.kind", "optimizer.groups"))
def muon_has_matrices(draft: Draft) -> Iterator[Problem]:
    """Muon takes the matrices of the blocks. With none, all of the run would be AdamW's."""
    optimizer = draft.config.optimizer
    if not optimizer.is_muon or any(_faults(draft)):
        return
    trained = _trained(draft)
    if trained and not muon_tensors(draft.config, trained):
        yield Problem(
            "No trained matrix is left for Muon.",
            [{"~optimizer.groups": None}, {"optimizer": "adamw", "~optimizer.kind": None}],
        )


@rule("base-width", keys=("model.base_width", "optimizer.kind"))
def base_width(draft: Draft) -> Iterator[Problem]:
    """How a rate must change with the width depends on the optimizer. It is known for AdamW, Lion and Muon."""
    optimizer = draft.config.optimizer
    is_known = optimizer.kind in ("adamw", "lion", "muon") and not optimizer._target_
    if draft.config.has_effect("model.base_head_dim") and not is_known:
        yield Problem("model.base_width needs optimizer=adamw, lion or muon.", [{"~model.base_width": None}])
