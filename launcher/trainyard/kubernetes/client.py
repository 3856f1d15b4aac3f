"""A run or a sweep as one Indexed Job. Its pods share a claim, and need neither an operator nor the API."""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from trainyard.errors import Refused
from trainyard.kubernetes.admission import admitted
from trainyard.kubernetes.job_status import JobStatus, job_status, on_lost_node
from trainyard.kubernetes.kubectl import Kubectl
from trainyard.kubernetes.manifest import CONTAINER, JOB_LABEL, companions, job_name, job_object
from trainyard.kubernetes.request import NAME, Request
from trainyard.kubernetes.submission import Submission

REPLACE_SECONDS = 60
HASTY_SECONDS = 15


class Client:
    """Speaks to one place of one cluster. A job's id is NAMESPACE/NAME."""

    def __init__(self, context: str | None = None, namespace: str | None = None) -> None:
        self.context, self.namespace = context, namespace

    @property
    def kubectl(self) -> Kubectl:
        return Kubectl(self.context, self.namespace)

    def is_set_up(self) -> bool:
        return self.kubectl.knows_a_cluster()

    def submit(self, request: Request, submission: Submission, warn: Callable[[str], None]) -> str:
        """Returns the job's id, and settles `context` and `namespace`. An ended job of the same folder is replaced."""
        if not self.is_set_up():
            raise Refused(
                "Submitting needs kubectl on PATH, and a kubeconfig with a context. "
                "Choose one with `kubectl config use-context`, KUBECONFIG or cluster.context."
            )
        self.context = self.kubectl.current_context()
        name, earlier = job_name(request.directory), self.find(request.directory)
        if earlier and earlier.under_way:
            raise Refused(
                f"{request.directory} is in use by {NAME} job {earlier.job}. "
                "Wait for it, stop it with `trainyard cancel`, or name another folder in run.dir."
            )
        submission.encode()  # which refuses one that is too long
        request = admitted(self.kubectl, request, f"{name}-new", warn)
        if earlier:
            self._make_way(earlier.job, request.directory)
        created = json.loads(self.kubectl.create([job_object(request, name, submission)], "--output=json"))["metadata"]
        self.namespace = created["namespace"]
        job = f"{self.namespace}/{name}"
        # As the Job owns the others, they go with it whoever deletes it.
        owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": created["uid"]}
        owned = companions(request, name, os.environ.__getitem__)
        for companion in owned:
            companion["metadata"]["ownerReferences"] = [owner]
        try:
            self.kubectl.create(owned)
        except Refused:
            self.remove(job, now=True)
            raise
        return job

    def _make_way(self, job: str, directory: str) -> None:
        self.remove(job, now=True)
        deadline = time.monotonic() + REPLACE_SECONDS
        while self.kubectl.get("job", job_name(directory)):
            if time.monotonic() > deadline:
                raise Refused(f"The ended job {job} is still being deleted. Run the command again when it is gone.")
            time.sleep(0.3)
            self.remove_lost_pods(job)

    def find(self, directory: str, in_haste: bool = False) -> JobStatus | None:
        """`in_haste` is for a folder that may have no job."""
        kubectl = replace(self.kubectl, seconds=HASTY_SECONDS) if in_haste else self.kubectl
        job = kubectl.get("job", job_name(directory))
        return job_status(self.kubectl, job) if job else None

    def read_log(self, name: str, lines: int, after: str = "") -> list[tuple[str, str]]:
        """Returns a log's last lines, or all those that follow the stamp `after`, each with its own stamp."""
        part = f"--since-time={after}" if after else f"--tail={lines}"
        text = self.kubectl.run("logs", name, f"--container={CONTAINER}", "--timestamps", part)
        stamped = (line.partition(" ") for line in text.split("\n") if line)
        return [(stamp, line) for stamp, _, line in stamped if stamp > after]  # the server rounds down to a second

    def remove(self, job: str, now: bool) -> None:
        """Begins to remove all that belongs to the job. Its pods get time to save, unless `now`."""
        namespace, _, name = job.partition("/")
        kubectl, quietly = Kubectl(self.context, namespace), ("--ignore-not-found", "--wait=false")
        kubectl.run("delete", "job", name, "--cascade=foreground", *quietly)  # the Job stays until its pods are gone
        kubectl.run("delete", "service", name, *quietly)
        if now:
            kubectl.run("delete", "pods", f"--selector={JOB_LABEL}={name}", "--now", *quietly)
        with suppress(Refused):  # a user who may not delete Secrets has made none
            kubectl.run("delete", "secret", name, *quietly)
        self.remove_lost_pods(job)

    def remove_lost_pods(self, job: str) -> None:
        """No kubelet will say that they have ended, and the Job stays while they do. One that still runs finds its
        folder taken, and ends."""
        namespace, _, name = job.partition("/")
        kubectl = Kubectl(self.context, namespace)
        for pod in filter(on_lost_node, kubectl.select("pods", f"--selector={JOB_LABEL}={name}")):
            forced = ("--force", "--grace-period=0", "--ignore-not-found", "--wait=false")
            kubectl.run("delete", "pod", pod["metadata"]["name"], *forced)
