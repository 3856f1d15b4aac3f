"""Overrides in, a report out: composes, validates, gathers facts, resolves and tries the fixes."""

from collections.abc import Sequence
from pathlib import Path

from trainyard.config.compose import Composer
from trainyard.config.overrides import merge_overrides
from trainyard.config.schema import Config
from trainyard.config.settings import Origin
from trainyard.config.validate import Validated, validate
from trainyard.errors import Refused
from trainyard.host.cluster import implied_by_hosts
from trainyard.problems import Problem
from trainyard.resolver.choices import choose
from trainyard.resolver.draft import Draft
from trainyard.resolver.facts import Facts, Gatherer
from trainyard.resolver.findings import ERROR, UNREADABLE, Finding
from trainyard.resolver.layouts.micro_batch import derived_micro_size
from trainyard.resolver.redacting import redact_findings
from trainyard.resolver.repair import Repair
from trainyard.resolver.report import Report
from trainyard.resolver.resolve import Resolution, resolve
from trainyard.resolver.submitter import as_submitter

FROM_HOSTS = Origin("from the hosts", by_user=False)
CHOSEN = Origin("chosen", by_user=False)


class Checker:
    """Keeps files and facts between checks, so that the second is far cheaper than the first."""

    def __init__(
        self, config_dirs: Sequence[str | Path] = (), config_name: str = "config", launching: bool = False
    ) -> None:
        self.composer = Composer(config_dirs, config_name)
        self.gather = Gatherer(launching)

    def forget_facts(self) -> None:
        self.gather = Gatherer(self.gather.launching)

    def resolve(self, overrides: Sequence[str]) -> Resolution:
        """Resolves the config without trying fixes. Raises Refused for a file or override that cannot be read."""
        settings, unknown_options = self.composer.compose(overrides)
        validated = validate(settings)
        facts = self._facts(validated.config)
        implied = implied_by_hosts(validated.config, facts.cluster.hosts)
        if unset := {name: value for name, value in implied.items() if settings.values.get(name) is None}:
            for name, value in unset.items():
                settings.set(name, value, FROM_HOSTS)
            validated = validate(settings)
        draft = self._chosen(validated, facts, unknown_options)
        if read := {name for name in validated.referred_to if draft.config[name] != validated.config[name]}:
            for name in read:  # an interpolation must give the value in force
                settings.set(name, draft.config[name], CHOSEN)
            reasons, validated = draft.validated.chosen, validate(settings)
            validated.chosen = {name: reasons[name] for name in read & reasons.keys()}
            draft = self._chosen(validated, self._facts(validated.config), unknown_options)
        resolution = resolve(draft)
        redact_findings(resolution.findings, validated)
        return resolution

    def _facts(self, config: Config) -> Facts:
        return as_submitter(self.gather(config), config)

    def _chosen(self, validated: Validated, facts: Facts, unknown_options: list[Problem]) -> Draft:
        validated.unknown_keys[:0] = unknown_options
        for problem in unknown_options:  # the keys of that group cannot be judged without it
            validated.invalid.update(f"{group}.{leaf}" for group in problem.keys or () for leaf in ("kind", "dtype"))
        return choose(Draft(validated, facts, derived_micro_size), self._facts)

    def check(self, overrides: Sequence[str]) -> Report:
        try:
            resolution = self.resolve(overrides)
        except Refused as error:
            unreadable = [Finding(UNREADABLE, ERROR, str(error))]
            return Report(list(overrides), unreadable, left_to_user=unreadable)
        repair = Repair(resolution, lambda fix: self.resolve([*overrides, *fix]))
        route = repair.whole_fix()
        repair.fill_in_fixes(route.end.errors)
        return Report(
            list(overrides),
            resolution.findings,
            resolution.draft,
            resolution.plan,
            route.fix,
            route.end.errors,
            self._tidied(overrides, route.fix) if route.fix else list(overrides),
            route.learning,
        )

    def _tidied(self, overrides: Sequence[str], fix: list[str]) -> list[str]:
        """Returns the overrides with the fix worked in, and without a removal that has nothing left to remove."""
        meaning = self._meaning([*overrides, *fix])
        tidy = merge_overrides(overrides, fix)
        if self._meaning(tidy) != meaning:
            return [*overrides, *fix]
        for removal in (text for text in fix if text.startswith("~")):
            shorter = [text for text in tidy if text != removal]
            tidy = shorter if self._meaning(shorter) == meaning else tidy
        return tidy

    def _meaning(self, overrides: Sequence[str]) -> object:
        try:
            settings, unknown_options = self.composer.compose(overrides)
        except Refused:
            return None
        return settings.values, unknown_options
