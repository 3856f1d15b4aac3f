"""Hydra's sweep grammar: which overrides vary, and over what."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, product

from hydra.core.override_parser.types import Glob, IntervalSweep, Override, RangeSweep
from hydra.errors import HydraException

from trainyard.config.compose import Composer
from trainyard.config.overrides import format_value, override_name, parse_override, parse_text_override
from trainyard.config.schema import holds_text
from trainyard.errors import Refused

MAX_POINTS = 20_000
_PARAMS = "sweep.params."


@dataclass(frozen=True)
class Axis:
    """One swept key or group."""

    text: str  # as it was written
    position: int  # among the overrides
    values: tuple[str, ...]  # as override text; of an interval, its two ends
    interval: tuple[float, float] | None = None
    whole: bool = False  # an interval of integers
    log: bool = False

    @property
    def name(self) -> str:
        return override_name(self.text)

    def override(self, value: str) -> str:
        return f"{self.text.partition('=')[0]}={value}"


@dataclass(frozen=True)
class Space:
    overrides: tuple[str, ...]
    axes: tuple[Axis, ...]

    @property
    def size(self) -> int:
        return math.prod(len(axis.values) for axis in self.axes)

    def combinations(self) -> Iterator[tuple[str, ...]]:
        """Gives every combination of values. The last axis varies fastest, as in Hydra."""
        return product(*(axis.values for axis in self.axes))

    def overrides_for(self, values: Sequence[str]) -> list[str]:
        overrides = list(self.overrides)
        for axis, value in zip(self.axes, values, strict=True):
            overrides[axis.position] = axis.override(value)
        return overrides


def read_space(overrides: Sequence[str], composer: Composer) -> Space:
    """Reads the axes: those that sweep.params holds for other keys, and then those of the command line."""
    typed = _space(overrides, composer)
    settings, _ = composer.compose(typed.overrides_for([axis.values[0] for axis in typed.axes]))
    named = set(map(override_name, overrides))
    from_file = []
    for name, value in settings.values.items():
        swept = name.removeprefix(_PARAMS)
        if name.startswith(_PARAMS) and override_name(swept) not in named:
            is_text = _names_text(override_name(swept), composer)
            from_file.append(f"{swept}={_sweep_text(settings.as_typed(name) if is_text else value)}")
    return _space([*from_file, *overrides], composer) if from_file else typed


def _names_text(name: str, composer: Composer) -> bool:
    return holds_text(name) or composer.is_group(name)


def _sweep_text(value: object) -> str:
    if isinstance(value, list):
        return f"choice({','.join(map(format_value, value))})"
    return value if isinstance(value, str) else format_value(value)


def _space(overrides: Sequence[str], composer: Composer) -> Space:
    last = {override_name(text): position for position, text in enumerate(overrides)}
    kept = [  # a later override of the same key takes a sweep back
        text
        for position, text in enumerate(overrides)
        if last[override_name(text)] == position or not parse_override(text).is_sweep_override()
    ]
    swept = ((position, text) for position, text in enumerate(kept) if parse_override(text).is_sweep_override())
    return Space(tuple(kept), tuple(_axis(text, position, composer) for position, text in swept))


def _axis(text: str, position: int, composer: Composer) -> Axis:
    override = parse_text_override(text) if _names_text(override_name(text), composer) else parse_override(text)
    name, sweep = override.key_or_group, override.value()
    if name in ("run.dir", "cluster", "cluster.kind") or name.startswith("sweep."):
        raise Refused(f"{name} belongs to the whole sweep, and cannot vary. Give it one value.")
    log = "log" in getattr(sweep, "tags", ())
    if isinstance(sweep, IntervalSweep) or (log and isinstance(sweep, RangeSweep)):
        return _interval(text, position, sweep, log)
    values = _values(override, composer)
    if not values:
        advice = "Widen it, or name a group" if isinstance(sweep, Glob) else "Widen it"
        raise Refused(f"{text} holds no value. {advice}.")
    if len(values) > MAX_POINTS:
        raise Refused(
            f"{text} has too many values: a sweep holds at most {MAX_POINTS:,} points. "
            "Narrow it, or let Optuna search an interval(LOW,HIGH) with sweep.trials=N."
        )
    return Axis(text, position, values)


def _values(override: Override, composer: Composer) -> tuple[str, ...]:
    sweep = override.value()
    if isinstance(sweep, Glob):
        return tuple(map(format_value, sweep.filter(composer.tree.get_group_options(override.key_or_group))))
    try:
        if isinstance(sweep, RangeSweep):
            numbers = tuple(islice(sweep.range(), MAX_POINTS + 1))
            if len(numbers) > MAX_POINTS:
                return tuple(map(str, numbers))  # before shuffle() makes a list of all of it
        return tuple(override.sweep_string_iterator())
    except (HydraException, ValueError, ArithmeticError) as error:
        raise Refused(f"{override.input_line} cannot be counted through: {error}. Check its step.") from error


def _interval(text: str, position: int, sweep: IntervalSweep | RangeSweep, log: bool) -> Axis:
    low, high = sweep.start, sweep.end if isinstance(sweep, IntervalSweep) else sweep.stop
    assert low is not None and high is not None
    whole = isinstance(low, int) and isinstance(high, int)
    if isinstance(sweep, RangeSweep):
        if not whole or sweep.step != 1:
            raise Refused(f"{text}: a logarithmic scale has no fixed step. Write tag(log,interval(LOW,HIGH)).")
        high -= 1
    if not (math.isfinite(low) and math.isfinite(high) and low < high) or (log and low <= 0):
        raise Refused(f"{text}: write finite ends with the lower one first{', and above 0' if log else ''}.")
    return Axis(text, position, (format_value(low), format_value(high)), (low, high), whole, log)
