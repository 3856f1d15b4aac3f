"""From a checked sweep to its results. Only the points that are unfinished are run."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from trainyard.clusters.scheduler import scheduler_for
from trainyard.config.overrides import run_dir_override
from trainyard.jobs.following import follow, print_how_to_follow
from trainyard.jobs.handle import remote_scheduler
from trainyard.jobs.in_folder import FolderJob
from trainyard.launch.output import best_effort
from trainyard.launch.start import disk_errors_refused
from trainyard.resolver.checker import Checker
from trainyard.resolver.submitter import is_remote
from trainyard.runs.folder import unique_name
from trainyard.runs.lock import FolderLock
from trainyard.runs.signals import on_stop_signals, stopped_exit_code
from trainyard.sweeps.arrays import submit_points
from trainyard.sweeps.dispatch import Dispatcher
from trainyard.sweeps.folder import DEFAULT_PARENT, SweepFolder
from trainyard.sweeps.points import SweepCheck
from trainyard.sweeps.policy import Policy
from trainyard.sweeps.results import SweepResult
from trainyard.sweeps.setting_up import prepare, record_of, refuse_if_in_use
from trainyard.sweeps.shares import Shares
from trainyard.sweeps.tables import print_results, write_results


def goes_remote(check: SweepCheck, checker: Checker) -> bool:
    return check.ok and is_remote(checker.resolve(check.to_run[0].overrides).draft)


def launch_sweep(check: SweepCheck, checker: Checker, stream: TextIO, wait: bool = True) -> SweepResult:
    """Runs the unfinished points. Without `wait`, a sweep that goes to a queue is left there."""
    signals: list[int] = []
    stream = best_effort(stream)
    if goes_remote(check, checker):
        job = remote_scheduler().submit_sweep(check, checker, stream)
    else:
        job = _start(check, checker, check.directory or str(Path(DEFAULT_PARENT, unique_name())), stream, signals)
    if wait and job.status.under_way:
        follow(job, signals, stream)
    result = job.status
    assert isinstance(result, SweepResult)
    if isinstance(job, FolderJob) and not result.under_way:  # a remote job writes them itself
        with disk_errors_refused(result.dir):
            write_results(result, SweepFolder(result.dir))
    _print_ending(result, check, job.directory, stream)
    interrupted = stopped_exit_code(signals)
    codes = {"failed": 1, "stopped": interrupted}
    return replace(result, exit_code=interrupted if signals else codes.get(result.state, 0))


def _start(check: SweepCheck, checker: Checker, directory: str, stream: TextIO, signals: list[int]) -> FolderJob:
    """Submits the points, or runs them to their end."""
    folder, record, concurrency = SweepFolder(directory), record_of(check, checker), check.settings.concurrency
    example = prepare(check, checker, folder, record)
    scheduler, policy = scheduler_for(example), Policy(folder, record, checker)
    with disk_errors_refused(folder.path), on_stop_signals(signals.append), FolderLock(folder.lock):
        refuse_if_in_use(folder)
        remote_scheduler().forget(directory)
        names = policy.begin(check.settings, signals)
        print(f"{'sweep':10} {directory}", file=stream)
        print(f"{'to run':10} {len(names):,} of {len(record.names):,}\n", file=stream, flush=True)
        if scheduler and names:
            plans = {name: policy.plan(name)[1] if policy.point(name) else policy.to_rung(example) for name in names}
            arrays = submit_points(scheduler, folder, plans, concurrency)
            print(f"Submitted as {scheduler.name} job arrays: {', '.join(arrays)}.", file=stream, flush=True)
        elif names:
            gpus = len(checker.resolve(check.to_run[0].overrides).draft.facts.machine.gpus)
            shares = Shares(gpus, min(concurrency or policy.unfinished, policy.unfinished), concurrency)
            Dispatcher(policy, shares, signals, stream).run(names)
    return FolderJob(directory)


def _print_ending(result: SweepResult, check: SweepCheck, directory: str, stream: TextIO) -> None:
    if result.under_way:
        print_how_to_follow(directory, stream)
        return
    print(file=stream)
    print_results(result, stream)
    if result.state != "finished":
        named = "" if check.directory else f" with {shlex.quote(run_dir_override(directory))}"
        print(f"\nThe same command again{named} runs what is unfinished.", file=stream, flush=True)
