"""Passes on, or reports, each key that has no counterpart of ours."""

from trainyard.config.schema import KEYS, Config, build_config
from trainyard.config.settings import nest
from trainyard.config.values import BadValue
from trainyard.importer.deepspeed.translation import Translation, is_auto
from trainyard.importer.result import Outcome
from trainyard.resolver.deepspeed.known import describe_key, meant_key, typed_value
from trainyard.resolver.deepspeed.policy import INERT, OWNED, TUNING, look_up

_ABOUT_THEIR_OPTIMIZERS = ("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer")
_OFF_BY_DEFAULT = ("prescale_gradients", "memory_breakdown", "disable_allgather")


def translate(file: Translation) -> None:
    ours = {name: value for name, value in file.values.items() if name in KEYS}
    config = build_config(ours | {"deepspeed": nest(file.pending)})
    for name in list(file.pending):
        outcome, message = _pass_on(file, name, config) if name in TUNING else _verdict(file, name)
        file.remark(name, outcome, message)


def _pass_on(file: Translation, name: str, config: Config) -> tuple[Outcome, str]:
    value, needs = file.source[name], TUNING[name]
    if is_auto(value) or value is None:
        return Outcome.AUTO, "the Plan sizes it for the model"
    if needs and not needs.holds(config):
        return Outcome.UNNEEDED, f"it has no effect without {needs.text}"
    try:
        file.values[f"deepspeed.{name}"] = typed_value(name, value)
    except BadValue as error:
        return Outcome.DROPPED, f"must be {error}"
    return Outcome.PASSED, f"deepspeed.{name}"


def _verdict(file: Translation, name: str) -> tuple[Outcome, str]:
    value, entry = file.source[name], describe_key(name)
    if name.rpartition(".")[2].startswith(("_", "//", "#")):
        return Outcome.UNNEEDED, "a comment"
    if value is None:
        return Outcome.UNNEEDED, "it is null"
    if entry is None:
        match = meant_key(name)
        hint = f". Did you mean {match}?" if match else ""
        return Outcome.DROPPED, f"DeepSpeed has no such key{hint}"
    if reason := look_up(INERT, name):
        return Outcome.UNNEEDED, reason
    if name in _ABOUT_THEIR_OPTIMIZERS:
        return Outcome.UNNEEDED, "our own step does the update"
    if entry.get("default", False if name in _OFF_BY_DEFAULT else None) is value:
        return Outcome.UNNEEDED, "this is the default"
    if file.source.get(name.partition(".")[0] + ".enabled") is False:
        return Outcome.UNNEEDED, "its block is off"
    if entry.get("removed"):
        return Outcome.DROPPED, "DeepSpeed has removed this feature"
    ours = look_up(OWNED, name)
    nearest_key = f". The nearest key: {ours}" if ours else ""
    return Outcome.DROPPED, f"the run goes without this feature{nearest_key}"
