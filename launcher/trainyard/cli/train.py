import sys
from argparse import Namespace

from trainyard.cli import check
from trainyard.cli.options import add_config_options, command_words, make_checker, print_json
from trainyard.cli.render import print_report
from trainyard.runs.launch import check_and_prepare, launch

configure = add_config_options


def run(arguments: Namespace) -> int:
    if arguments.cfg:
        return check.run(arguments)
    stream = sys.stderr if arguments.json else sys.stdout
    report = check_and_prepare(make_checker(arguments, launching=True), arguments.overrides)
    if not report.ok:
        check.show(report, arguments)
        return 2
    print_report(report, command_words(arguments), stream)
    result = launch(report, command_words(arguments), stream)
    if arguments.json:
        print_json(result.to_json())
    if result.error:
        print(f"error: {result.error}", file=sys.stderr)
    return result.exit_code
