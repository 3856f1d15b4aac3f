"""Rules from installed packages. Only entry points can be named: the check runs no code from a path in a config."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from trainyard.config.schema import Config
from trainyard.errors import Refused
from trainyard.registry import load_plugin
from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.findings import ERROR, Problem
from trainyard.resolver.rules.rule import CheckRule


def chosen_rules(config: Config) -> list[CheckRule]:
    return [_load(name) for name in dict.fromkeys(config.check.rules)]


def _broken(message: str) -> Problem:
    return Problem(message, [{"check.rules": []}], ("check.rules",), ERROR)


@cache
def _load(name: str) -> CheckRule:
    try:
        plugin = load_plugin("rules", name)
        if not isinstance(plugin, CheckRule):
            raise Refused(f"The plugin {name} is not a function under @rule.")
    except Refused as error:
        problem = _broken(str(error))
        return CheckRule("unknown-plugin", (), ERROR, lambda _: [problem])

    def guarded(draft: Draft) -> Iterator[Problem]:
        try:
            yield from plugin.check(draft)
        except Underivable:
            raise
        except Exception as error:
            yield _broken(f"The plugin {name} failed with {type(error).__name__}: {error}.")

    return replace(plugin, check=guarded)
