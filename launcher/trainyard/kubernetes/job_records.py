"""What this machine remembers of the jobs that it submitted for folders that it may not see."""

import hashlib
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from trainyard.runs.folder import RunFolder
from trainyard.storage import cache_root, read_json_if_intact, write_json


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    cluster: str  # the kind
    context: str | None
    namespace: str | None
    ending: dict[str, Any] | None = None  # how the job stood when `cancel` removed it


def plain_path(directory: str | Path) -> str:
    """Returns the one spelling of a folder by which its job is known. Links are left, as only the job can see them."""
    return os.path.normpath(RunFolder(directory).path)


def _path(directory: str | Path) -> Path:
    return cache_root() / "jobs" / f"{hashlib.sha256(os.fsencode(plain_path(directory))).hexdigest()[:24]}.json"


def write_job_record(directory: str | Path, record: JobRecord) -> None:
    _path(directory).parent.mkdir(parents=True, exist_ok=True)
    write_json(_path(directory), asdict(record))


def read_job_record(directory: str | Path) -> JobRecord | None:
    stored = read_json_if_intact(_path(directory))
    return JobRecord(**stored) if stored else None


def forget_job_record(directory: str | Path) -> None:
    if read_job_record(directory):
        _path(directory).unlink(missing_ok=True)
