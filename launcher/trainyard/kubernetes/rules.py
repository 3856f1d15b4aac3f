"""Kubernetes. These rules hold where the job is submitted; its pod checks the rest again."""

import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any

from trainyard.host.objects import store_urls
from trainyard.kubernetes.manifest import CONTAINER, describe
from trainyard.kubernetes.request import default_directory, job_request
from trainyard.kubernetes.spelling import DNS_NAME, read_label, read_secret, read_toleration, read_user
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import NOTE, WARNING, Changes, Problem
from trainyard.resolver.rules.rule import rule
from trainyard.resolver.submitter import is_remote, lies_in, named_paths
from trainyard.runs.folder import DEFAULT_PARENT

_READERS: dict[str, Callable[[str], object]] = {
    "cluster.labels": read_label,
    "cluster.node_selector": read_label,
    "cluster.tolerations": read_toleration,
    "cluster.secrets": read_secret,
}


@rule("kubernetes-needs", keys=("cluster.image", "cluster.volume"))
def kubernetes_needs(draft: Draft) -> Iterator[Problem]:
    """The pods need an image that holds Trainyard, and a claim for the run folder that all of them mount. Where
    kubectl has a context, its server is asked whether it would take the Job and its pods."""
    cluster = draft.config.cluster
    if is_remote(draft) and not cluster.image:
        yield Problem("Set cluster.image to an image with Trainyard. Its Dockerfile builds one.")
    if is_remote(draft) and not cluster.volume:
        yield Problem("Set cluster.volume to a PersistentVolumeClaim. `kubectl get pvc` lists them.")


@rule("kubernetes-values")
def kubernetes_values(draft: Draft) -> Iterator[Problem]:
    """Kubernetes takes only some characters in names and labels. Lists are written as kubectl's options take them."""
    if not is_remote(draft):
        return
    config = draft.config
    for name in ("cluster.namespace", "cluster.volume"):
        if config[name] and not re.fullmatch(DNS_NAME, config[name]):
            message = f"{name} can hold only small letters, digits, dashes and dots."
            yield Problem(message, [{name: config[name].lower()}], (name,))
    if re.search(r"\s", config.cluster.image or ""):
        yield Problem("The name of an image holds no spaces.", keys=("cluster.image",))
    try:
        read_user(config.cluster.user or "0")
    except ValueError as expected:
        yield Problem(f"Write cluster.user as {expected}.", [{"~cluster.user": None}], ("cluster.user",))
    mount = config.cluster.mount_path
    if not posixpath.isabs(mount) or not mount.strip("/"):
        message = "cluster.mount_path is an absolute path in the pods, other than /."
        yield Problem(message, [{"cluster.mount_path": f"/{mount.strip('/') or 'shared'}"}], ("cluster.mount_path",))
    for name, read in _READERS.items():
        for number, text in enumerate(config[name], 1):
            try:
                read(text)
            except ValueError as expected:
                without: Changes = {name: [other for other in config[name] if other != text]}
                yield Problem(f"Write item {number} of {name} as {expected}.", [without], (name,))


@rule("pod-patch", keys=("cluster.pod_patch",))
def pod_patch(draft: Draft) -> Iterator[Problem]:
    """A patch is a part of a pod: its metadata and its spec. The server checks its fields when it is submitted."""
    if not is_remote(draft):
        return
    patch, remove = draft.facts.cluster.pod_patch, [{"~cluster.pod_patch": None}]
    if draft.facts.cluster.problem:
        yield Problem(draft.facts.cluster.problem, remove)
    elif others := [name for name in patch if name not in ("metadata", "spec") or not isinstance(patch[name], dict)]:
        yield Problem(f"A pod's patch holds the mappings metadata and spec. Move or remove its {others[0]}.", remove)
    elif "template" in patch.get("spec", {}):
        yield Problem("The patch lies over the pod, not the Job. Keep only what is under spec.template.", remove)
    elif any(item.get("name") != CONTAINER and "image" not in item for item in _items(patch.get("spec"), "containers")):
        yield Problem(f"To change our container, name it {CONTAINER}. Any other needs an image.", remove)


def _items(parent: Any, name: str) -> list[dict[str, Any]]:
    found = parent.get(name) if isinstance(parent, dict) else None
    return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []


@rule("pod-network", keys=("cluster.network_policy", "cluster.pod_patch"))
def pod_network(draft: Draft) -> Iterator[Problem]:
    """A NetworkPolicy keeps other pods from a run's ports. It does not apply to a pod on its node's own network."""
    cluster, spec = draft.config.cluster, draft.facts.cluster.pod_patch.get("spec")
    if cluster.network_policy and cluster.nodes > 1 and isinstance(spec, dict) and spec.get("hostNetwork"):
        message = "With hostNetwork, whatever reaches the nodes reaches the run's ports. Say that you accept that."
        yield Problem(message, [{"cluster.network_policy": False}])


def _pods_variables(draft: Draft) -> set[str] | None:
    """Returns None if the pods get all keys of a Secret, which may be any."""
    config, patch = draft.config, draft.facts.cluster.pod_patch
    names = {*config.cluster.env, *(name for read in draft.validated.variables.values() for name in read)}
    names |= {text.partition("=")[0] for text in config.cluster.secrets}
    names |= set(re.findall(r"(\w+)=", " ".join(config.cluster.setup)))
    containers = _items(patch.get("spec"), "containers")
    names |= {str(entry.get("name")) for container in containers for entry in _items(container, "env")}
    takes_whole = any("=" not in text for text in config.cluster.secrets)
    return None if takes_whole or any("envFrom" in container for container in containers) else names


def _handed_over(*variables: str) -> Changes:
    return {f"cluster.env.{name}": f"${{oc.env:{name}}}" for name in variables}


@rule("pod-credentials", waivable=True)
def pod_credentials(draft: Draft) -> Iterator[Problem]:
    """Your login and your variables do not reach the pods. Waive this if they have what they need in another way."""
    names, facts = _pods_variables(draft), draft.facts.cluster
    if not is_remote(draft) or names is None:
        return
    if facts.gated and names.isdisjoint(("HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN", "HF_HUB_OFFLINE")):
        yield Problem(
            f"The hub gives the files of {facts.gated[0]} only for a token, and the pods have none. Export HF_TOKEN "
            "and set 'cluster.env.HF_TOKEN=${oc.env:HF_TOKEN}', or name a Secret in cluster.secrets.",
            [_handed_over("HF_TOKEN")],
            facts.gated,
        )
    stores, spec = store_urls(draft.config), facts.pod_patch.get("spec")
    has_own = not names.isdisjoint(facts.store_variables) or (isinstance(spec, dict) and "serviceAccountName" in spec)
    if stores and facts.store_variables and not has_own:
        yield Problem(
            f"This machine reaches the store through {', '.join(facts.store_variables)}, which the pods do not get. "
            "Hand them over, name a Secret in cluster.secrets, or a service account in cluster.pod_patch.",
            [_handed_over(*(name for name in facts.store_variables if name != "AWS_PROFILE"))],
            tuple(stores),
        )
    if draft.config.tracker.kind == "wandb" and names.isdisjoint(("WANDB_API_KEY", "WANDB_MODE")):
        message = "The pods have no WANDB_API_KEY, so W&B may get nothing. Name a Secret in cluster.secrets."
        yield Problem(message, [_handed_over("WANDB_API_KEY")], ("tracker.kind",), WARNING)


def _is_mounted(draft: Draft, path: str) -> bool:
    cluster, here = draft.config.cluster, draft.facts.machine.working_dir
    if path.startswith("~") or not (posixpath.isabs(path) or lies_in(here, cluster.mount_path)):
        return False
    mounts = [cluster.mount_path]
    for container in _items(draft.facts.cluster.pod_patch.get("spec"), "containers"):
        if container.get("name") == CONTAINER:
            mounts += [str(mount.get("mountPath")) for mount in _items(container, "volumeMounts")]
    return any(lies_in(posixpath.join(here, path), mount) for mount in mounts)


def _outside(draft: Draft, names: Callable[[str], bool]) -> dict[str, str]:
    if not is_remote(draft) or not posixpath.isabs(draft.config.cluster.mount_path):
        return {}
    return {name: path for name, path in named_paths(draft.config) if names(name) and not _is_mounted(draft, path)}


@rule("folder-on-volume", keys=("cluster.mount_path",))
def folder_on_volume(draft: Draft) -> Iterator[Problem]:
    """What a pod writes outside its volumes is lost with it, and the other pods do not see it."""
    mount = draft.config.cluster.mount_path
    for name, path in _outside(draft, lambda name: name in ("run.dir", "data.cache_dir")).items():
        inside = posixpath.join(mount, posixpath.normpath(path).lstrip("~./"))
        message = f"{name} lies outside {mount}, where the pods mount their volume."
        yield Problem(message, [{name: inside}, {name: None}], (name, "cluster.mount_path"))


@rule("files-on-volume", keys=("cluster.mount_path",), waivable=True)
def files_on_volume(draft: Draft) -> Iterator[Problem]:
    """The pods see their volumes and their image, and no file of this machine. Waive this for files in the image."""
    mount = draft.config.cluster.mount_path
    for name, path in _outside(draft, lambda name: name not in ("run.dir", "data.cache_dir")).items():
        yield Problem(
            f"{path} lies outside {mount}, where the pods mount their volume. Copy it there, and give {name} its "
            "whole path in the pods.",
            keys=(name, "cluster.mount_path"),
        )


@rule("volume-unseen", severity=NOTE)
def volume_unseen(draft: Draft) -> Iterator[Problem]:
    """The machine that submits need not see the volume. The first pod checks the config again before it trains."""
    if unseen := draft.facts.cluster.unseen:
        yield Problem("Not checked: the files of these keys, which are not here. The job checks them.", keys=unseen)


@rule("pod-memory", keys=("cluster.memory_gib",), severity=WARNING)
def pod_memory(draft: Draft) -> Iterator[Problem]:
    """A pod that asks for no memory may be placed where there is too little, and is the first to be evicted."""
    if is_remote(draft) and not (draft.config.cluster.memory_gib or draft.known_shape or draft.validated.invalid):
        yield Problem("The pods ask for no memory, as the model's size is not known here. Set cluster.memory_gib.")


@rule("manifest", severity=NOTE)
def shown_manifest(draft: Draft) -> Iterator[Problem]:
    """What Kubernetes gets. The Job's name comes from the run folder. A value from the environment is not shown."""
    if is_remote(draft) and not any(
        check.problems(draft) for check in (kubernetes_needs, kubernetes_values, pod_patch)
    ):
        directory = draft.config.run.dir or default_directory(draft.config, DEFAULT_PARENT, "new")
        yield Problem(describe(job_request(draft, directory)))
