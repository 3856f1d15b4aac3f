"""Resolves ${...} with OmegaConf's grammar, and notes which values came from the environment."""

import os
import warnings
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

from trainyard.config.schema import KEYS, holds_text
from trainyard.config.settings import MAX_DEPTH, depth_of
from trainyard.errors import did_you_mean
from trainyard.redaction import keep_secret

MAX_TEXT = 1 << 16
RESOLVERS = ("oc.env", "oc.select", "oc.decode", "now", "hydra")


class Unresolved(Exception):
    """The message completes "KEY cannot be resolved: ..."."""


def has_reference(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(has_reference, value))
    if isinstance(value, dict):
        return any(map(has_reference, value.values()))
    return isinstance(value, str) and "${" in value


def _as_typed(argument: Any, text: str) -> Any:
    return text.strip() if isinstance(argument, int | float) and "${" not in text else argument


@lru_cache(maxsize=1024)
def _parse(text: str, rule: str = "configValue", mode: str = "DEFAULT_MODE") -> Any:
    from omegaconf.grammar_parser import parse

    return parse(text, parser_rule=rule, lexer_mode=mode)


class Interpolator:
    """Runs no resolver but those of RESOLVERS: a config names no code that `check` would run."""

    def __init__(
        self,
        values: Mapping[str, Any],
        literal: Callable[[str], bool] = lambda name: False,
        now: datetime | None = None,
    ) -> None:
        self.values, self.literal, self.now = values, literal, now
        self.from_environment: dict[str, set[str]] = {}  # key -> the variables that it reads
        self.unset: set[str] = set()  # the keys that were read, and have no value but the schema's
        self._done: dict[str, Any] = {}
        self._open: list[str] = []

    def resolve(self, name: str) -> Any:
        if name in self._open:
            raise Unresolved(f"it refers to itself ({' -> '.join([*self._open, name])})")
        if len(self._open) > 20:
            raise Unresolved("its references go more than 20 deep")
        if name not in self._done:
            self._open.append(name)
            try:
                raw = self._raw(name)
                self._done[name] = raw if self.literal(name) else self._expand(raw)
            finally:
                self._open.pop()
        self._note(self.from_environment.get(name, set()))
        return self._done[name]

    def _raw(self, name: str) -> Any:
        if name in self.values:
            return self.values[name]
        if name in KEYS:
            self.unset.add(name)
            return KEYS[name].default
        raise KeyError(name)

    def _note(self, variables: set[str]) -> None:
        if not variables:
            return
        for name in self._open:
            self.from_environment.setdefault(name, set()).update(variables)

    def _expand(self, value: Any) -> Any:
        if not has_reference(value):
            return value
        if isinstance(value, dict):
            result: Any = {name: self._expand(item) for name, item in value.items()}
        elif isinstance(value, str):
            result = self._visit(value)
        else:
            result = [self._expand(item) for item in value]
        if depth_of("", result) > MAX_DEPTH:
            raise Unresolved(f"it is nested more than {MAX_DEPTH} levels deep")
        if len(str(result)) > MAX_TEXT:
            raise Unresolved(f"it grows past {MAX_TEXT:,} characters")
        return result

    def _visit(self, text: str, *grammar: str) -> Any:
        from omegaconf.errors import OmegaConfBaseException
        from omegaconf.grammar_visitor import GrammarVisitor

        if text.count("${") > 100:
            raise Unresolved("it holds more than 100 references")
        try:
            with warnings.catch_warnings(action="ignore"):
                return GrammarVisitor(self._reference, self._call, memo=None).visit(_parse(text, *grammar))
        except (OmegaConfBaseException, RecursionError) as error:
            raise Unresolved("its ${...} is not well formed. Write \\${ for plain text") from error

    def _reference(self, target: str, _memo: Any = None) -> Any:
        dots = len(target) - len(target.lstrip("."))
        name = ".".join([*self._open[-1].split(".")[:-dots], target[dots:]]) if dots else target
        name = name.replace("[", ".").replace("]", "")
        parent, _, index = name.rpartition(".")
        try:
            return self.resolve(parent)[int(index)] if index.isdigit() else self.resolve(name)
        except (LookupError, TypeError):
            raise Unresolved(f"there is no key {name}.{did_you_mean(name, KEYS)}".rstrip(".")) from None

    def _call(self, name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> Any:
        if name not in RESOLVERS or not 1 <= len(args) <= (2 if name in ("oc.env", "oc.select") else 1):
            raise Unresolved(f"${{{name}:...}} is not one of {', '.join(RESOLVERS)} with its arguments")
        if name != "oc.decode" and holds_text(self._open[-1]):
            args = tuple(map(_as_typed, args, args_str))
        first = str(args[0])
        if name == "now":
            return (self.now or datetime.now().astimezone()).strftime(first.replace("\0", ""))
        if name == "hydra":
            if first != "runtime.cwd":
                raise Unresolved("of Hydra's own runtime, only ${hydra:runtime.cwd} is known")
            return str(Path.cwd())
        if name == "oc.decode":
            return None if args[0] is None else self._visit(first, "singleElement", "VALUE_MODE")
        if name == "oc.select":
            known = first in self.values or first in KEYS or first.startswith(".")
            default = args[1] if len(args) == 2 else None
            return self._reference(first) if known else default
        if first in os.environ:
            keep_secret(first)
            self._note({first})
            return os.environ[first]
        if len(args) == 1:
            raise Unresolved(f"the environment variable {first} is not set. Export it")
        return None if args[1] is None else str(args[1])
