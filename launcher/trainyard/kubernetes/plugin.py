"""The cluster plugin, through which the rest of Trainyard reaches this package."""

from collections.abc import Mapping, Sequence

from trainyard.clusters.scheduler import Phase, QueueEntry
from trainyard.jobs.handle import RemoteScheduler
from trainyard.kubernetes import submit
from trainyard.kubernetes.client import Client
from trainyard.kubernetes.handle import find_job
from trainyard.kubernetes.job_records import forget_job_record
from trainyard.kubernetes.job_status import job_status
from trainyard.kubernetes.pod.main import work
from trainyard.kubernetes.request import NAME

_PHASES: dict[str, Phase] = {"queued": "waiting", "running": "running", "finished": "ended", "failed": "ended"}


class KubernetesCluster(RemoteScheduler):
    name = NAME
    submit_run = staticmethod(submit.submit_run)
    submit_sweep = staticmethod(submit.submit_sweep)
    try_run = staticmethod(submit.try_run)
    describe_sweep = staticmethod(submit.describe_sweep)
    find = staticmethod(find_job)
    forget = staticmethod(forget_job_record)
    work = staticmethod(work)

    def look_up(self, jobs: Sequence[str]) -> Mapping[str, QueueEntry]:
        entries = {}
        for job in jobs:
            namespace, _, name = job.partition("/")
            kubectl = Client(namespace=namespace).kubectl
            found = kubectl.get("job", name) if kubectl.knows_a_cluster() else None
            if found:
                seen = job_status(kubectl, found)
                detail = seen.detail or ""
                nodes = detail.removeprefix("on ") if seen.state == "running" else ""
                entries[job] = QueueEntry(phase=_PHASES[seen.state], state=seen.state, reason=detail, nodes=nodes)
        return entries

    def cancel(self, jobs: Sequence[str]) -> None:
        if Client().is_set_up():
            for job in jobs:
                Client().remove(job, now=False)
