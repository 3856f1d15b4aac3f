"""The objects of a job: an Indexed Job, and a headless Service that gives its pods names, and a NetworkPolicy."""

import hashlib
import json
import os
import posixpath
import re
import shlex
import textwrap
from collections.abc import Callable
from typing import Any

import yaml

from trainyard.host.cluster import SUBMISSION_VARIABLE
from trainyard.kubernetes.request import EVICTED, Request
from trainyard.kubernetes.spelling import from_secret, read_label, read_secret, read_toleration, read_user
from trainyard.kubernetes.submission import Submission

Object = dict[str, Any]

CONTAINER = "trainyard"
JOB_LABEL = "trainyard/job"
NAMESPACE_VARIABLE = "TRAINYARD_NAMESPACE"
POD_WAIT_VARIABLE = "TRAINYARD_POD_WAIT"
IMAGE_USER = 1000  # as in the Dockerfile
SHARED_MEMORY_GIB = 1  # for each rank; a container's own 64 MiB are too few for NCCL
KEPT_SECONDS = 7 * 86400  # an ended Job, whose pods hold the logs
# The run failed for good, its config was refused, or the command could not be started.
FINAL_EXIT_CODES = [1, 2, 126, 127]


def job_name(directory: str) -> str:
    """One folder has one name, so the server refuses a second job for it."""
    words = re.findall(r"[a-z0-9]+", posixpath.basename(directory).lower())
    digest = hashlib.sha256(os.fsencode(directory)).hexdigest()[:10]
    return "-".join(filter(None, ("trainyard", "-".join(words)[:24].strip("-"), digest)))


def job_object(request: Request, name: str, submission: Submission | None = None) -> Object:
    cluster, pods = request.cluster, request.teams * request.cluster.nodes
    metadata = _metadata(request, name)
    if submission:
        metadata["annotations"] = {
            "trainyard/folder": request.directory,
            "trainyard/launch": submission.launch,
            "trainyard/kind": "sweep" if submission.is_sweep else "run",
            "trainyard/nodes": str(submission.nodes),
            "trainyard/pod-wait": str(cluster.pod_wait_seconds),
        }

    def on_exit(action: str, codes: list[int]) -> Object:
        return {"action": action, "onExitCodes": {"containerName": CONTAINER, "operator": "In", "values": codes}}

    spec = {
        "completionMode": "Indexed",
        "completions": pods,
        "parallelism": pods,
        # The run folder counts the restarts. This limit ends a job whose pods are killed before they can count.
        "backoffLimit": cluster.max_restarts * pods,
        "podFailurePolicy": {
            "rules": [
                {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
                on_exit("Ignore", [EVICTED]),
                on_exit("FailJob", list(FINAL_EXIT_CODES)),
            ]
        },
        "ttlSecondsAfterFinished": KEPT_SECONDS,
        "template": overlay(_pod(request, name, submission), request.patch),
    }
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def describe(request: Request) -> str:
    """Returns what is submitted, less the submission and any value from the environment."""
    name = job_name(request.directory)
    objects = [job_object(request, name), *companions(request, name, lambda variable: f"(from ${variable})")]
    manifest = yaml.safe_dump_all(json.loads(json.dumps(objects)), sort_keys=False, width=1000)
    return f"Kubernetes gets these objects:\n\n{textwrap.indent(manifest, '    ').rstrip()}"


def companions(request: Request, name: str, value_of: Callable[[str], str]) -> list[Object]:
    objects = [service_object(request, name)]
    if has_network_policy(request):
        objects.append(policy_object(request, name))
    if carried := carried_variables(request):
        objects.append(secret_object(request, name, {variable: value_of(variable) for variable in carried}))
    return objects


def service_object(request: Request, name: str) -> Object:
    spec = {"clusterIP": "None", "selector": {JOB_LABEL: name}, "publishNotReadyAddresses": True}
    return {"apiVersion": "v1", "kind": "Service", "metadata": _metadata(request, name), "spec": spec}


def has_network_policy(request: Request) -> bool:
    """A run in one pod listens on loopback alone."""
    return request.cluster.network_policy and request.cluster.nodes > 1


def policy_object(request: Request, name: str) -> Object:
    own = {"podSelector": {"matchLabels": {JOB_LABEL: name}}}
    spec = {**own, "policyTypes": ["Ingress"], "ingress": [{"from": [own]}]}
    metadata = _metadata(request, name)
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}


def pod_object(request: Request, name: str) -> Object:
    """Returns a pod like the Job's, to ask the server whether it would admit one."""
    template = overlay(_pod(request, name, None), request.patch)
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": template["metadata"] | _metadata(request, name),
        "spec": template["spec"],
    }


def secret_object(request: Request, name: str, values: dict[str, str]) -> Object:
    return {"apiVersion": "v1", "kind": "Secret", "metadata": _metadata(request, name), "stringData": values}


def carried_variables(request: Request) -> list[str]:
    """Lists the variables that the config reads and that no Secret of the user's provides by name."""
    provided = {read_secret(text).get("name") for text in request.cluster.secrets}
    return [name for name in request.variables if name not in provided]


def _metadata(request: Request, name: str) -> Object:
    namespace = {"namespace": request.cluster.namespace} if request.cluster.namespace else {}
    return {"name": name, **namespace, "labels": _labels(request, name)}


def _labels(request: Request, name: str) -> dict[str, str]:
    return {**dict(map(read_label, request.cluster.labels)), JOB_LABEL: name}


def _pod(request: Request, name: str, submission: Submission | None) -> Object:
    cluster = request.cluster
    spec = {
        "restartPolicy": "Never",
        "subdomain": name,
        "terminationGracePeriodSeconds": request.save_seconds,
        "automountServiceAccountToken": False,
        "securityContext": _security(request),
        "nodeSelector": dict(map(read_label, cluster.node_selector)),
        "tolerations": list(map(read_toleration, cluster.tolerations)),
        "containers": [_container(request, name, submission)],
        "volumes": [
            {"name": "shared", "persistentVolumeClaim": {"claimName": cluster.volume}},
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": f"{SHARED_MEMORY_GIB * request.ranks}Gi"}},
        ],
    }
    return {"metadata": {"labels": _labels(request, name)}, "spec": _without_empty(spec)}


def _user(request: Request) -> tuple[int, int] | None:
    if request.cluster.user:
        return read_user(request.cluster.user)
    return (IMAGE_USER, IMAGE_USER) if request.is_restricted else None


def _security(request: Request) -> Object:
    user, security = _user(request), Object()
    if user:
        security |= {"runAsUser": user[0], "runAsGroup": user[1]}
    if request.owns_volume:  # a new one belongs to root
        security |= {"fsGroup": user[1] if user else IMAGE_USER, "fsGroupChangePolicy": "OnRootMismatch"}
    if request.is_restricted:
        security |= {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    return security


def _container(request: Request, name: str, submission: Submission | None) -> Object:
    cluster = request.cluster
    cpus = cluster.cpus_per_rank or (4 if request.gpus else 1)
    limits = {}
    if cluster.memory_gib:
        limits["memory"] = f"{cluster.memory_gib}Gi"
    elif request.memory_gib:  # shared memory counts against the limit
        limits["memory"] = f"{request.memory_gib + SHARED_MEMORY_GIB * request.ranks}Gi"
    if request.gpus:
        limits["nvidia.com/gpu"] = str(request.gpus)
    command = [cluster.python or "python", "-P", "-m", "trainyard.cli.pod"]
    if cluster.setup:
        script = ["set -e", f"trap 'exit {EVICTED}' TERM", *cluster.setup, f"exec {shlex.join(command)}"]
        command = ["bash", "-c", "\n".join(script)]
    values = {
        "TRAINYARD_CACHE": posixpath.join(cluster.mount_path, ".cache/trainyard"),
        "HF_HOME": posixpath.join(cluster.mount_path, ".cache/huggingface"),
        "OMP_NUM_THREADS": str(cpus),  # a pod sees all the cores of its node
        # The image may not know that user, and torch and Triton ask for a name and a home.
        **({"USER": "trainyard", "HOME": "/tmp"} if _user(request) else {}),
        **request.environment,
        POD_WAIT_VARIABLE: str(cluster.pod_wait_seconds),
        SUBMISSION_VARIABLE: submission.encode() if submission else "(the overrides and your config files, packed)",
    }
    secrets = list(map(read_secret, cluster.secrets))
    variables: list[Object] = [
        *({"name": variable, "value": _as_text(value)} for variable, value in values.items()),
        {"name": NAMESPACE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        *(from_secret(variable, name, variable) for variable in carried_variables(request)),
        *(secret for secret in secrets if "name" in secret),
    ]
    container = {
        "name": CONTAINER,
        "image": cluster.image,
        "command": list(map(_as_text, command)),
        "workingDir": request.working_dir,
        "env": list({variable["name"]: variable for variable in variables}.values()),
        "envFrom": [secret for secret in secrets if "name" not in secret],
        "resources": _without_empty({"requests": {"cpu": str(cpus * request.ranks), **limits}, "limits": limits}),
        "volumeMounts": [{"name": "shared", "mountPath": cluster.mount_path}, {"name": "shm", "mountPath": "/dev/shm"}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if request.is_restricted:
        container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    return _without_empty(container)


def _as_text(text: str) -> str:
    """The kubelet replaces $(NAME) in commands and variables, and reads $$ as $."""
    return text.replace("$", "$$")


def _without_empty(fields: Object) -> Object:
    return {name: value for name, value in fields.items() if value not in ({}, [])}


def overlay(base: Any, patch: Any) -> Any:
    """Lays a patch over a part of the pod. Mappings merge, null removes, and items with the same name merge."""
    if isinstance(patch, dict):
        merged = dict(base) if isinstance(base, dict) else {}
        for name, value in patch.items():
            if value is None:
                merged.pop(name, None)
            else:
                merged[name] = overlay(merged.get(name), value)
        return merged
    if isinstance(base, list) and isinstance(patch, list) and all(isinstance(item, dict) for item in [*base, *patch]):
        items, known = list(base), list(map(_identity, base))
        for item in patch:
            if _identity(item) and _identity(item) in known:
                at = known.index(_identity(item))
                items[at] = overlay(items[at], item)
            else:
                items.append(item)
        return items
    return patch


def _identity(item: Object) -> Any:
    return item.get("mountPath") or item.get("name")  # one volume may be mounted twice
