"""What the leading pod of a remote job does for one run: check again, fill the folder, and make attempts."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainyard.errors import Refused, RunFailed
from trainyard.kubernetes.pod.team import Leader
from trainyard.kubernetes.relay import Relay
from trainyard.kubernetes.request import EVICTED
from trainyard.kubernetes.submission import Submission, launch_folder
from trainyard.launch.batch_job import run_in_job
from trainyard.launch.output import open_log
from trainyard.launch.start import check_and_prepare, queue_in_folder, refuse_a_sweeps_folder
from trainyard.launch.status import observe_in_job, refuse_if_queued
from trainyard.launch.supervisor import saved_step
from trainyard.plan import Plan
from trainyard.resolver.checker import Checker
from trainyard.resolver.render import report_text
from trainyard.runs.folder import QueuedJob, RunFolder
from trainyard.runs.lock import FolderLock
from trainyard.runs.pauses import has_paused
from trainyard.runs.signals import on_stop_signals


@dataclass(frozen=True, kw_only=True)
class Pod:
    submission: Submission
    job: QueuedJob
    team: int
    leader: Leader
    checker: Checker
    relay: Relay
    signals: list[int]

    @property
    def shared(self) -> Path:
        return launch_folder(self.submission.directory, self.submission.launch)

    @contextmanager
    def leaving_on_signals(self) -> Iterator[None]:
        """For work that has nothing to save, and may outlast the grace period."""
        with on_stop_signals(lambda _: sys.exit(EVICTED)):
            if self.signals:
                sys.exit(EVICTED)
            yield

    def forget_earlier_jobs(self) -> None:
        for other in self.shared.parent.iterdir():
            if other != self.shared:
                shutil.rmtree(other, ignore_errors=True)


def lead_run(pod: Pod) -> int:
    """Returns the pod's exit code."""
    run, begun = RunFolder(pod.submission.directory), pod.shared / "begun"
    if not begun.exists():  # or this pod replaces one
        with pod.leaving_on_signals():
            _fill_folder(pod, run)
        begun.touch()
    pod.relay.reporter = lambda: {"run": observe_in_job(run).to_json()}
    if not train_with_team(pod, run):
        return EVICTED
    status = run.read_status()
    if status["state"] == "failed":
        return Refused.exit_code if status.get("exit_code") == Refused.exit_code else 1
    return 0


def _fill_folder(pod: Pod, run: RunFolder) -> None:
    report = check_and_prepare(pod.checker, pod.submission.overrides)
    text = report_text(report, ["trainyard", "train"])
    if report.plan is None:
        raise Refused(f"The job's own check refused the config.\n\n{text.strip()}")
    pod.relay.say(text)
    refuse_a_sweeps_folder(run)
    with FolderLock(run.lock):
        if run.read_job() != pod.job:
            refuse_if_queued(run)
        pod.forget_earlier_jobs()
        queue_in_folder(report.plan, run)
        run.write_job(pod.job)


def train_with_team(pod: Pod, run: RunFolder) -> bool:
    """Makes attempts until the run has ended. Returns False if this pod has to leave before that."""
    plan, status = Plan.load(run.plan), run.read_status()
    if status["state"] == "stopped" and not (run.cancel_request.exists() or has_paused(plan, run, saved_step(run))):
        run.write_status("queued", restarts=status["restarts"])  # the pod before this one was evicted
    pod.relay.watch(run, plan, 0)
    with open_log(run.launcher_log) as log:
        while run.read_status()["state"] in ("queued", "running"):
            try:
                pod.leader.assemble(plan.config.cluster.nodes, lambda: bool(pod.signals) or run.cancel_request.exists())
            except RunFailed as error:
                run.write_status("failed", str(error), run.read_status()["restarts"])
                raise
            if pod.signals:
                # A pod cannot tell an eviction from the end of its job, which must leave the run stopped.
                if run.read_status()["state"] == "queued":
                    run.write_status("stopped", restarts=run.read_status()["restarts"])
                return False
            run_in_job(pod.leader, run, pod.signals, log)
        status = run.read_status()
        print(f"The run is {status['state']}.", status["error"] or "", file=log)
    return True
