"""A job whose folder this machine sees: one of its own processes, or one in a queue."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainyard.errors import Refused
from trainyard.jobs.handle import JobHandle, Logs, Status, remote_scheduler
from trainyard.launch.cancel import cancel_runs
from trainyard.launch.display import progress_line
from trainyard.launch.status import observe, open_run
from trainyard.plan import Plan
from trainyard.redaction import redact
from trainyard.runs.failures import last_lines
from trainyard.runs.folder import UNDER_WAY, RunFolder, holds_sweep
from trainyard.runs.journal import Tail, latest_records, size_of
from trainyard.storage import read_json_if_intact
from trainyard.sweeps.folder import SweepFolder
from trainyard.sweeps.results import collect, is_under_way


def open_job(directory: str, context: str | None = None, namespace: str | None = None) -> JobHandle:
    return remote_scheduler().find(directory, context, namespace) or FolderJob(directory)


class FolderJob(JobHandle):
    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.sweep = SweepFolder(directory) if holds_sweep(directory) else None
        self.runs = self.sweep.point_folders() if self.sweep else [open_run(directory)]

    def read_status(self) -> Status:
        return collect(self.sweep) if self.sweep else observe(self.runs)[0]

    def seems_ended(self) -> bool:
        return not self.sweep and self.runs[0].read_status().get("state") not in UNDER_WAY

    def logs(self, rank: int | None) -> Logs:
        for run in self.runs:
            with suppress(Refused):  # this notes the variables that it reads, whose values a traceback may hold
                Plan.load(run.plan)
        if rank is not None:
            return _FolderLogs(lambda: [run.rank_log(rank) for run in self.runs])
        if self.sweep or self.runs[0].job.exists() or self.runs[0].launcher_log.exists():
            return _FolderLogs(self._all_logs)
        return _WithProgress(self._all_logs, self.runs[0])

    def _all_logs(self) -> list[Path]:
        if self.sweep:
            clusters = {job.cluster for job in map(RunFolder.read_job, self.runs) if job}
            return [*map(self.sweep.job_log, sorted(clusters)), *(run.launcher_log for run in self.runs)]
        (run,) = self.runs
        return [*(log for kind in ("start", "agent", "rank") for log in _in_order(run.logs, kind)), run.launcher_log]

    def cancel(self, now: bool, before_waiting: Callable[[], None]) -> None:
        try:
            if not self.sweep:
                cancel_runs(self.runs, now, before_waiting)
            while self.sweep and is_under_way(self.sweep):
                self.sweep.cancel_request.touch()
                cancel_runs(self.runs, now, before_waiting)
                time.sleep(0.2)
        except OSError as error:
            raise Refused(f"{self.directory} cannot be told to stop: {error.strerror}. Signal its launcher.") from error
        self.refresh()


def _in_order(logs: Path, kind: str) -> list[Path]:
    found = (log for log in logs.glob(f"{kind}-*.log") if re.fullmatch(rf"{kind}-\d+", log.stem))
    return sorted(found, key=lambda log: (len(log.name), log.name))


class _FolderLogs(Logs):
    poll_seconds = 0.5

    def __init__(self, files: Callable[[], list[Path]]) -> None:
        self.files, self.shown = files, dict[Path, int]()

    def tails(self, lines: int) -> dict[str, list[str]]:
        self.shown = {log: size_of(log) for log in self.files()}
        return {str(log): list(map(redact, last_lines(log, lines))) for log, size in self.shown.items() if size}

    def news(self) -> dict[str, str]:
        gained = {}
        for log in self.files():
            size, shown = size_of(log), self.shown.get(log, 0)
            if size != shown:
                with log.open("rb") as file:
                    file.seek(shown if size > shown else 0)
                    gained[str(log)], self.shown[log] = redact(file.read().decode(errors="replace")), file.tell()
        return gained


class _WithProgress(_FolderLogs):
    """For a run whose progress went to a terminal, and to no log."""

    def __init__(self, files: Callable[[], list[Path]], run: RunFolder) -> None:
        super().__init__(files)
        self.metrics, self.steps = Tail(run.metrics), (read_json_if_intact(run.plan) or {}).get("steps", 0)

    def tails(self, lines: int) -> dict[str, list[str]]:
        self.metrics.offset = size_of(self.metrics.path)
        progress = [progress_line(record, self.steps) for record in latest_records(self.metrics.path, lines)]
        return super().tails(lines) | ({"progress": progress} if progress else {})

    def news(self) -> dict[str, str]:
        self.metrics.offset = min(self.metrics.offset, size_of(self.metrics.path))  # a resume cuts it back
        progress = "".join(f"{progress_line(record, self.steps)}\n" for record in self.metrics.read())
        return super().news() | ({"progress": progress} if progress else {})
