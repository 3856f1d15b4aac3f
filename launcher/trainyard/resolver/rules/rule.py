"""A rule is a pure function of the draft. Its docstring is its reason."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.findings import ERROR, Problem, Severity

Check = Callable[[Draft], Iterable[Problem]]


@dataclass(frozen=True)
class CheckRule:
    name: str
    keys: tuple[str, ...]  # shown with a finding; the rule is skipped if one of them is invalid
    severity: Severity
    check: Check
    waivable: bool = False  # rests on an estimate, so check.waive may name it

    def problems(self, draft: Draft) -> list[Problem]:
        """Runs the rule. One that rests on an invalid value says nothing, so that one mistake gives one finding."""
        found: list[Problem] = []
        try:
            draft.require(*self.keys)
            found.extend(self.check(draft))
        except Underivable:
            pass
        return found

    @property
    def reason(self) -> str:
        return inspect.getdoc(self.check) or ""


def rule(
    name: str, keys: tuple[str, ...] = (), severity: Severity = ERROR, waivable: bool = False
) -> Callable[[Check], CheckRule]:
    return lambda check: CheckRule(name, keys, severity, check, waivable)


def rules_in(*topics: object) -> list[CheckRule]:
    return [member for topic in topics for member in vars(topic).values() if isinstance(member, CheckRule)]
