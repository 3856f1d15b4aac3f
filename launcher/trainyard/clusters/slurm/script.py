"""The batch script. It names no folder, so the one that `check` shows is the one that is submitted."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from trainyard.config.sections.cluster import LEAST_SAVE_AHEAD_SECONDS, ClusterConfig

FOLDER_VARIABLE = "TRAINYARD_FOLDER"
MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
# Keys that are sbatch's options of the same name, and the variables that would override them.
NAMED_OPTIONS = {
    "partition": "SBATCH_PARTITION",
    "account": "SBATCH_ACCOUNT",
    "qos": "SBATCH_QOS",
    "constraint": "SBATCH_CONSTRAINT",
    "time": "SBATCH_TIMELIMIT",
}
_OWNED = {
    **{name: f"cluster.{name}" for name in NAMED_OPTIONS},
    "nodes": "cluster.nodes",
    "ntasks-per-node tasks-per-node ntasks-per-gpu ntasks-per-socket": "cluster.nodes: each node runs one agent",
    "gres gpus-per-node gpus-per-task gpus-per-socket": "cluster.device, cluster.procs_per_node and cluster.gpu_type",
    "cpus-per-task cpus-per-gpu": "cluster.cpus_per_rank",
    "signal": "cluster.save_ahead_seconds",
    "no-requeue requeue": "cluster.max_restarts",
    "export-file": "cluster.env",
    "output error input open-mode chdir": "run.dir",
    "array": "trainyard sweep",
    "wait wrap test-only parsable clusters": "trainyard, which submits and follows the job",
}


def key_that_owns(option: str) -> str | None:
    """Returns the key that decides this option. sbatch takes any unambiguous beginning of an option's name."""
    return next((key for names, key in _OWNED.items() if any(n.startswith(option) for n in names.split())), None)


def sets_memory(options: Iterable[str]) -> bool:
    """Says whether one of these sbatch options asks for memory. Slurm refuses a job that has two."""
    names = [option.removeprefix("--").partition("=")[0] for option in options]
    return any(known.startswith(name) for known in MEMORY_OPTIONS for name in names)


def batch_script(
    cluster: ClusterConfig,
    device: str,
    procs_per_node: int,
    python: str,
    references: Mapping[str, Any] | None = None,
    *,
    memory_gib: int | None = None,
    save_ahead_seconds: int = LEAST_SAVE_AHEAD_SECONDS,
) -> str:
    """Returns the script. With `references` it is fit to show or store: those keys appear as they were written."""
    cluster = _as_written(cluster, references or {})
    cpus = procs_per_node * (cluster.cpus_per_rank or (4 if device == "cuda" else 1))
    gpus = ":".join(filter(None, ("gpu", cluster.gpu_type, str(procs_per_node))))
    options = ["--job-name=trainyard", f"--nodes={cluster.nodes}", "--ntasks-per-node=1", f"--cpus-per-task={cpus}"]
    if device == "cuda":
        options.append(f"--gres={gpus}")
    if memory_gib:
        options.append(f"--mem={memory_gib}G")
    options += [
        *(f"--{name}={getattr(cluster, name)}" for name in NAMED_OPTIONS if getattr(cluster, name)),
        f"--signal=B:USR1@{cluster.save_ahead_seconds or save_ahead_seconds}",
        "--requeue",
        "--export=ALL",
        *cluster.sbatch,
    ]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {_quote(option)}" for option in options),
        "set -e",
        *cluster.setup,
        f'exec {shlex.quote(cluster.python or python)} -P -m trainyard.cli.batch_job "${FOLDER_VARIABLE}" slurm',
    ]
    return "\n".join(lines) + "\n"


def _as_written(cluster: ClusterConfig, references: Mapping[str, Any]) -> ClusterConfig:
    written = {}
    for name in (*NAMED_OPTIONS, "gpu_type", "python", "setup", "sbatch"):
        value = references.get(f"cluster.{name}")
        if value is not None:
            is_list = isinstance(getattr(cluster, name), tuple)
            written[name] = (value,) if is_list and isinstance(value, str) else value
    return replace(cluster, **written) if written else cluster  # type: ignore[arg-type]


def _quote(option: str) -> str:
    """Quotes an option for an #SBATCH line, which sbatch reads and no shell does."""
    name, equals, value = option.partition("=")
    if re.fullmatch(r"[\w.,:/@+=-]*", value):
        return option
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'{name}{equals}"{escaped}"'
