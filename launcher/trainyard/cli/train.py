import sys
from argparse import ArgumentParser, Namespace

from trainyard.cli import check
from trainyard.cli.options import add_config_options, command_words, make_checker, print_json
from trainyard.jobs.train import launch
from trainyard.launch.output import best_effort_output
from trainyard.launch.start import check_for_launch
from trainyard.resolver.render import print_report


def configure(parser: ArgumentParser) -> None:
    add_config_options(parser)
    parser.add_argument("--wait", action="store_true", help="follow a queued job to its end")
    parser.add_argument("--multirun", "-m", action="store_true", help="the same as `trainyard sweep`")


def run(arguments: Namespace) -> int:
    if arguments.multirun:
        from trainyard.cli import sweep

        return sweep.run(Namespace(**vars(arguments) | {"command": "sweep", "dry_run": False}))
    if arguments.cfg:
        return check.run(arguments)
    stream = sys.stderr if arguments.json else sys.stdout
    checker = make_checker(arguments, launching=True)
    report = check_for_launch(checker, arguments.overrides)
    if not report.ok:
        check.show(report, arguments)
        return 2
    print_report(report, command_words(arguments), stream)
    result = launch(report, command_words(arguments), stream, arguments.wait, checker)
    with best_effort_output():
        if arguments.json:
            print_json(result.to_json())
        if result.error:
            print(f"error: {result.error}", file=sys.stderr)
    return result.exit_code
