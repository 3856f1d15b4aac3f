from argparse import Namespace

import yaml

from trainyard.cli.options import add_config_options, command_words, make_checker, print_json
from trainyard.config.interpolation import has_reference
from trainyard.config.schema import KEYS
from trainyard.config.settings import nest
from trainyard.jobs.checking import check_job
from trainyard.resolver.render import print_report
from trainyard.resolver.report import Report

configure = add_config_options


def run(arguments: Namespace) -> int:
    checker = make_checker(arguments)
    report = checker.check(arguments.overrides) if arguments.cfg else check_job(checker, arguments.overrides)
    if arguments.cfg and _print_config(report, arguments):
        return 0
    show(report, arguments)
    if report.ok and not arguments.json:
        print(f"\n{_verdict(report)} Nothing was started.")
    return 0 if report.ok else 2


def _verdict(report: Report) -> str:
    rules = list(dict.fromkeys(finding.rule for finding in report.unchecked))
    if not rules:
        return "The check passed."
    return f"The check passed as far as it could go: see what was not checked under {', '.join(rules)}."


def show(report: Report, arguments: Namespace) -> None:
    if arguments.json:
        print_json(report.to_json())
    else:
        print_report(report, command_words(arguments))


def _print_config(report: Report, arguments: Namespace) -> bool:
    """Prints the config, and says whether it did. With a key or value at fault, it would not be the user's."""
    validated = report.draft and report.draft.validated
    if not validated or validated.unknown_keys or validated.bad_values:
        return False
    values = {name: validated.shown(name) for name in KEYS}
    if not arguments.resolve:
        values |= {name: raw for name, raw in validated.settings.values.items() if name in KEYS and has_reference(raw)}
    if arguments.json:
        print_json(nest(values))
    else:
        print(yaml.safe_dump(nest(values), sort_keys=False, allow_unicode=True), end="")
    return True
