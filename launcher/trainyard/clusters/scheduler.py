"""A cluster with a queue. Runs and sweeps reach the queue only through these classes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from trainyard.clusters import Cluster, Job
from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.registry import call_plugin, load_plugin
from trainyard.runs.folder import RunFolder

Phase = Literal["waiting", "running", "cancelled", "ended"]


@dataclass(frozen=True, kw_only=True)
class QueueEntry:
    """How a job stands. `phase` is for decisions, and the rest is shown in the scheduler's own words."""

    phase: Phase
    state: str
    reason: str = ""
    nodes: str = ""

    @property
    def has_ended(self) -> bool:
        return self.phase in ("cancelled", "ended")


class Queue(ABC):
    """What any scheduler tells of a job that a run folder names."""

    name: ClassVar[str]  # as in "Submitted Slurm job 7."

    @abstractmethod
    def look_up(self, jobs: Sequence[str]) -> Mapping[str, QueueEntry]:
        """Returns the entries by id, and leaves out the jobs that the queue has forgotten."""

    @abstractmethod
    def cancel(self, jobs: Sequence[str]) -> None:
        """Ends these jobs or arrays. One that has ended already is no error."""


class Allocation(Cluster, Protocol):
    """A job's own nodes, and its way back into the queue."""

    @property
    def name(self) -> str: ...

    def requeue(self) -> None: ...


class Scheduler(Queue):
    """A cluster plugin derives from this class to have its runs queued.

    A job runs `python -P -m trainyard.cli.batch_job FOLDER KIND` on its first node, where KIND is the plugin's
    name. A method raises Refused if the queue refuses or cannot be reached.
    """

    def goes_to_queue(self, plan: Plan) -> bool:
        """Says whether to submit. If not, the command calls `start` itself, for one run at a time."""
        return True

    @abstractmethod
    def describe(self, plan: Plan, shown: bool = False) -> str:
        """Returns what is submitted, less the folder. With `shown`, it holds no value from the environment."""

    @abstractmethod
    def submit(self, plan: Plan, folder: Path, log: Path) -> str:
        """Queues one run, whose output goes to `log`. Returns the job's id."""

    @abstractmethod
    def submit_array(
        self, plan: Plan, folder: Path, log: Path, points: Sequence[str], concurrency: int, after: str | None
    ) -> tuple[str, list[str]]:
        """Queues a job for each point of a sweep. Returns the array's id, and the jobs' ids in the same order.

        At most `concurrency` run at once, and none before the array `after` has ended.
        """

    def longest_array(self) -> int:
        """Returns how many points one array may hold."""
        return 1000

    @abstractmethod
    def own_point(self) -> str | None:
        """Returns the point that this job is to run, or None outside an array. A job calls it once."""

    @abstractmethod
    def start(self, plan: Plan, folder: RunFolder) -> AbstractContextManager[Job]:
        """Starts the agents on this job's nodes, as `Cluster.start` does."""

    @abstractmethod
    def requeue(self) -> None:
        """Puts this job back in the queue under the same id, unless the user has cancelled it."""


def load_queue(kind: str, wanted: type = Queue) -> Any:
    queue = call_plugin("clusters", kind, None)
    if not isinstance(queue, wanted):
        raise Refused(f"The cluster plugin {kind} has no queue. Derive its class from {__name__}.Scheduler.")
    return queue


def has_queue(plan: Plan) -> bool:
    cluster = plan.config.cluster
    if cluster.kind == "torchrun":  # starts nothing, and so has no plugin
        return False
    plugin = load_plugin("clusters", cluster.kind, cluster._target_)
    return isinstance(plugin, type) and issubclass(plugin, Scheduler)


def scheduler_for(plan: Plan) -> Scheduler | None:
    """Returns the scheduler that this run is submitted to, or None if the command starts the run itself."""
    if not has_queue(plan):
        return None
    cluster = plan.config.cluster
    scheduler: Scheduler = call_plugin("clusters", cluster.kind, cluster._target_)
    if not scheduler.goes_to_queue(plan):
        return None
    if cluster._target_:
        raise Refused(
            f"cluster._target_ names a scheduler, {cluster._target_}, which `status` and `cancel` must find by name. "
            "Register it in the entry-point group trainyard.clusters, and choose it with cluster.kind=NAME."
        )
    return scheduler
