"""From a checked config to an ended run: supervises it here, or submits and follows it."""

import shlex
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

from trainyard.clusters import load_cluster
from trainyard.clusters.scheduler import Scheduler, scheduler_for
from trainyard.clusters.torchrun import torchrun_command
from trainyard.config.overrides import merge_overrides, run_dir_override
from trainyard.config.schema import changed_config
from trainyard.errors import Refused
from trainyard.jobs.following import follow, print_how_to_follow
from trainyard.jobs.handle import JobHandle, remote_scheduler
from trainyard.jobs.in_folder import FolderJob
from trainyard.launch.output import best_effort
from trainyard.launch.start import disk_errors_refused, forget_earlier_launch, refuse_a_sweeps_folder, write_plan
from trainyard.launch.status import RunStatus, refuse_if_queued
from trainyard.launch.supervisor import loss_at, saved_step, supervise
from trainyard.plan import Plan
from trainyard.resolver.checker import Checker
from trainyard.resolver.report import Report
from trainyard.resolver.submitter import is_remote
from trainyard.runs.folder import DEFAULT_PARENT, UNDER_WAY, QueuedJob, RunFolder, RunResult, unique_name
from trainyard.runs.lock import FolderLock
from trainyard.runs.signals import on_stop_signals, stopped_exit_code
from trainyard.storage import write_atomically


def launch(
    report: Report, command: Sequence[str], stream: TextIO, wait: bool = True, checker: Checker | None = None
) -> RunResult:
    """Starts the run, and prints how it ended. Without `wait`, a run that goes to a queue is left there.

    A remote job needs the `checker` that made the report, as it carries the config files that were read.
    """
    assert report.plan and report.draft
    directory, stream = report.plan.config.run.dir or str(Path(DEFAULT_PARENT, unique_name())), best_effort(stream)
    signals: list[int] = []
    refuse_a_sweeps_folder(RunFolder(directory))
    if report.draft.was_set("sweep"):
        print("warning: the keys under sweep have no effect on one run. `trainyard sweep` reads them.", file=stream)
    if is_remote(report.draft):
        if checker is None:  # a job makes its own Plan, so it cannot run one that the caller has changed
            kind = report.plan.config.cluster.kind
            raise Refused(f"This command cannot submit to cluster={kind}. Run it on a node there, with cluster=local.")
        job = remote_scheduler().submit_run(report, checker, stream)
        directory = job.directory
        result = (
            _followed(job, signals, stream)
            if wait
            else RunResult(dir=Path(directory), state="queued", job=job.status.job)
        )
    else:
        # The folder is fixed in the Plan, so that a job that is started again finds it.
        plan = replace(report.plan, config=changed_config(report.plan.config, {"run.dir": directory}))
        with disk_errors_refused(RunFolder(directory).path):
            result = _start(plan, RunFolder(directory), stream, signals)
            if result.job and wait:
                result = _followed(FolderJob(directory), signals, stream)
    _print_ending(result, report, directory, command, stream)
    return result


def _start(plan: Plan, folder: RunFolder, stream: TextIO, signals: list[int]) -> RunResult:
    refuse_if_queued(folder)
    is_new, scheduler = not folder.path.exists(), scheduler_for(plan)
    cluster = None if plan.config.cluster.kind == "torchrun" or scheduler else load_cluster(plan)
    with FolderLock(folder.lock) as lock, on_stop_signals(signals.append):
        refuse_if_queued(folder)  # one that was submitted while this launch waited for the lock
        forget_earlier_launch(folder)
        remote_scheduler().forget(str(folder.path))
        write_plan(plan, folder)
        print(f"{'run':10} {plan.config.run.dir}\n", file=stream, flush=True)
        if cluster:
            return supervise(plan, folder, cluster, lock, stream, signals)
        if not scheduler:  # torchrun, which the user starts
            return RunResult(dir=folder.path, state=folder.write_status("prepared"))
        job = _submit(scheduler, plan, folder, is_new)
        print(f"Submitted {scheduler.name} job {job}.", file=stream, flush=True)
        return RunResult(dir=folder.path, state="queued", job=job)


def _submit(scheduler: Scheduler, plan: Plan, folder: RunFolder, is_new: bool) -> str:
    folder.events.unlink(missing_ok=True)  # whoever follows the job reads them from the top
    write_atomically(folder.batch_script, scheduler.describe(plan, shown=True))
    folder.write_status("queued")
    try:
        job = scheduler.submit(plan, folder.path, folder.launcher_log)
    except Refused as error:
        folder.write_status("failed", str(error), exit_code=error.exit_code)
        if is_new:
            shutil.rmtree(folder.path, ignore_errors=True)
        raise
    folder.write_job(QueuedJob(plan.config.cluster.kind, job))
    return job


def _followed(job: JobHandle, signals: list[int], stream: TextIO) -> RunResult:
    follow(job, signals, stream)
    status, folder = job.status, RunFolder(job.directory)
    assert isinstance(status, RunStatus)
    step = saved_step(folder) if job.sees_folder else status.step
    stopped = status.under_way or status.state == "stopped"
    return RunResult(
        dir=status.dir,
        state=status.state,
        step=step,
        loss=loss_at(folder, step) if job.sees_folder else status.loss,
        error=status.error,
        exit_code=stopped_exit_code(signals) if stopped else status.exit_code,
        job=status.job,
    )


def _print_ending(result: RunResult, report: Report, directory: str, command: Sequence[str], stream: TextIO) -> None:
    assert report.plan
    if result.state == "stopped":
        named = [] if report.plan.config.run.dir else [run_dir_override(directory)]
        again = shlex.join([*command, *merge_overrides(report.overrides, named)])
        print(f"Stopped at step {result.step}. To go on:\n\n  {again}", file=stream, flush=True)
    elif result.state == "finished":
        loss = "" if result.loss is None else f" with loss {result.loss:.4f}"
        print(f"Finished step {result.step}{loss}. The run is in {directory}", file=stream, flush=True)
    elif result.state == "prepared":
        torchrun = torchrun_command(report.plan, RunFolder(result.dir))
        print(f"The Plan is saved. Start this on each node:\n\n  {torchrun}", file=stream, flush=True)
    elif result.state in UNDER_WAY:
        print_how_to_follow(directory, stream)
