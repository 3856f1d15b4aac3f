"""The hosts that ssh would use, and the Slurm allocation that this process may be in."""

import math
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainyard.config.schema import Config
from trainyard.config.sections.cluster import ClusterConfig
from trainyard.config.yaml_file import read_text
from trainyard.errors import Refused

CLIENTS = {"slurm": "sbatch", "kubernetes": "kubectl", "ssh": "ssh"}
SUBMISSION_VARIABLE = "TRAINYARD_ORDER"  # set in the pods of a Kubernetes job
_COUNTS_MEMORY = re.compile(r"^(SelectTypeParameters\s*=.*_MEMORY|DefMemPer\w+\s*=\s*[1-9])", re.MULTILINE)
_HOSTFILE_LINE = re.compile(r"(\S+)(?:\s+slots=([1-9]\d{0,5}))?")


@dataclass(frozen=True)
class Host:
    name: str
    slots: int | None = None


@dataclass(frozen=True, kw_only=True)
class ClusterFacts:
    python: str
    missing_client: str | None = None  # the program that this kind of cluster needs, if it is not here
    allocated_nodes: int | None = None  # None outside a Slurm allocation
    needs_memory_request: bool = False  # or a batch job gets Slurm's default, which may be too little
    default_time: str | None = None  # the limit of a job that names none, as Slurm writes it
    longest_times: dict[str, str] = field(default_factory=dict)  # by the partitions that the job may go to
    hosts: tuple[Host, ...] = ()
    problem: str | None = None
    is_remote: bool = False  # the job is yet to be submitted, and will see other files than this machine does
    unseen: tuple[str, ...] = ()  # for such a job, the keys whose files are not here
    gated: tuple[str, ...] = ()  # and those whose files the hub gives only for a token
    store_variables: tuple[str, ...] = ()  # the names of this machine's, for an object store
    pod_patch: dict[str, Any] = field(default_factory=dict)


def gather_cluster(kind: str, hosts: tuple[str, ...], hostfile: str | None, partition: str | None) -> ClusterFacts:
    client = None if SUBMISSION_VARIABLE in os.environ else CLIENTS.get(kind)
    try:
        found, problem = _read_hosts(hosts, hostfile) if kind == "ssh" else (), None
    except Refused as error:
        found, problem = (), str(error)
    submits = kind == "slurm" and allocated_nodes() is None
    partitions = _partitions(partition or os.environ.get("SBATCH_PARTITION")) if submits else []
    defaults = [each["MaxTime" if each["DefaultTime"] == "NONE" else "DefaultTime"] for each in partitions]
    return ClusterFacts(
        default_time=(os.environ.get("SBATCH_TIMELIMIT") or min(defaults, key=_length, default=None))
        if submits
        else None,
        longest_times={each["PartitionName"]: each["MaxTime"] for each in partitions},
        python=sys.executable,
        missing_client=client if client and not shutil.which(client) else None,
        allocated_nodes=allocated_nodes() if kind == "slurm" else None,
        needs_memory_request=submits and _needs_memory_request(),
        hosts=found,
        problem=problem,
    )


def allocated_nodes() -> int | None:
    nodes = os.environ.get("SLURM_JOB_NUM_NODES", "")
    return int(nodes) if "SLURM_JOB_ID" in os.environ and nodes.isdigit() else None


def _needs_memory_request() -> bool:
    """Says whether Slurm counts memory. If not, nodes often state none, and a job that asks for some is refused."""
    if any(name.startswith("SBATCH_MEM_PER_") for name in os.environ):  # the user's own request
        return False
    shown = _scontrol("config")
    return shown is None or bool(_COUNTS_MEMORY.search(shown))  # most count it


def _scontrol(*what: str) -> str | None:
    """Returns None away from the cluster."""
    try:
        return subprocess.run(
            ["scontrol", "show", *what], capture_output=True, text=True, timeout=20, check=True
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _partitions(names: str | None) -> list[dict[str, str]]:
    """Returns the settings of those that are named, or else of the default one."""
    lines = (_scontrol("partition", "--oneliner") or "").splitlines()
    found = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines]
    found = [each for each in found if {"PartitionName", "Default", "DefaultTime", "MaxTime"} <= each.keys()]
    return [
        each for each in found if (each["PartitionName"] in names.split(",") if names else each["Default"] == "YES")
    ]


def _length(time: str) -> float:
    return limit_seconds(time) or math.inf


def limit_seconds(text: str) -> float | None:
    """Returns a time limit in seconds, or None if Slurm does not read the text as a time."""
    if text.upper() in ("UNLIMITED", "INFINITE"):
        return math.inf
    match = re.fullmatch(r"(?:(\d{1,6})-)?(\d{1,9}(?::\d{1,9}){0,2})", text, re.ASCII)
    if not match:
        return None
    parts = list(map(int, match[2].split(":")))
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return seconds or math.inf


def host_names(cluster: ClusterConfig) -> list[str]:
    return [host.name for host in _read_hosts(cluster.hosts, cluster.hostfile)]


def implied_by_hosts(config: Config, hosts: Sequence[Host]) -> dict[str, int]:
    """Returns the keys that the hosts imply. As in DeepSpeed, a run takes every host and slot by default."""
    slots = [host.slots for host in hosts if host.slots]
    implied = {"cluster.nodes": len(hosts)} if hosts else {}
    return implied | ({"cluster.procs_per_node": min(slots)} if slots and config.parallel.dp is None else {})


def _read_hosts(hosts: tuple[str, ...], hostfile: str | None) -> tuple[Host, ...]:
    if hostfile is None:
        return tuple(map(Host, hosts))
    path, found = Path(os.path.expanduser(hostfile)), {}  # noqa: PTH111 - Path's own raises for an unknown user
    for number, line in enumerate(read_text(path).splitlines(), 1):
        entry = line.partition("#")[0].strip()
        if not entry:
            continue
        match = _HOSTFILE_LINE.fullmatch(entry)
        if not match:
            raise Refused(f"{path}:{number}: write one host a line, as in `worker-1 slots=8`.")
        if match[1] in found:
            raise Refused(f"{path}:{number}: {match[1]} is listed twice. Keep one line.")
        found[match[1]] = Host(match[1], int(match[2]) if match[2] else None)
    return tuple(found.values())
