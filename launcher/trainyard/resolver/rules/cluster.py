"""Slurm and ssh."""

import math
import re
import textwrap
from collections.abc import Iterator

from trainyard.clusters.slurm.script import NAMED_OPTIONS, batch_script, key_that_owns, sets_memory
from trainyard.host.cluster import limit_seconds
from trainyard.resolver.draft import Draft
from trainyard.resolver.findings import ERROR, NOTE, WARNING, Problem
from trainyard.resolver.job_needs import (
    ample_save_seconds,
    is_queued,
    job_seconds,
    least_save_seconds,
    node_memory_gib,
    save_ahead_seconds,
    saved_bytes,
)
from trainyard.resolver.rules.rule import rule
from trainyard.units import format_bytes

_ONE_LINE_KEYS = (*(f"cluster.{name}" for name in NAMED_OPTIONS), "cluster.gpu_type")
_QUEUE_KEYS = (
    *_ONE_LINE_KEYS,
    "cluster.sbatch",
    "cluster.setup",
    "cluster.cpus_per_rank",
    "cluster.save_ahead_seconds",
)
_SET_FOR_EACH_RANK = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}


def _goes_to_slurm(draft: Draft) -> bool:
    return draft.config.cluster.kind == "slurm" and is_queued(draft)


@rule("own-cluster", keys=("cluster.kind", "cluster._target_"))
def own_cluster(draft: Draft) -> Iterator[Problem]:
    """Your own cluster class takes the place of a built-in one, whose checks then do not apply."""
    cluster = draft.config.cluster
    if cluster._target_ and cluster.kind != "own":
        yield Problem(f"cluster={cluster.kind} would not use your class.", [{"cluster": "own"}])
    elif cluster.kind == "own" and not cluster._target_:
        yield Problem("cluster=own needs cluster._target_: the import path of your class.")


@rule("cluster-client", keys=("cluster.kind",))
def cluster_client(draft: Draft) -> Iterator[Problem]:
    """Slurm is driven through its own commands, Kubernetes through kubectl, and ssh hosts through ssh."""
    if program := draft.facts.cluster.missing_client:
        yield Problem(
            f"There is no {program} on this machine. Start the run from one that has it, or choose cluster=local.",
            severity=ERROR if draft.facts.launching else NOTE,
        )


@rule("remote-device", keys=("cluster.kind", "cluster.device", "cluster.gpu"), severity=WARNING)
def remote_device(draft: Draft) -> Iterator[Problem]:
    """auto looks at this machine, and a login node seldom has the GPUs of its cluster."""
    cluster = draft.config.cluster
    if cluster.kind != "local" and cluster.device == "auto" and draft.device == "cpu":
        yield Problem(
            "This machine has no GPU, so the run would train on the nodes' CPUs. For their GPUs, set "
            "cluster.device=cuda and cluster.procs_per_node.",
            [{"cluster.device": "cpu"}],
        )


@rule("environment-names", keys=("cluster.env",))
def environment_names(draft: Draft) -> Iterator[Problem]:
    """A variable's name is letters, digits and underscores. Those that place a rank come from the Plan."""
    for name in draft.config.cluster.env:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            yield Problem(f"{name!r} is not the name of a variable.", [{f"~cluster.env.{name}": None}])
        elif name in _SET_FOR_EACH_RANK:
            yield Problem(f"{name} is set for each rank from the Plan.", [{f"~cluster.env.{name}": None}])


@rule("ssh-hosts", keys=("cluster.hosts", "cluster.hostfile", "cluster.nodes"))
def ssh_hosts(draft: Draft) -> Iterator[Problem]:
    """A run takes the first cluster.nodes hosts, from either a list or a hostfile."""
    cluster, facts = draft.config.cluster, draft.facts.cluster
    if cluster.kind != "ssh":
        return
    count = len(facts.hosts)
    if cluster.hosts and cluster.hostfile:
        yield Problem("Name the hosts in one place.", [{"~cluster.hostfile": None}])
    elif facts.problem:
        yield Problem(facts.problem)
    elif not count:
        yield Problem("No host is named. Set cluster.hosts=[a,b] or cluster.hostfile=FILE.")
    elif odd := [host.name for host in facts.hosts if not re.fullmatch(r"[\w\[][\w.:/@%\[\]-]*", host.name)]:
        yield Problem(f"{odd[0]!r} is not a host. Write HOST, USER@HOST or ssh://HOST:PORT.")
    elif cluster.nodes > count:
        yield Problem(f"{cluster.nodes} nodes need as many hosts, and {count} are named.", [{"cluster.nodes": count}])


@rule("hostfile-slots", keys=("cluster.hostfile", "cluster.procs_per_node"))
def hostfile_slots(draft: Draft) -> Iterator[Problem]:
    """Every node runs the same number of ranks, which no host's slots may fall short of."""
    slots = [(host.slots, host.name) for host in draft.facts.cluster.hosts if host.slots]
    if not slots:
        return
    fewest, name = min(slots)
    if draft.procs_per_node > fewest:
        message = f"{name} has {fewest} slots, too few for {draft.procs_per_node} ranks."
        yield Problem(message, [{"cluster.procs_per_node": fewest}])


@rule("slurm-values")
def slurm_values(draft: Draft) -> Iterator[Problem]:
    """An #SBATCH option ends with its line, so its value cannot hold a line break."""
    if draft.config.cluster.kind != "slurm":
        return
    for name in _ONE_LINE_KEYS:
        if not (draft.config[name] or "").isprintable():
            yield Problem(f"{name} holds a line break or control character.", [{f"~{name}": None}], (name,))


@rule("slurm-time", keys=("cluster.time", "cluster.save_ahead_seconds"))
def slurm_time(draft: Draft) -> Iterator[Problem]:
    """Slurm may warn a minute earlier than asked. A job that is warned as it starts would only ever requeue."""
    cluster = draft.config.cluster
    if not _goes_to_slurm(draft) or not (cluster.time or "").isprintable():
        return
    ahead = save_ahead_seconds(draft)
    seconds = job_seconds(draft)
    if seconds is None:
        yield Problem("Write the time limit as minutes, H:MM:SS or D-H:MM:SS.", [{"~cluster.time": None}])
    elif seconds <= ahead + 60:
        whose = "its" if cluster.time else "its partition's"
        yield Problem(
            f"The run would save and requeue {ahead} to {ahead + 60} s "
            f"before {whose} limit of {seconds:.0f} s, which leaves no time to train.",
            [{"cluster.save_ahead_seconds": 30}, {"cluster.time": str(ahead // 60 + 5)}],
        )


@rule("partition-time", keys=("cluster.time", "cluster.partition"), waivable=True)
def partition_time(draft: Draft) -> Iterator[Problem]:
    """Slurm may take a job that asks for more time than its partition gives, and never start it. A QOS can allow it."""
    longest = draft.facts.cluster.longest_times
    if not (_goes_to_slurm(draft) and longest and draft.config.cluster.time):
        return
    name = max(longest, key=lambda name: limit_seconds(longest[name]) or 0)
    if (job_seconds(draft) or 0) > (limit_seconds(longest[name]) or math.inf):
        yield Problem(
            f"The partition {name} gives a job at most {longest[name]}. A run that takes longer requeues itself.",
            [{"cluster.time": longest[name]}],
        )


@rule("time-to-save", keys=("cluster.save_ahead_seconds", "cluster.time"), severity=WARNING)
def time_to_save(draft: Draft) -> Iterator[Problem]:
    """After Slurm's warning or a pod's eviction, a run ends its step and writes a checkpoint. If it is killed first,
    the steps since the checkpoint before are lost."""
    if not is_queued(draft):
        return
    ahead, least, ample = save_ahead_seconds(draft), least_save_seconds(draft), ample_save_seconds(draft)
    if ahead < least:
        longer_job = {"cluster.time": str(2 * math.ceil(ample / 60))}
        yield Problem(
            f"The run gets {ahead} s to end its step and write {format_bytes(saved_bytes(draft))}, which takes about "
            f"{least:.0f} s even on a fast file system.",
            [{"cluster.save_ahead_seconds": ample}] if draft.config.cluster.save_ahead_seconds else [longer_job],
        )


@rule("sbatch-options", keys=("cluster.sbatch",))
def sbatch_options(draft: Draft) -> Iterator[Problem]:
    """Tasks, GPUs, signals and logs follow from the Plan, and an extra option may not contradict it."""
    if draft.config.cluster.kind != "slurm":
        return
    options = draft.config.cluster.sbatch
    secret = "cluster.sbatch" in draft.validated.references
    for number, option in enumerate(options, 1):
        without = [] if secret else [{"cluster.sbatch": [other for other in options if other != option]}]
        match = re.fullmatch(r"--([a-z][a-z-]*)(=.*)?", option)
        if not match or not option.isprintable():
            yield Problem(f"Write option {number} as --name or --name=value, on one line.", without)
        elif owner := key_that_owns(match[1]):
            yield Problem(f"--{match[1]} is decided by {owner}.", without)


@rule("slurm-allocation", keys=("cluster.kind", "cluster.nodes"))
def slurm_allocation(draft: Draft) -> Iterator[Problem]:
    """Inside an allocation a run starts on its nodes, and nothing is submitted."""
    allocated = draft.facts.cluster.allocated_nodes
    if allocated is None:
        return
    nodes = draft.config.cluster.nodes
    if nodes > allocated:
        yield Problem(f"The Slurm allocation that you are in has {allocated} nodes.", [{"cluster.nodes": allocated}])
        return
    yield Problem(f"Runs on {nodes} of the {allocated} nodes of the Slurm allocation that you are in.", severity=NOTE)
    if unused := tuple(filter(draft.was_set, _QUEUE_KEYS)):
        yield Problem("These have no effect inside an allocation.", keys=unused, severity=WARNING)


@rule("batch-script", severity=NOTE)
def shown_batch_script(draft: Draft) -> Iterator[Problem]:
    """The script that sbatch gets. A value from the environment is shown as its reference."""
    if _goes_to_slurm(draft):
        cluster, facts = draft.config.cluster, draft.facts.cluster
        script = batch_script(
            cluster,
            draft.device,
            draft.procs_per_node,
            facts.python,
            draft.validated.references,
            memory_gib=node_memory_gib(draft),
            save_ahead_seconds=save_ahead_seconds(draft),
        )
        yield Problem(f"sbatch gets this script:\n\n{textwrap.indent(script, '    ').rstrip()}")


@rule("memory-request", keys=("cluster.sbatch",), severity=NOTE)
def memory_request(draft: Draft) -> Iterator[Problem]:
    """A job that asks for no memory gets the cluster's default, and is killed if it takes more."""
    if not (_goes_to_slurm(draft) and draft.facts.cluster.needs_memory_request):
        return
    if sets_memory(draft.config.cluster.sbatch):
        return
    if draft.known_shape is None and not draft.validated.invalid:
        yield Problem(
            "The job asks for no memory, as the model's size is not known. "
            "If the cluster's default is too little, set \"cluster.sbatch=['--mem=SIZE']\"."
        )
