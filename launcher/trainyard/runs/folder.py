"""Where each file of a run lives, and how a run ended."""

import os
import secrets
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from trainyard.errors import Refused
from trainyard.redaction import redact
from trainyard.storage import NO_ROOM, is_url, lack_of_room, read_json_if_intact, write_json, write_json_through

DEFAULT_PARENT = "runs"
State = Literal["prepared", "queued", "running", "finished", "stopped", "failed"]
UNDER_WAY = ("queued", "running")
SWEEP_FILE = "sweep.json"
SPARE_STATUS_BYTES = 1 << 14


def unique_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"


def holds_sweep(directory: str | Path) -> bool:
    return (RunFolder(directory).path / SWEEP_FILE).is_file()


@dataclass(frozen=True, kw_only=True)
class RunResult:
    dir: Path
    state: State
    step: int = 0
    loss: float | None = None
    error: str | None = None
    exit_code: int = 0
    job: str | None = None  # the scheduler's id for it

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.exit_code == 0, **asdict(self), "dir": str(self.dir)}


@dataclass(frozen=True)
class QueuedJob:
    cluster: str  # the kind, which is the scheduler plugin's name
    id: str


def _inside(name: str) -> "cached_property[Path]":
    """A list of a thousand runs needs few of each one's paths."""
    return cached_property(lambda folder: folder.path / name)


class RunFolder:
    plan = _inside("plan.json")
    config = _inside("config.yaml")
    environment = _inside("environment.json")
    status = _inside("status.json")
    spare_status = _inside(".status")  # holds room for the last status, should the disk fill
    metrics = _inside("metrics.jsonl")
    checkpoints = _inside("checkpoints")
    basis = _inside("basis")
    completions = _inside("completions")
    served = _inside(".served")  # weights on their way to rollout.server
    mirrors = _inside(".stores")  # of the store in train.init_from
    logs = _inside("logs")
    events = _inside("logs/events.jsonl")
    start = _inside("logs/start.json")
    spikes = _inside("logs/spikes.jsonl")
    report = _inside("report.html")
    stalls = _inside("logs/stalls.json")
    submitted = _inside("submitted.json")
    job = _inside("job.json")
    batch_script = _inside("job.sbatch")
    launcher_log = _inside("logs/launcher.log")
    lock = _inside(".lock")
    stop_request = _inside(".stop")  # ends this attempt, with a checkpoint
    cancel_request = _inside(".cancel")  # and no other attempt follows

    def __init__(self, path: str | Path) -> None:
        if is_url(path):
            raise Refused(
                f"{path} is a URL, and a folder is needed here. A run saves to a bucket with checkpoint.store."
            )
        self.path = Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 - Path raises for an unknown user

    def rank_log(self, rank: int) -> Path:
        return self.logs / f"rank-{rank}.log"

    def agent_log(self, node: int) -> Path:
        return self.logs / f"agent-{node}.log"

    def start_log(self, node: int) -> Path:
        """Names the log of what ssh, srun or Python said before the agent had its own."""
        return self.logs / f"start-{node}.log"

    def foreign_files(self) -> list[str]:
        """Lists the user's files that a run here would overwrite."""
        if self.lock.is_dir() or "learning" in (read_json_if_intact(self.plan) or {}):
            return []
        ours = (self.plan, self.config, self.environment, self.status, self.metrics, self.checkpoints, self.basis)
        return [path.name for path in (*ours, self.submitted, self.job, self.batch_script) if path.exists()]

    def write_status(self, state: State, error: str | None = None, restarts: int = 0, exit_code: int = 1) -> State:
        failure = {"error": redact(error), "exit_code": exit_code} if error else {"error": None}
        status = {"state": state, **failure, "restarts": restarts, "time": time.time()}
        try:
            write_json(self.status, status)
        except OSError as refusal:
            if refusal.errno not in NO_ROOM or state == "running" or not self.spare_status.exists():
                raise
            write_json_through(self.spare_status, self.status, status)
        with suppress(OSError):
            if state == "running":
                self.spare_status.write_bytes(secrets.token_bytes(SPARE_STATUS_BYTES))
            else:
                self.spare_status.unlink(missing_ok=True)
        return state

    def full_disk_error(self) -> str | None:
        """Returns the error of a run whose disk is full, if it is."""
        cause = lack_of_room(self.path)
        if cause is None:
            return None
        return (
            f"The disk of {self.path} is full ({cause}), so the logs may lack their end. Its checkpoints are intact. "
            "Free some space, then run the same command again."
        )

    def write_job(self, job: QueuedJob) -> None:
        write_json(self.job, asdict(job))

    def read_job(self) -> QueuedJob | None:
        stored = read_json_if_intact(self.job) or {}
        if "cluster" not in stored or "id" not in stored:
            return None
        return QueuedJob(stored["cluster"], stored["id"])

    def read_status(self) -> dict[str, Any]:
        return read_json_if_intact(self.status) or {}
