"""Checks one value against its key's type and range, and accepts the usual other spellings."""

import math
import operator
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from trainyard.config.keys import KeyInfo
from trainyard.errors import did_you_mean, nearest

LARGEST_WHOLE = 2**40
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_BOUNDS = {"at_least": operator.ge, "above": operator.gt, "at_most": operator.le, "below": operator.lt}


class BadValue(Exception):
    """The message completes "KEY must be ...". `instead` holds values that may have been meant."""

    def __init__(self, expected: str, *instead: Any, hint: str = "") -> None:
        super().__init__(expected)
        self.instead, self.hint = instead, hint
        self.entry: str | None = None  # in a mapping, the one that is at fault


def describe(kind: Any) -> str:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return " or ".join("null" if part is NoneType else describe(part) for part in parts)
    if origin is Literal:
        return parts[0] if len(parts) == 1 else "one of " + ", ".join(parts)
    if is_typeddict(kind):
        return f"a mapping of {', '.join(get_type_hints(kind))}"
    if origin is tuple and is_typeddict(parts[0]):
        return f"a list in which each item is {describe(parts[0])}"
    if origin is tuple:
        return "a list such as [a,b]" if parts[-1] is ... else f"a list of {len(parts)} numbers"
    return "a mapping" if origin is dict else _NAMES.get(kind, "any value")


def convert(value: Any, kind: Any, info: KeyInfo) -> Any:
    if kind is Any:
        return value
    if kind in _NAMES:
        return _scalar(value, kind, info)
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        if value is None and NoneType in parts:
            return None
        *others, last = (part for part in parts if part is not NoneType)
        for part in others:
            with suppress(BadValue):
                return convert(value, part, info)
        try:
            return convert(value, last, info)
        except BadValue as error:
            if others and get_origin(last) is Literal:
                raise BadValue(describe(kind), *error.instead, hint=error.hint) from None
            raise
    if origin is Literal:
        for option in parts:
            if str(value).lower() == option.lower():
                return option
        match = nearest(str(value), parts)
        instead = [match] if match else []
        raise BadValue(describe(kind), *instead, hint=did_you_mean(str(value), parts))
    if origin is tuple:
        items = [value] if isinstance(value, str) and parts[-1] is ... else value
        if not isinstance(items, list | tuple) or (parts[-1] is not ... and len(items) != len(parts)):
            raise BadValue(describe(kind))
        try:
            return tuple(convert(item, parts[0], info) for item in items)
        except BadValue as error:
            raise BadValue(f"a list in which each item is {error}", hint=error.hint) from None
    if is_typeddict(kind):
        return _record(value, kind, info)
    if origin is dict:
        if not isinstance(value, dict):
            raise BadValue(describe(kind))
        return {name: _entry(name, item, parts[1], info) for name, item in value.items()}
    return _scalar(value, kind, info)


def _record(value: Any, kind: Any, info: KeyInfo) -> dict[str, Any]:
    """Converts a mapping with fixed names. The key's bounds hold for each number in it."""
    kinds = get_type_hints(kind)
    if not isinstance(value, dict):
        raise BadValue(describe(kind))
    for name in value:
        if name not in kinds:
            raise BadValue(describe(kind), hint=f" There is no {name}.{did_you_mean(str(name), kinds)}")
    record = {}
    for name, inner in kinds.items():
        if value.get(name) is not None:
            try:
                record[name] = convert(value[name], inner, info)
            except BadValue as error:
                raise BadValue(f"a mapping whose {name} is {error}", hint=error.hint) from None
        elif name in kind.__required_keys__:
            raise BadValue(f"a mapping with a {name}")
    return record


def _entry(name: str, value: Any, kind: Any, info: KeyInfo) -> Any:
    if kind is str and value == "":  # a variable may be empty, as CUDA_VISIBLE_DEVICES often is
        return value
    try:
        return convert(value, kind, info)
    except BadValue as error:
        error.entry = name
        raise


def _scalar(value: Any, kind: type, info: KeyInfo) -> Any:
    if kind is bool and str(value).lower() in _TRUTH:
        return _TRUTH[str(value).lower()]
    if kind is str and isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        if kind is str:
            if value == "" or "\0" in str(value):
                raise BadValue("text that is not empty and holds no NUL")
            return str(value)
        if kind in (int, float):
            with suppress(ValueError, OverflowError):
                return _number(float(value), kind, info)
    raise BadValue(describe(kind))


def _number(number: float, kind: type, info: KeyInfo) -> int | float:
    if not math.isfinite(number):
        raise BadValue("a finite number")
    if kind is int and (not number.is_integer() or abs(number) > LARGEST_WHOLE):
        raise BadValue(f"a whole number of at most {LARGEST_WHOLE:,}" if number.is_integer() else _NAMES[int])
    for name, holds in _BOUNDS.items():
        bound = getattr(info, name)
        if bound is not None and not holds(number, bound):
            instead = [bound] if name in ("at_least", "at_most") else []
            raise BadValue(f"{name.replace('_', ' ')} {bound:,}", *instead)
    return int(number) if kind is int else number
