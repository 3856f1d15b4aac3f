"""Fixes interact, so each is tried by resolving again."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from trainyard.config.keys import LEARNING
from trainyard.config.overrides import format_changes, merge_overrides
from trainyard.config.schema import KEYS
from trainyard.errors import Refused
from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.findings import ERROR, Finding
from trainyard.resolver.keeps_job import keeps_job
from trainyard.resolver.resolve import Resolution

MAX_TRIALS = 300
MAX_TRIALS_TO_IMPROVE = 60  # once a fix that passes is known
MAX_PROPOSALS = 8  # of one finding
MAX_FOLLOW_UPS = 5  # fixes for the errors that one finding's fix brings
# Their fixes say what the user meant, so they change nothing that the user asked for.
SPELLING_RULES = (
    "unknown-key", "bad-value", "unknown-plugin", "unknown-gpu", "unknown-waiver", "op-lists", "deepspeed-unknown-key",
)  # fmt: skip

_LEARNING_KEYS = [name for name, key in KEYS.items() if key.info.role is LEARNING and not name.startswith("batch.")]


def learning_changes(before: Draft, after: Draft) -> list[str]:
    """Returns the keys through which `after` learns something else than `before` would have."""
    changed = [
        name
        for name in _LEARNING_KEYS
        if before.config[name] != after.config[name]
        and name not in before.validated.invalid
        and after.config.has_effect(name)
    ]
    with suppress(Underivable):  # also moves with dp, if micro_size and accumulation decide it
        if before.global_size != after.global_size:
            changed.append("batch.global_size")
    return changed


@dataclass(frozen=True)
class Step:
    """One proposal that removed its finding."""

    overrides: list[str]
    rank: int  # among the finding's proposals
    respells: bool
    learning: list[str]

    @property
    def departs(self) -> bool:
        """Says whether the step departs from what was asked for: it learns something else, or only drops a setting."""
        return bool(self.learning) or all(text.startswith("~") for text in self.overrides)


@dataclass(frozen=True)
class Route:
    steps: tuple[Step, ...]
    end: Resolution

    @property
    def fix(self) -> list[str]:
        return _joined(self.steps)

    @property
    def learning(self) -> list[str]:
        return list(dict.fromkeys(name for step in self.steps for name in step.learning))

    @property
    def cost(self) -> tuple[int, int, int]:
        """Ranks the route. The cost never falls as steps are added, so a route that is too dear already can be left."""
        changes = sum(len(step.overrides) for step in self.steps if not step.respells)
        return sum(step.departs for step in self.steps), changes, sum(step.rank for step in self.steps)


def _joined(steps: Sequence[Step]) -> list[str]:
    fix: list[str] = []
    for step in steps:
        fix = merge_overrides(fix, step.overrides)
    return fix


def _identity(finding: Finding) -> tuple[str, ...]:
    return (finding.rule, *finding.keys[:1])


class Repair:
    """`resolve_with` resolves the user's command with more overrides appended."""

    def __init__(self, start: Resolution, resolve_with: Callable[[list[str]], Resolution]) -> None:
        self.start, self.resolve_with = Route((), start), resolve_with
        self._tried: dict[tuple[str, ...], Resolution | None] = {}
        self._limit = MAX_TRIALS

    def _try(self, fix: list[str]) -> Resolution | None:
        if tuple(fix) not in self._tried and len(self._tried) < self._limit:
            try:
                self._tried[tuple(fix)] = self.resolve_with(fix)
            except Refused:
                self._tried[tuple(fix)] = None
        return self._tried.get(tuple(fix))

    def _extensions(self, route: Route, finding: Finding) -> list[Route]:
        """Extends the route by each proposal that removes this finding.

        Those that leave learning unchanged come first, and then those that cause no other error.
        """
        known = set(map(_identity, route.end.errors))
        respells = finding.rule in SPELLING_RULES
        ranked = []
        for rank, overrides in enumerate(map(format_changes, finding.proposals[:MAX_PROPOSALS])):
            after = self._try(merge_overrides(route.fix, overrides))
            if after is None or not keeps_job(route.end.draft, after.draft):
                continue
            if _identity(finding) in map(_identity, after.errors if finding.severity is ERROR else after.findings):
                continue
            step = Step(overrides, rank, respells, [] if respells else learning_changes(route.end.draft, after.draft))
            new = [error for error in after.errors if _identity(error) not in known]
            # What was meant may be wrong in its turn. That is no reason to drop it.
            stuck = not respells and any(not error.proposals for error in new)
            ranked.append(((stuck, step.departs, bool(new)), Route((*route.steps, step), after)))
            if respells:
                break
        return [extended for _, extended in sorted(ranked, key=lambda option: option[0])]

    def fill_in_fixes(self, left_to_user: Sequence[Finding]) -> None:
        """Gives each finding a fix that brings no error but those which the report names already."""
        known = set(map(_identity, [*self.start.end.errors, *left_to_user]))
        self._limit = len(self._tried) + MAX_TRIALS
        for finding in sorted(self.start.end.findings, key=lambda finding: finding.severity is not ERROR):
            others = known - {_identity(finding)}
            if route := self._completed(self._extensions(self.start, finding), others, MAX_FOLLOW_UPS):
                finding.fix = route.fix

    def _completed(self, routes: list[Route], known: set[tuple[str, ...]], follow_ups: int) -> Route | None:
        """Returns the first route that brings no new error, once the fixes for those that it did bring are added."""
        for route in routes:
            new = next((error for error in route.end.errors if _identity(error) not in known), None)
            if new is None:
                return route
            if follow_ups and (longer := self._completed(self._extensions(route, new), known, follow_ups - 1)):
                return longer
        return None

    def whole_fix(self) -> Route:
        """Finds the cheapest route that repairs all that can be. Only the user can repair the errors at its end."""
        best, stack, seen = self.start, [self.start], set()
        best_rank = None
        while stack:
            route = stack.pop()
            if frozenset(route.fix) in seen or (not best.end.errors and route.cost >= best.cost):
                continue
            seen.add(frozenset(route.fix))
            extended = next(filter(None, (self._extensions(route, error) for error in route.end.errors)), [])
            rank = (len(route.end.errors), bool(extended), route.cost)  # an error that has a fix is not the user's
            if best_rank is None or rank < best_rank:
                best, best_rank = route, rank
            if not route.end.errors:
                self._limit = min(self._limit, len(self._tried) + MAX_TRIALS_TO_IMPROVE)
            stack += reversed(extended)
        return self._pruned(best)

    def _pruned(self, route: Route) -> Route:
        """Drops each step whose cause a later one has removed."""
        self._limit = len(self._tried) + len(route.steps)
        for step in route.steps[:-1]:
            others = tuple(other for other in route.steps if other is not step)
            end = None if step.respells else self._try(_joined(others))
            if end and not end.errors:
                route = Route(others, end)
        return route
