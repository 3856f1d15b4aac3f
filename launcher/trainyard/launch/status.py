"""How a run stands, for any process on any machine that sees its folder."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise, zip_longest
from pathlib import Path
from statistics import median
from typing import Any

from trainyard.clusters.jobs import job_title, look_up_jobs
from trainyard.clusters.scheduler import QueueEntry
from trainyard.errors import Refused
from trainyard.runs.folder import UNDER_WAY, QueuedJob, RunFolder, State
from trainyard.runs.journal import Record, last_with, latest_records
from trainyard.runs.lock import FolderLock
from trainyard.storage import read_json_if_intact

RECENT_STEPS = 9


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    dir: Path
    state: State
    step: int
    steps: int | None
    loss: float | None
    restarts: int
    job: str | None
    detail: str | None  # where it runs, or why it waits
    error: str | None
    exit_code: int
    eval_loss: float | None = None  # the latest
    eval_step: int | None = None
    tokens_per_second: float | None = None  # of the latest steps
    seconds_left: float | None = None

    @property
    def under_way(self) -> bool:
        return self.state in UNDER_WAY

    def to_json(self) -> dict[str, Any]:
        return {**asdict(self), "dir": str(self.dir)}


def open_run(directory: str | Path) -> RunFolder:
    folder = RunFolder(directory)
    if not read_json_if_intact(folder.plan):
        raise Refused(f"{directory} holds no run or sweep. Name the folder that was printed when it started.")
    return folder


def observe(
    folders: Sequence[RunFolder], are_tended: bool = False, plans: Sequence[Mapping[str, Any]] = ()
) -> list[RunStatus]:
    """Asks the scheduler once, and only about the runs that their folders call unfinished.

    `are_tended` says that a live process will go on with those that have neither a job nor an owner.
    `plans` are the stored ones, if the caller has read them.
    """
    queue = look_up_jobs(filter(_is_unfinished, folders))
    pairs = zip_longest(folders, plans)
    return [_observe(folder, queue, are_tended and not folder.job.exists(), plan) for folder, plan in pairs]


def observe_in_job(folder: RunFolder) -> RunStatus:
    """Reads the folder alone, for a caller that knows how its job stands."""
    return _observe(folder, {}, is_tended=True)


def _is_unfinished(folder: RunFolder) -> bool:
    return folder.read_status().get("state") in UNDER_WAY


def _observe(folder: RunFolder, queue: Mapping[QueuedJob, QueueEntry], is_tended: bool, plan: Any = None) -> RunStatus:
    # The status is read last: an owner writes it before it leaves the lock or the queue.
    job, owner = folder.read_job(), FolderLock(folder.lock).owner(wait=False)
    recorded = folder.read_status()
    state, error, detail = recorded.get("state", "prepared"), recorded.get("error"), None
    if state in UNDER_WAY:
        entry = queue.get(job) if job else None
        if entry and entry.phase == "running":
            state, detail = "running", f"on {entry.nodes}"
        elif entry and entry.phase == "waiting":
            state, detail = "queued", f"{entry.state} ({entry.reason})"
        elif owner and not entry:
            detail = f"process {owner['pid']} on {owner['host']}"
        elif folder.cancel_request.exists() or (entry and entry.phase == "cancelled"):
            state = "stopped"
        elif is_tended:
            state = "queued"
        else:
            state, error = "failed", _explain_silence(folder, job, entry)
    recent, plan = latest_records(folder.metrics, RECENT_STEPS), plan or read_json_if_intact(folder.plan) or {}
    last, data = recent[-1] if recent else {}, plan.get("data")
    evaluated = (last_with(folder.metrics, "eval_loss") if not data or data.get("held_out_samples") else None) or {}
    pace = _pace(recent)
    return RunStatus(
        dir=folder.path,
        state=state,
        step=last.get("step", 0),
        steps=plan.get("steps"),
        loss=last.get("loss"),
        restarts=recorded.get("restarts", 0),
        job=job.id if job else None,
        detail=detail,
        error=error,
        exit_code=recorded.get("exit_code", 1) if error else 0,
        eval_loss=evaluated.get("eval_loss"),
        eval_step=evaluated.get("step"),
        tokens_per_second=_median_of("tokens_per_second", recent),
        seconds_left=pace * (plan["steps"] - last["step"])
        if pace and "steps" in plan and state != "finished"
        else None,
    )


def _median_of(field: str, records: Sequence[Record]) -> float | None:
    values = [record[field] for record in records if record.get(field) is not None]
    return median(values) if values else None


def _pace(records: Sequence[Record]) -> float | None:
    """Returns the seconds from one step's end to the next one's."""
    times = [record["time"] for record in records if "time" in record]
    return median(end - start for start, end in pairwise(times)) if times[1:] else _median_of("step_seconds", records)


def _explain_silence(folder: RunFolder, job: QueuedJob | None, entry: QueueEntry | None) -> str:
    full_disk = folder.full_disk_error() if folder.spare_status.exists() else None
    if full_disk:  # a disk that copies on write does not even take the spare status
        return full_disk
    again = "The same command again resumes it."
    if job is None:
        return f"Its launcher was killed. {again}"
    ended = f"{job_title(job)} ended" + (f" as {entry.state} on {entry.nodes or 'no node'}" if entry else "")
    if folder.start.exists():
        return f"{ended} before the run did. {again}"
    return (
        f"{ended} before the run began. Its first node must see {folder.path}, and cluster.setup and "
        "cluster.python must work there. `trainyard logs` shows what it said."
    )


def refuse_if_queued(folder: RunFolder) -> None:
    """Refuses a folder whose job is still in the queue. One that waits there holds no lock yet."""
    job = folder.read_job() if _is_unfinished(folder) else None
    if job is None:
        return
    entry = look_up_jobs([folder]).get(job)
    if entry and not entry.has_ended:
        raise in_use(folder.path, job)


def in_use(path: Path, job: QueuedJob) -> Refused:
    return Refused(
        f"{path} is in use by {job_title(job)}. "
        "Wait for it, stop it with `trainyard cancel`, or name another folder in run.dir."
    )
