"""Fixes interact, so each is tried by resolving again."""

from collections.abc import Callable, Sequence

from trainyard.config.keys import LEARNING
from trainyard.config.overrides import format_changes, merge_overrides, override_name
from trainyard.config.schema import KEYS
from trainyard.errors import Refused
from trainyard.resolver.findings import ERROR, Finding
from trainyard.resolver.resolve import Resolution

MAX_TRIALS = 200
MAX_PROPOSALS = 8  # of one finding


def changes_learning(fix: Sequence[str]) -> bool:
    names = map(override_name, fix)
    return any(KEYS[name].info.role is LEARNING if name in KEYS else name != "cluster" for name in names)


def _identity(finding: Finding) -> tuple[str, ...]:
    return (finding.rule, *finding.keys[:1])


class Repair:
    """`resolve_with` resolves the user's command with more overrides appended."""

    def __init__(self, start: Resolution, resolve_with: Callable[[list[str]], Resolution]) -> None:
        self.start, self.resolve_with = start, resolve_with
        self._tried: dict[tuple[str, ...], Resolution | None] = {}

    def _try(self, fix: list[str]) -> Resolution | None:
        if tuple(fix) not in self._tried and len(self._tried) < MAX_TRIALS:
            try:
                self._tried[tuple(fix)] = self.resolve_with(fix)
            except Refused:
                self._tried[tuple(fix)] = None
        return self._tried.get(tuple(fix))

    def _options(self, finding: Finding, state: Resolution, so_far: list[str]) -> list[tuple[list[str], Resolution]]:
        """The proposals that remove this finding: first those that cause no other error, then those
        that leave learning unchanged."""
        known = {_identity(error) for error in state.errors}
        ranked = []
        for proposal in map(format_changes, finding.proposals[:MAX_PROPOSALS]):
            fix = merge_overrides(so_far, proposal)
            after = self._try(fix)
            if after and _identity(finding) not in map(_identity, after.findings):
                new = [error for error in after.errors if _identity(error) not in known]
                stuck = any(not error.proposals for error in new)
                ranked.append(((stuck, changes_learning(proposal), bool(new)), fix, after))
                if not any(ranked[-1][0]):
                    break
        return [(fix, after) for _, fix, after in sorted(ranked, key=lambda option: option[0])]

    def fill_in_fixes(self) -> None:
        for finding in sorted(self.start.findings, key=lambda finding: finding.severity is not ERROR):
            if options := self._options(finding, self.start, []):
                finding.fix = options[0][0]

    def whole_fix(self) -> tuple[list[str], list[Finding]]:
        """Overrides that repair all that can be, and the errors that only the user can repair."""
        best: tuple[list[str], list[Finding]] = ([], self.start.errors)
        stack: list[tuple[list[str], Resolution]] = [([], self.start)]
        seen = set()
        while stack and best[1]:
            fix, state = stack.pop()
            if frozenset(fix) in seen:
                continue
            seen.add(frozenset(fix))
            if len(state.errors) < len(best[1]):
                best = (fix, state.errors)
            options = next((found for error in state.errors if (found := self._options(error, state, fix))), [])
            stack += reversed(options)
        return best
