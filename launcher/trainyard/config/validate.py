"""Turns settings into a Config, and reports every value that does not fit."""

from dataclasses import dataclass, field
from typing import Any

from trainyard.config.hydra_settings import is_hydras, objection_to
from trainyard.config.interpolation import Interpolator, Unresolved, has_reference
from trainyard.config.overrides import format_value
from trainyard.config.schema import CHOSEN_KEYS, KEYS, OPEN_PREFIXES, SECTIONS, Config, build_config, holds_text
from trainyard.config.settings import Settings, nest
from trainyard.config.unknown_keys import unknown_key
from trainyard.config.values import BadValue, convert
from trainyard.problems import Changes, Problem


@dataclass
class Validated:
    settings: Settings
    config: Config = field(default_factory=Config)  # an invalid key holds its default
    invalid: set[str] = field(default_factory=set)
    unknown_keys: list[Problem] = field(default_factory=list)
    bad_values: list[Problem] = field(default_factory=list)
    references: dict[str, Any] = field(default_factory=dict)  # as written, for values from the environment
    variables: dict[str, set[str]] = field(default_factory=dict)  # the environment variables that each one reads
    hydra_settings: list[str] = field(default_factory=list)  # those that are harmless
    given: set[str] = field(default_factory=set)  # the keys that the user set, whether valid or not
    referred_to: set[str] = field(default_factory=set)  # unset keys that an interpolation reads
    chosen: dict[str, str] = field(default_factory=dict)  # the keys that Trainyard chose, each with its reason

    def origin(self, name: str) -> str:
        return "chosen" if name in self.chosen else str(self.settings.origin(name))

    def shown(self, name: str) -> Any:
        """Returns the value to put in a message or a file, which is never one from the environment."""
        if name in self.references:
            return self.references[name]
        if name in KEYS and name not in self.invalid:
            return self.config[name]
        return self.settings.values.get(name, self.settings.choices.get(name))


def validate(settings: Settings) -> Validated:
    result = Validated(settings)
    given = {name: value for name, value in settings.values.items() if value is not None or name not in CHOSEN_KEYS}
    given |= {name: settings.as_typed(name) for name in given if holds_text(name)}
    raw = _by_key(given, result)
    interpolator = Interpolator(given | raw, now=settings.now)
    values = {}
    for name, value in raw.items():
        key = KEYS[name]
        try:
            resolved = interpolator.resolve(name) if has_reference(value) else value
            if resolved == "???":
                raise Unresolved("it is marked ???, so it needs a value from you")
            if resolved is None and key.info.is_chosen:
                continue
            values[name] = convert(resolved, key.type, key.info)
        except Unresolved as error:
            result.invalid.add(name)
            result.bad_values.append(Problem(f"{name} cannot be resolved: {error}.", keys=(name,)))
        except BadValue as error:
            result.invalid.add(name)
            result.bad_values.append(_bad_value(name, value, error, settings))
        if name in interpolator.from_environment:
            result.references[name] = value
            result.variables[name] = interpolator.from_environment[name]
    # A model's or an optimizer's preset only suggests a value. That of a precision is what the user asked for.
    result.given = {name for name in values if settings.origin(name).by_user or name == "precision.dtype"}
    result.given |= result.invalid
    result.referred_to = interpolator.unset
    result.config = build_config(values)
    return result


def _bad_value(name: str, value: Any, error: BadValue, settings: Settings) -> Problem:
    if error.entry is not None and isinstance(value, dict):  # the fix must leave the other entries alone
        name, value = f"{name}.{error.entry}", value[error.entry]
    fixes: list[Changes] = [{name: other} for other in error.instead]
    if name == "schedule.warmup_steps" and isinstance(value, float) and 0 < value < 1:
        fixes.append({f"~{name}": None, "schedule.warmup_fraction": value})
    fixes.append({name: settings.presets[name]} if name in settings.presets else {f"~{name}": None})
    return Problem(f"{name} must be {error}, not {format_value(value)[:80]}.{error.hint}", fixes, keys=(name,))


def _by_key(given: dict[str, Any], result: Validated) -> dict[str, Any]:
    """Returns the values of known keys, with the inside of each open mapping put back together."""
    raw: dict[str, Any] = {}
    inside: dict[str, dict[str, Any]] = {}
    for name, value in given.items():
        if name in KEYS:
            if not (KEYS[name].is_open and value is None):
                raw[name] = value
        elif prefix := next((prefix for prefix in OPEN_PREFIXES if name.startswith(prefix)), None):
            inside.setdefault(prefix[:-1], {})[name.removeprefix(prefix)] = value
        elif is_hydras(name):
            if problem := objection_to(name, result.settings):
                result.unknown_keys.append(problem)
            else:
                result.hydra_settings.append(name)
        elif not (name in SECTIONS and value is None):  # a heading with nothing under it
            result.unknown_keys.append(unknown_key(name, result.settings))
    return raw | {name: nest(leaves) for name, leaves in inside.items()}
