"""Keys and values on their own."""

from collections.abc import Iterator
from functools import cache

from trainyard.config.schema import KEYS
from trainyard.config.settings import flatten
from trainyard.config.tree import BUILT_IN
from trainyard.config.yaml_file import read_yaml
from trainyard.errors import did_you_mean, nearest
from trainyard.registry import PLUGIN_KEYS, registered
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import NOTE, WARNING, Problem
from trainyard.resolver.rules.rule import rule


@cache
def _is_built_in(name: str, kind: str) -> bool:
    """Says whether the kind is one of ours, without listing entry points, which reads every installed package."""
    return kind == KEYS[name].default or kind in _built_in_kinds(name)


def _built_in_kinds(name: str) -> set[str]:
    options = (dict(flatten(read_yaml(path).content)) for path in (BUILT_IN / name.partition(".")[0]).glob("*.yaml"))
    kinds = (option.get("kind", option.get(name)) for option in options)
    return {kind for kind in kinds if kind}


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
    for name, group in PLUGIN_KEYS.items():
        kind, target = draft.config[name], name.replace(".kind", "._target_")
        if draft.config[target]:
            continue
        if not _is_built_in(name, kind) and kind not in registered(group):
            known = sorted({*_built_in_kinds(name), *registered(group)})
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
            decided_the_batch = name == "batch.default_size" and draft.was_chosen("batch.global_size")
            if not (left_off or decided_the_batch):
                yield Problem(
                    f"{name} has no effect here. It needs {key.info.needs.text}.", [{f"~{name}": None}], (name,)
                )


@rule("hydra-settings", severity=NOTE)
def hydra_settings(draft: Draft) -> Iterator[Problem]:
    """Hydra only composes the config, so the settings for its own logs and output folder have nothing to act on."""
    if names := draft.validated.hydra_settings:
        yield Problem(
            "These have no effect, as Hydra writes no files here. A run's logs are in its folder.", keys=tuple(names)
        )


@rule("warmup-past-end", keys=("schedule.warmup_steps", "train.steps"))
def warmup_past_end(draft: Draft) -> Iterator[Problem]:
    """A warm-up longer than the run never reaches the learning rate that you set."""
    if draft.warmup_steps > draft.steps:
        yield Problem(
            f"The warm-up of {draft.warmup_steps} steps is longer than the run of {draft.steps}.",
            [{"schedule.warmup_steps": draft.steps // 20}, {"train.steps": draft.warmup_steps}],
        )
    elif draft.was_chosen("train.steps") and draft.steps == draft.warmup_steps and draft.config.data.kind != "sample":
        yield Problem(
            f"One epoch is shorter than the warm-up, so the run takes its {draft.steps} steps, and repeats the data. "
            "Set train.epochs, or shorten the warm-up.",
            [{"schedule.warmup_steps": None}],
            severity=WARNING,
        )
