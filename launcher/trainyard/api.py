"""The commands, for Python. Each takes the overrides that its command line takes."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path

from trainyard.cli.render import print_report
from trainyard.errors import Refused, RunFailed
from trainyard.resolver.checker import Checker
from trainyard.resolver.report import Report
from trainyard.runs.folder import RunResult


def check(
    overrides: Sequence[str] = (), *, config_dir: str | Path | None = None, config_name: str = "config"
) -> Report:
    """The dry-run. Mistakes are findings in the report, not exceptions."""
    return Checker([config_dir] if config_dir else [], config_name).check(overrides)


def train(
    overrides: Sequence[str] = (), *, config_dir: str | Path | None = None, config_name: str = "config"
) -> RunResult:
    """Trains in other processes, and waits. Raises Refused for bad input and RunFailed for a failed run."""
    from trainyard.runs.launch import check_and_prepare, launch

    command = ["trainyard", "train"]
    report = check_and_prepare(Checker([config_dir] if config_dir else [], config_name, launching=True), overrides)
    if not report.ok:
        print_report(report, command, text := io.StringIO())
        raise Refused(text.getvalue())
    result = launch(report, command, sys.stdout)
    if result.error:
        raise (Refused if result.exit_code == Refused.exit_code else RunFailed)(result.error)
    return result
