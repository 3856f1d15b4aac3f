"""A run whose chosen layout runs out of memory, or cannot be compiled, goes on in the next one."""

import shlex

from trainyard.config.overrides import format_changes
from trainyard.plan import Plan
from trainyard.runs.failures import Cause, causes_of_failure
from trainyard.runs.folder import RunFolder


def fall_back(plan: Plan, folder: RunFolder) -> tuple[Plan, str] | None:
    """Stores the Plan with which the failed attempt can go on, and returns it with what to tell the user."""
    causes = causes_of_failure(folder)
    if Cause.MEMORY in causes and plan.fallbacks:
        following, changes = plan.in_next_layout(), plan.fallbacks[0]["changes"]
    elif Cause.COMPILER in causes and plan.config.train.compile and "train.compile" in plan.chosen:
        changes = {"train.compile": False}
        following = plan.rechosen(changes, "the model could not be compiled here")
        for fallback in following.fallbacks:
            fallback["changes"].pop("train.compile", None)
    else:
        return None
    following.save(folder.plan)
    what_happened = causes.get(Cause.MEMORY) or causes[Cause.COMPILER]
    return following, (
        f"warning: {what_happened.splitlines()[0]}\n"
        f"The run goes on by itself with {shlex.join(format_changes(changes))}, from its last checkpoint or its "
        "start. It learns the same."
    )
