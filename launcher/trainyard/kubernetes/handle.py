"""Observes and cancels a job through the API alone, as this machine may not see its folder."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainyard.config.sections.cluster import REMOTE_KIND
from trainyard.errors import Refused
from trainyard.jobs.handle import JobHandle, Logs, Status
from trainyard.jobs.in_folder import FolderJob
from trainyard.kubernetes.client import Client
from trainyard.kubernetes.job_records import JobRecord, plain_path, read_job_record, write_job_record
from trainyard.kubernetes.job_status import JobStatus
from trainyard.kubernetes.relay import REPORT_MARK, Report, rank_mark, reports_among
from trainyard.kubernetes.request import NAME
from trainyard.kubernetes.submission import launch_folder
from trainyard.launch.status import RunStatus, observe_in_job
from trainyard.launch.supervisor import CANCEL_NOW
from trainyard.runs.folder import UNDER_WAY, RunFolder, holds_sweep
from trainyard.storage import read_json_if_intact, write_atomically
from trainyard.sweeps.folder import SweepFolder
from trainyard.sweeps.results import PointResult, SweepResult, collect

SEARCHED_LINES = 10_000  # of a log's end, for those of one rank
REPORT_LINES = 500  # of a log's end, in which to look for a report


@dataclass
class KubernetesJob(JobHandle):
    directory: str
    record: JobRecord
    client: Client
    seen: JobStatus
    report: Report  # the newest of its pods', if any could be read
    is_gone: bool = False

    @property
    def is_visible(self) -> bool:
        """Says whether this machine sees the very folder that the job works in."""
        return launch_folder(self.directory, self.seen.launch).is_dir()

    @property
    def sees_folder(self) -> bool:
        return (launch_folder(self.directory, self.seen.launch) / "begun").exists()

    @property
    def error(self) -> str | None:
        if self.seen.state != "failed":
            return None
        own = self.report.get("error") or self.report.get("run", {}).get("error")
        return own or "\n".join(line for line in (self.seen.detail or "").splitlines() if REPORT_MARK not in line)

    def refresh(self) -> None:
        seen = self.client.find(self.directory)
        if seen is None or seen.launch != self.seen.launch:
            self.is_gone = True
        else:
            self.seen = seen
        self.read_report()
        super().refresh()

    def read_report(self) -> None:
        reports = [self.report]
        if self.is_visible:
            files = launch_folder(self.directory, self.seen.launch).glob("report-*.json")
            reports += [read_json_if_intact(file) or {} for file in files]
        elif not self.is_gone:
            for name in self.seen.leaders:
                with suppress(Refused):  # its node may be gone
                    reports += reports_among(line for _, line in self.client.read_log(name, REPORT_LINES))
        self.report = max(reports, key=lambda report: ("error" in report, report.get("time", 0)))

    @property
    def under_way(self) -> bool:
        return self.seen.under_way and not self.is_gone

    def read_status(self) -> Status:
        return _sweep_result(self) if self.seen.is_sweep else self._run_status()

    def logs(self, rank: int | None) -> Logs:
        return FolderJob(self.directory).logs(rank) if self.sees_folder else _PodLogs(self, rank)

    def _run_status(self) -> RunStatus:
        """The scheduler says whether the run is under way, and the folder or a report how far it has come."""
        known: dict[str, Any] = self.report.get("run", {})
        if self.sees_folder:
            known = observe_in_job(RunFolder(self.directory)).to_json()
        state = self.seen.state
        if not self.under_way and state != "failed":
            state = known.get("state", state)
        return RunStatus(
            dir=Path(self.directory),
            state="stopped" if not self.under_way and state in UNDER_WAY else state,
            step=known.get("step", 0),
            steps=known.get("steps"),
            loss=known.get("loss"),
            restarts=known.get("restarts", 0),
            job=self.seen.job,
            detail=self.seen.detail if self.under_way else None,
            error=self.error,
            exit_code=self.seen.exit_code,
            **{name: known.get(name) for name in ("eval_loss", "eval_step", "tokens_per_second", "seconds_left")},
        )

    def cancel(self, now: bool, before_waiting: Callable[[], None]) -> None:
        if self.is_gone:
            return
        if self.under_way and self.sees_folder:
            folder = RunFolder(self.directory)
            points = [RunFolder(path) for path in folder.path.glob("points/*")] if self.seen.is_sweep else []
            with suppress(OSError):  # the volume may be mounted read-only here
                for run in (folder, *(point for point in points if point.read_status().get("state") in UNDER_WAY)):
                    write_atomically(run.cancel_request, CANCEL_NOW if now else "")
        self.client.remove(self.seen.job, now)
        if self.seen.state == "running":
            before_waiting()
        before = self.seen
        while not self.is_gone:
            time.sleep(0.3)
            self.client.remove_lost_pods(before.job)
            self.refresh()
        self.seen = replace(before, logs=[], leaders=[])
        self.status = self.read_status()
        with suppress(OSError):
            write_job_record(
                self.directory, replace(self.record, ending={"seen": vars(self.seen), "report": self.report})
            )


def find_job(directory: str, context: str | None = None, namespace: str | None = None) -> KubernetesJob | None:
    """Returns the remote job of this folder, or None where the folder alone can tell how things stand."""
    folder, path = RunFolder(directory), plain_path(directory)
    is_here, known = folder.plan.exists() or holds_sweep(directory), read_job_record(path)
    named = folder.read_job()
    if named and named.cluster == REMOTE_KIND:
        record = known or JobRecord(cluster=REMOTE_KIND, context=None, namespace=named.id.partition("/")[0])
    elif known or context or namespace or (not is_here and Path(directory).is_absolute()):
        record = known or JobRecord(cluster=REMOTE_KIND, context=None, namespace=None)
    else:
        return None
    record = replace(record, context=context or record.context, namespace=namespace or record.namespace)
    is_expected = bool(known or context or namespace)
    client, seen = Client(record.context, record.namespace), None
    try:
        if not client.is_set_up():
            raise Refused(f"{directory} is a job of {NAME}, and kubectl is missing or has no context.")
        seen = client.find(path, in_haste=not is_expected)
    except Refused:
        if is_expected and not (record.ending or folder.read_status().get("state") == "finished"):
            raise
    if seen:
        job = KubernetesJob(path, record, client, seen, {})
        job.read_report()
        return job
    if record.ending and not is_here:
        return KubernetesJob(path, record, client, JobStatus(**record.ending["seen"]), record.ending["report"], True)
    if is_expected and not is_here:
        raise Refused(
            f"{NAME} has no job for {directory}, and this machine does not see that folder. A job is "
            "deleted a week after its end. Ask from a machine that mounts the volume, or submit it again."
        )
    return None


def _sweep_result(job: KubernetesJob) -> SweepResult:
    """The scheduler says whether the sweep is under way, and the folder or a report how its points stand."""
    result = collect(SweepFolder(job.directory)) if job.sees_folder else _reported(job)
    # Once a team's pod is gone, its point waits for the next pod or is stopped.
    was, now = (("not begun",), "queued") if job.under_way else (UNDER_WAY, "stopped")
    points = [replace(point, state=now) if point.state in was else point for point in result.points]
    waiting = job.seen.detail if job.under_way and not (job.seen.detail or "").startswith("on ") else None
    if not points and not job.under_way and not job.error:
        waiting = "No log of its pods can be read. The results are in the sweep's folder."
    return replace(
        result,
        points=points,
        under_way=job.under_way,
        job=job.seen.job,
        detail=job.seen.detail if job.under_way else waiting,
        error=job.error,
        job_state="stopped" if job.is_gone and job.seen.under_way else job.seen.state,
    )


def _reported(job: KubernetesJob) -> SweepResult:
    known = job.report.get("sweep", {})
    return SweepResult(
        dir=Path(job.directory),
        metric=known.get("metric", ""),
        goal=known.get("goal", ""),
        points=[PointResult(**point | {"dir": Path(point["dir"])}) for point in known.get("points", [])],
        best_command=known.get("best_command"),
        group_commands=known.get("group_commands", {}),
        remark=known.get("remark"),
        under_way=job.under_way,
    )


class _PodLogs(Logs):
    poll_seconds = 2

    def __init__(self, job: KubernetesJob, rank: int | None) -> None:
        self.job, self.mark = job, "" if rank is None else rank_mark(rank)
        self.stamps: dict[str, str] = {}  # of the last line that was read from each log

    def tails(self, lines: int) -> dict[str, list[str]]:
        read = {name: self._read(name, max(SEARCHED_LINES, lines)) for name in self.job.seen.logs}
        return {name: found[-lines:] for name, found in read.items() if found}

    def news(self) -> dict[str, str]:
        read = {name: self._read(name, SEARCHED_LINES) for name in ([] if self.job.is_gone else self.job.seen.logs)}
        return {name: "\n".join([*found, ""]) for name, found in read.items() if found}

    def remark(self, has_lines: bool) -> str | None:
        if self.job.error:
            return f"The job failed: {self.job.error}"
        if self.job.is_gone and not has_lines:
            return f"The job's pods are gone. Its logs are on the volume, in {self.job.directory}"
        return None

    def _read(self, name: str, lines: int) -> list[str]:
        is_first = name not in self.stamps
        try:
            stamped = self.job.client.read_log(name, lines, self.stamps.setdefault(name, ""))
        except Refused as error:
            return [f"This log cannot be read. {error}"] if is_first else []
        if stamped:
            self.stamps[name] = stamped[-1][0]
        wanted = (line for _, line in stamped if line.startswith(self.mark) and not line.startswith(REPORT_MARK))
        return [line.removeprefix(self.mark) for line in wanted]
