"""The commands, for Python. Each takes the overrides that its command line takes."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainyard.errors import Refused, RunFailed
from trainyard.jobs.checking import check_job
from trainyard.resolver.checker import Checker
from trainyard.resolver.render import report_text
from trainyard.resolver.report import Report
from trainyard.runs.folder import RunResult

if TYPE_CHECKING:
    from trainyard.sweeps.points import SweepCheck
    from trainyard.sweeps.results import SweepResult


class _ShownReport(Report):
    def _repr_pretty_(self, printer: Any, _is_cycle: bool) -> None:
        """A notebook shows what `trainyard check` prints."""
        printer.text(report_text(self, ["trainyard", "check"]).rstrip())


def check(
    overrides: Sequence[str] = (), *, config_dir: str | Path | None = None, config_name: str = "config"
) -> Report:
    """Makes the dry run. Mistakes are findings in the report, not exceptions."""
    return _ShownReport(**vars(check_job(Checker([config_dir] if config_dir else [], config_name), overrides)))


def train(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
    config_name: str = "config",
    wait: bool = True,
) -> RunResult:
    """Trains in other processes, and waits unless told to leave a job in its queue.

    Raises Refused for bad input and RunFailed for a failed run.
    """
    from trainyard.jobs.train import launch
    from trainyard.launch.start import check_for_launch

    command = ["trainyard", "train"]
    checker = Checker([config_dir] if config_dir else [], config_name, launching=True)
    report = check_for_launch(checker, overrides)
    if not report.ok:
        raise Refused(report_text(report, command))
    result = launch(report, command, sys.stdout, wait, checker)
    if result.error:
        raise (Refused if result.exit_code == Refused.exit_code else RunFailed)(result.error)
    return result


def sweep(
    overrides: Sequence[str] = (),
    *,
    config_dir: str | Path | None = None,
    config_name: str = "config",
    dry_run: bool = False,
    wait: bool = True,
) -> "SweepResult | SweepCheck":
    """Returns the ranked points or, with `dry_run`, their check.

    Raises Refused if no point is valid, but not for one that fails.
    """
    from trainyard.jobs.sweep import launch_sweep
    from trainyard.sweeps.points import check_sweep
    from trainyard.sweeps.tables import check_text

    checker = Checker([config_dir] if config_dir else [], config_name, launching=not dry_run)
    checked = check_sweep(checker, overrides)
    if dry_run:
        return checked
    text = check_text(checked, checker)
    if not checked.ok:
        raise Refused(text)
    print(text)
    return launch_sweep(checked, checker, sys.stdout, wait)
