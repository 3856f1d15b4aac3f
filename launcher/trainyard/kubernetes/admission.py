"""Asks the server whether it would take a job, and its pods. Nothing is created."""

from collections.abc import Callable
from dataclasses import replace

from trainyard.errors import Refused
from trainyard.kubernetes.kubectl import Kubectl
from trainyard.kubernetes.manifest import companions, job_object, pod_object
from trainyard.kubernetes.request import Request

DRY_RUN = "--dry-run=server"


def admitted(kubectl: Kubectl, request: Request, name: str, warn: Callable[[str], None]) -> Request:
    """Returns the request as this namespace takes it, or raises Refused. `name` is one that no Job has."""
    request = replace(request, owns_volume=_is_own_claim(kubectl, request))
    warnings = _try_objects(kubectl, request, name)
    if _violation(kubectl, request, name, warnings):
        request = replace(request, is_restricted=True)
        warnings = _try_objects(kubectl, request, name)
        if violation := _violation(kubectl, request, name, warnings):
            raise Refused(
                f"The namespace would take the Job, and then refuse its pods. {violation} "
                "Change cluster.pod_patch or cluster.user, or name another cluster.namespace."
            )
    for warning in warnings:
        warn(warning)
    return request


def _is_own_claim(kubectl: Kubectl, request: Request) -> bool:
    """The server admits a pod whose claim is missing or cannot be shared, and leaves it pending."""
    volume = request.cluster.volume or ""
    try:
        claim = kubectl.get("persistentvolumeclaim", volume)
    except Refused:  # a user may be allowed to mount a claim and not to read it
        return False
    if claim is None:
        names = kubectl.run("get", "persistentvolumeclaims", "--output=jsonpath={.items[*].metadata.name}")
        raise Refused(
            f"There is no claim {volume} in this namespace, which has: {', '.join(names.split()) or 'none'}. "
            "Set cluster.volume and cluster.namespace."
        )
    modes, pods = claim["spec"].get("accessModes", []), request.teams * request.cluster.nodes
    if pods > 1 and "ReadWriteMany" not in modes:
        raise Refused(
            f"The claim {volume} is {', '.join(modes)}, and {pods} pods must write to it. Name a ReadWriteMany "
            "claim in cluster.volume, or use one pod: cluster.nodes=1 and, in a sweep, sweep.concurrency=1."
        )
    return "ReadWriteMany" not in modes


def _try_objects(kubectl: Kubectl, request: Request, name: str) -> list[str]:
    """Returns the server's warnings."""
    warnings: list[str] = []
    objects = [job_object(request, name), *companions(request, name, lambda variable: "")]
    try:
        kubectl.create(objects, DRY_RUN, warn=warnings.append)
    except Refused as error:
        advice = "`trainyard check` with the same overrides shows the manifest."
        if "networkpolicies" in str(error):
            advice = "Ask for that right or, if any pod may reach the run's ports, set cluster.network_policy=false."
        raise Refused(f"Kubernetes did not take the job, and nothing was created. {error} {advice}") from error
    return warnings


def _violation(kubectl: Kubectl, request: Request, name: str, warnings: list[str]) -> str | None:
    """Of a Job the server only warns, whether or not it enforces the standard. A pod gets the true answer."""
    try:
        kubectl.create([pod_object(request, name)], DRY_RUN)
    except Refused as error:
        if "violates PodSecurity" in str(error):
            return f"It {str(error)[str(error).index('violates PodSecurity') :]}"
        if "cannot create resource" in str(error):  # this user may make pods only through Jobs
            return next((f"It {warning}." for warning in warnings if "PodSecurity" in warning), None)
    return None
