"""How a Job stands, from its conditions, its pods and their events."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal

from trainyard.errors import Refused
from trainyard.kubernetes.kubectl import Kubectl
from trainyard.kubernetes.manifest import CONTAINER, JOB_LABEL, Object
from trainyard.kubernetes.request import EVICTED

INDEX = "batch.kubernetes.io/job-completion-index"
MOST_NAMED_NODES = 8
OVERDUE_SECONDS = 60  # past its grace period, by when any kubelet would have ended a pod


@dataclass(frozen=True, kw_only=True)
class JobStatus:
    """How a job stands, as far as its scheduler knows."""

    job: str
    launch: str
    is_sweep: bool
    state: Literal["queued", "running", "finished", "failed"]
    detail: str | None = None  # where it runs, why it waits, or why it failed
    exit_code: int = 0
    logs: list[str] = field(default_factory=list)  # their names, oldest first
    leaders: list[str] = field(default_factory=list)  # of those, the newest of each team's first node

    @property
    def under_way(self) -> bool:
        return self.state in ("queued", "running")


def job_status(kubectl: Kubectl, job: Object) -> JobStatus:
    metadata, notes = job["metadata"], job["metadata"].get("annotations", {})
    pods = kubectl.select("pods", f"--selector={JOB_LABEL}={metadata['name']}")
    pods.sort(key=lambda pod: (pod["metadata"]["creationTimestamp"], _index(pod)))
    lost, pods = list(filter(on_lost_node, pods)), [pod for pod in pods if not on_lost_node(pod)]
    begun = [pod for pod in pods if pod["status"].get("phase") != "Pending"]
    nodes = int(notes.get("trainyard/nodes", 1))
    leaders = {_index(pod): pod["metadata"]["name"] for pod in begun if _index(pod) % nodes == 0}
    seen = JobStatus(
        job=f"{metadata['namespace']}/{metadata['name']}",
        launch=notes.get("trainyard/launch", ""),
        is_sweep=notes.get("trainyard/kind") == "sweep",
        state="queued",
        logs=[pod["metadata"]["name"] for pod in begun],
        leaders=list(leaders.values()),
    )
    conditions = _conditions(job, "True")
    if "deletionTimestamp" in metadata:
        return replace(seen, state="running", detail="being cancelled")
    if "Complete" in conditions:
        return replace(seen, state="finished")
    if "Failed" in conditions:
        detail, exit_code = _failure(conditions["Failed"], pods)
        return replace(seen, state="failed", detail=detail, exit_code=exit_code)
    if lost and not any(pod["status"].get("phase") in ("Pending", "Running") for pod in pods):
        # Kubernetes neither replaces such a pod nor ends its Job, until somebody removes the node.
        silent = f"Node {lost[0]['spec']['nodeName']} does not answer, and pod {_index(lost[0])} has not been replaced"
        if "FailureTarget" in conditions or _seconds_deleted(lost[0]) > int(notes.get("trainyard/pod-wait", 0)):
            error = f"{silent}. No other pod is running. The same command again resumes on other nodes."
            return replace(seen, state="failed", detail=error, exit_code=1)
        return replace(seen, detail=f"{silent} yet")
    if job["spec"].get("suspend"):
        return replace(seen, detail="suspended, as a queue such as Kueue has not admitted it")
    running = [pod for pod in pods if pod["status"].get("phase") == "Running"]
    waiting = _why_waiting(kubectl, job, pods, len(running))
    if lost:
        waiting = f"pod {_index(lost[0])} is on node {lost[0]['spec']['nodeName']}, which does not answer"
    if not running or (waiting and len(running) < nodes):
        return replace(seen, detail=waiting) if waiting else replace(seen, state="running")
    names = sorted({pod["spec"]["nodeName"] for pod in running})
    where = ", ".join(names) if len(names) <= MOST_NAMED_NODES else f"{len(names)} nodes"
    return replace(seen, state="running", detail="; ".join(filter(None, (f"on {where}", waiting))))


def on_lost_node(pod: Object) -> bool:
    """Says whether a pod is being deleted, and has no kubelet to do it."""
    if "deletionTimestamp" not in pod["metadata"] or pod["status"].get("phase") not in ("Pending", "Running"):
        return False
    is_unready = "Ready" in _conditions(pod, "False") and bool(_container_state(pod, "running"))
    overdue = _seconds_deleted(pod) - pod["metadata"].get("deletionGracePeriodSeconds", 0)
    return "nodeName" in pod["spec"] and (is_unready or overdue > OVERDUE_SECONDS)


def _seconds_deleted(pod: Object) -> float:
    """The stamp is that of the grace period's end."""
    end = datetime.fromisoformat(pod["metadata"]["deletionTimestamp"]).timestamp()
    return time.time() - end + pod["metadata"].get("deletionGracePeriodSeconds", 0)


def _index(pod: Object) -> int:
    return int(pod["metadata"].get("annotations", {}).get(INDEX, 0))


def _conditions(item: Object, status: str) -> dict[str, Object]:
    return {entry["type"]: entry for entry in item.get("status", {}).get("conditions", []) if entry["status"] == status}


def _container_state(pod: Object, kind: str) -> Object:
    statuses = (entry for entry in pod["status"].get("containerStatuses", []) if entry["name"] == CONTAINER)
    return next((entry.get("state", {}).get(kind, {}) for entry in statuses), {})


def _why_waiting(kubectl: Kubectl, job: Object, pods: Sequence[Object], running: int) -> str | None:
    pending = [pod for pod in pods if pod["status"].get("phase") == "Pending"]
    if pending:
        pod = pending[0]
        unscheduled, waiting = _conditions(pod, "False").get("PodScheduled", {}), _container_state(pod, "waiting")
        reason = _said(unscheduled) or (waiting.get("message") and _said(waiting)) or _last_warning(kubectl, pod)
        others = f" and {len(pending) - 1} more are" if len(pending) > 1 else " is"
        return f"pod {_index(pod)}{others} pending" + (f": {reason}" if reason else "")
    succeeded = sum(pod["status"].get("phase") == "Succeeded" for pod in pods)
    if running + succeeded < job["spec"]["completions"] and "FailureTarget" not in _conditions(job, "True"):
        return _last_warning(kubectl, job) or "waiting for Kubernetes to create a pod"
    return None


def _said(entry: Object) -> str:
    return ": ".join(filter(None, (entry.get("reason"), entry.get("message"))))


def _last_warning(kubectl: Kubectl, item: Object) -> str | None:
    """Only events tell of a quota that is used up, or of a volume that cannot be mounted."""
    with suppress(Refused):  # not every user may read them
        events = kubectl.select("events", f"--field-selector=type=Warning,involvedObject.uid={item['metadata']['uid']}")
        if events:
            return _said(max(events, key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or ""))
    return None


def _failure(condition: Object, pods: Sequence[Object]) -> tuple[str, int]:
    ends = [(pod, _container_state(pod, "terminated")) for pod in reversed(pods)]
    for pod, end in ends:
        code = end.get("exitCode", 0)
        if code not in (0, EVICTED):
            how = f"Pod {pod['metadata']['name']} ended with exit code {code} ({end.get('reason') or 'Error'})."
            if end.get("reason") == "OOMKilled":
                advice = "Raise cluster.memory_gib."
            else:
                advice = (end.get("message") or "").strip() or "`trainyard logs` shows what it said."
            return f"{how} {advice}", Refused.exit_code if code == Refused.exit_code else 1
    return f"The Job failed. {_said(condition)}", 1
