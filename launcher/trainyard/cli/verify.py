import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trainyard.cli import check
from trainyard.cli.options import add_config_options, command_words, make_checker, print_json
from trainyard.launch.local_job import run_ranks, strict
from trainyard.launch.start import check_and_prepare
from trainyard.planner.scale_down import scale_down
from trainyard.resolver.choices.sequences import awaits_lengths
from trainyard.resolver.render import print_report
from trainyard.runs.folder import RunFolder

JOB = "trainyard_plugins.verification.verdict:job"

configure = add_config_options


def run(arguments: Namespace) -> int:
    if arguments.cfg:
        return check.run(arguments)
    stream = sys.stderr if arguments.json else sys.stdout
    # The data is read first, as the sequences and the batch are chosen by it.
    checker, asked = make_checker(arguments), [*arguments.overrides, "run.dir=null", "checkpoint.store=null"]
    report = checker.check(asked)
    if report.ok and report.draft and awaits_lengths(report.draft):
        report = check_and_prepare(checker, asked)
    if not report.ok or report.draft is None:
        check.show(checker.check(arguments.overrides), arguments)
        return 2
    with TemporaryDirectory(prefix="trainyard-verify-") as scratch:
        overrides, remarks = scale_down(report.draft, Path(scratch))
        report = check_and_prepare(make_checker(arguments, launching=True), [*arguments.overrides, *overrides])
        report.findings = report.errors  # the rest would be about our own overrides
        if report.plan is None:
            check.show(report, arguments)
            return 2
        print_report(report, command_words(arguments), stream)
        print("", *remarks, sep="\n", file=stream, flush=True)
        verdict = run_ranks(JOB, report.plan, RunFolder(Path(scratch, "run")), "verdict.json")
    if arguments.json:
        print_json(strict(verdict) | {"shrunk": remarks})
    else:
        print("\n".join(_lines(verdict)))
    return 0 if verdict["ok"] else 1


def _lines(verdict: dict[str, Any]) -> Iterator[str]:
    yield f"{'':4}{'step':>5}{'loss':>11}{'plain':>11}{'grad norm':>12}{'plain':>11}{'change':>12}{'plain':>11}  apart"
    for part in verdict["passes"]:
        yield f"{'FAIL' if part['faults'] else 'ok':5}{part['name']}"
        for step in part["steps"]:
            pairs = " ".join(
                f"{step[name]['ours']:11.6g}{step[name]['plain']:11.6g}" for name in ("loss", "norm", "change")
            )
            yield f"{step['step']:9}{pairs}  {step['distance']:.0e}"
        yield from (f"     {fault}" for fault in part["faults"])
    limits = ", ".join(f"{name} {limit:g}" for name, limit in verdict["tolerance"].items())
    answer = "Yes: this trains" if verdict["ok"] else "No: this does not train"
    yield f"\n{answer} the same model as one plain {verdict['reference']} process. Allowed: {limits}."
