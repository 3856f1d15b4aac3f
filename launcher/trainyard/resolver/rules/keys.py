"""Keys and values on their own."""

from collections.abc import Iterator

from trainyard.config.schema import KEYS
from trainyard.errors import did_you_mean, nearest
from trainyard.registry import registered
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import WARNING, Problem
from trainyard.resolver.rules.rule import rule

# For each key that chooses a plugin: its entry-point group, and the names that need no look-up.
PLUGIN_KEYS = {
    "model.kind": ("models", ("decoder", "hf")),
    "data.kind": ("datasets", ("sample", "text")),
    "optimizer.kind": ("optimizers", ("adamw", "lion", "sgd")),
    "cluster.kind": ("clusters", ("local",)),
}


@rule("unknown-key")
def unknown_key(draft: Draft) -> Iterator[Problem]:
    """A key or option that does not exist would be ignored, and the run would not be the one you asked for."""
    yield from draft.validated.unknown_keys


@rule("bad-value")
def bad_value(draft: Draft) -> Iterator[Problem]:
    """Each value has its key's type and lies in its range. NaN and infinity never do."""
    yield from draft.validated.bad_values


@rule("unknown-plugin")
def unknown_plugin(draft: Draft) -> Iterator[Problem]:
    """A kind names a built-in plugin, or an entry point of an installed package."""
    for name, (group, built_in) in PLUGIN_KEYS.items():
        kind = draft.config[name]
        if kind not in built_in and kind not in registered(group):
            known = sorted({*built_in, *registered(group)})
            yield Problem(
                f"No plugin named {kind} is installed.{did_you_mean(kind, known)} Installed: {', '.join(known)}.",
                [{name: nearest(kind, known) or KEYS[name].default}],
                keys=(name,),
            )


@rule("no-effect", severity=WARNING)
def no_effect(draft: Draft) -> Iterator[Problem]:
    """A key that you set, and that changes nothing in this combination, is reported."""
    if draft.validated.invalid:
        return
    for name in draft.validated.settings.values:
        key = KEYS.get(name)
        if key and key.info.needs and draft.was_set(name) and not draft.config.has_effect(name):
            left_off = draft.config[name] in (False, None, ()) and draft.config[name] == key.default
            if not left_off:
                yield Problem(
                    f"{name} has no effect here. It needs {key.info.needs.text}.",
                    [{f"~{name}": None}],
                    (name,),
                )


@rule("warmup-past-end", keys=("schedule.warmup_steps", "train.steps"))
def warmup_past_end(draft: Draft) -> Iterator[Problem]:
    """A warm-up longer than the run never reaches the learning rate that you set."""
    if draft.warmup_steps > draft.steps:
        yield Problem(
            f"The warm-up of {draft.warmup_steps} steps is longer than the run of {draft.steps}.",
            [{"schedule.warmup_steps": draft.steps // 20}, {"train.steps": draft.warmup_steps}],
        )
