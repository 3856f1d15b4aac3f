"""What a job asks of the cluster."""

import posixpath
from dataclasses import dataclass
from typing import Any

from trainyard.config.interpolation import has_reference
from trainyard.config.schema import Config
from trainyard.config.sections.cluster import ClusterConfig
from trainyard.resolver.draft import Draft
from trainyard.resolver.job_needs import node_memory_gib, save_ahead_seconds
from trainyard.resolver.submitter import lies_in

NAME = "Kubernetes"
EVICTED = 143  # the exit code of a node that has saved, and wants to be started again


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a job asks for: `teams` times cluster.nodes nodes, all alike. A team trains one run at a time."""

    cluster: ClusterConfig
    directory: str
    working_dir: str
    gpus: int  # of a node, as are the ranks and the memory
    ranks: int
    memory_gib: int | None
    save_seconds: int
    environment: dict[str, str]  # the part of cluster.env that is written out in the config
    variables: tuple[str, ...]  # of the submitter's environment, which the config reads
    patch: dict[str, Any]
    teams: int = 1
    is_restricted: bool = False  # the namespace admits only pods of the restricted security standard
    owns_volume: bool = False  # no other node mounts it, so its files may be given to the pods' group


def default_directory(config: Config, parent: str, name: str) -> str:
    return posixpath.join(config.cluster.mount_path, parent, name)


def job_request(draft: Draft, directory: str) -> Request:
    cluster, here = draft.config.cluster, draft.facts.machine.working_dir
    written = draft.validated.references.get("cluster.env", {})
    # A value from the environment stays out of the manifest. The job puts it together again.
    plain = {name: value for name, value in cluster.env.items() if is_written_out(name, written)}
    read = draft.validated.variables.values()
    return Request(
        cluster=cluster,
        directory=posixpath.normpath(posixpath.join(here, directory)),
        working_dir=here if lies_in(here, cluster.mount_path) else cluster.mount_path,
        gpus=draft.procs_per_node if draft.device == "cuda" else 0,
        ranks=draft.procs_per_node,
        memory_gib=node_memory_gib(draft),
        save_seconds=save_ahead_seconds(draft),
        environment=plain,
        variables=tuple(sorted(set().union(*read))),
        patch=draft.facts.cluster.pod_patch,
    )


def is_written_out(name: str, written: Any) -> bool:
    return isinstance(written, dict) and not has_reference(written.get(name))
