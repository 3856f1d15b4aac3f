"""The tracker."""

from collections.abc import Iterator
from importlib.util import find_spec

from trainyard.errors import did_you_mean, nearest
from trainyard.registry import registered
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import Problem
from trainyard.resolver.rules.rule import rule

BUILT_IN_TRACKERS = ("tensorboard", "wandb", "mlflow")  # each is also the name of its module, and of our extra


@rule("tracker-installed", keys=("tracker.kind", "tracker._target_"))
def tracker_installed(draft: Draft) -> Iterator[Problem]:
    """A tracker that fails never ends a run, so one that cannot work at all is refused before it starts."""
    kind = draft.config.tracker.kind
    if draft.config.tracker._target_ or kind == "none":
        return
    if kind in BUILT_IN_TRACKERS:
        if find_spec(kind) is None:
            message = f"tracker={kind} needs a library that is not installed. Run: pip install 'trainyard[{kind}]'"
            yield Problem(message, [{"tracker.kind": "none"}])
    elif kind not in registered("trackers"):
        known = sorted({"none", *BUILT_IN_TRACKERS, *registered("trackers")})
        yield Problem(
            f"No tracker named {kind} is installed.{did_you_mean(kind, known)} Installed: {', '.join(known)}.",
            [{"tracker.kind": nearest(kind, known) or "none"}],
        )
