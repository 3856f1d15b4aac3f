"""One handle on a run or a sweep, for `status`, `logs`, `cancel` and whoever follows it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TextIO

from trainyard.clusters.scheduler import Queue
from trainyard.config.sections.cluster import REMOTE_KIND
from trainyard.launch.status import RunStatus
from trainyard.registry import call_plugin
from trainyard.resolver.checker import Checker
from trainyard.resolver.report import Report
from trainyard.sweeps.points import SweepCheck
from trainyard.sweeps.results import SweepResult

Status = RunStatus | SweepResult


class Logs(ABC):
    poll_seconds: float

    @abstractmethod
    def tails(self, lines: int) -> dict[str, list[str]]:
        """Returns the last lines of each log that has any, by its name."""

    @abstractmethod
    def news(self) -> dict[str, str]:
        """Returns what each log has gained since the last call of either method."""

    def remark(self, has_lines: bool) -> str | None:
        """Says what the logs cannot."""
        return None


class JobHandle(ABC):
    directory: str

    @property
    def sees_folder(self) -> bool:
        """Says whether this machine does, and finds this very job's files there."""
        return True

    @cached_property
    def status(self) -> Status:
        """Is that of the last `refresh`."""
        return self.read_status()

    def refresh(self) -> None:
        """Raises Refused if the scheduler does not answer."""
        self.status = self.read_status()

    def seems_ended(self) -> bool:
        """A hint that costs the scheduler nothing."""
        return False

    @abstractmethod
    def read_status(self) -> Status: ...

    @abstractmethod
    def logs(self, rank: int | None) -> Logs: ...

    @abstractmethod
    def cancel(self, now: bool, before_waiting: Callable[[], None]) -> None:
        """Returns when nothing of it runs any more. Each run saves a checkpoint first, unless `now`."""


class RemoteScheduler(Queue):
    """A scheduler whose submitter need not see the folder. Its job checks the config again, and fills the folder."""

    @abstractmethod
    def try_run(self, report: Report) -> str | None:
        """Raises Refused if the scheduler would not start the run. Returns what kept it from being asked, if any."""

    @abstractmethod
    def submit_run(self, report: Report, checker: Checker, stream: TextIO) -> JobHandle: ...

    @abstractmethod
    def submit_sweep(self, check: SweepCheck, checker: Checker, stream: TextIO) -> JobHandle: ...

    @abstractmethod
    def describe_sweep(self, check: SweepCheck, checker: Checker) -> str:
        """Returns what would be submitted, less any value from the environment."""

    @abstractmethod
    def find(self, directory: str, context: str | None, namespace: str | None) -> JobHandle | None:
        """Returns the job of this folder, or None where the folder alone can tell how things stand."""

    @abstractmethod
    def forget(self, directory: str) -> None:
        """Is told that a launch of another kind has taken the folder."""

    @abstractmethod
    def work(self, signals: list[int]) -> int:
        """Runs on each node of a job, and returns its exit code."""


def remote_scheduler() -> RemoteScheduler:
    return call_plugin("clusters", REMOTE_KIND, None)
