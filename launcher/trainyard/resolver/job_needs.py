"""What a batch job asks of Slurm where the config does not say: memory, and time to save."""

import math

from trainyard.clusters.slurm.script import sets_memory
from trainyard.config.sections.cluster import LEAST_SAVE_AHEAD_SECONDS
from trainyard.host.cluster import limit_seconds
from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.estimates.hardware import assumed_hardware
from trainyard.resolver.estimates.memory import host_memory
from trainyard.resolver.estimates.state import checkpoint_bytes
from trainyard.resolver.estimates.workload import Workload
from trainyard.units import GIB

# The estimate counts tensors only. Slurm kills a job that takes more than it asked for, so these are generous.
MEMORY_MARGIN = 1.25
RANK_BYTES = {"cpu": GIB, "cuda": 6 * GIB}  # Python, torch and, on a GPU, CUDA's libraries and NCCL's buffers
COMPILER_BYTES = 2 * GIB  # for each rank, under train.compile
AGENT_BYTES = GIB

STEPS_BEFORE_SAVE = 2  # the one under way, and the one in which the ranks agree to stop
STEP_MARGIN = 2
MODEST_WRITE_SPEED, FAST_WRITE_SPEED = 500e6, 5e9  # bytes a second, of the whole job
MODEST_UPLOAD_SPEED = 200e6  # of one node
MOST_SAVE_AHEAD_SECONDS = 65535  # that sbatch takes


def is_queued(draft: Draft) -> bool:
    return draft.config.cluster.kind in ("slurm", "kubernetes") and draft.facts.cluster.allocated_nodes is None


def node_memory_gib(draft: Draft) -> int | None:
    """Returns what to ask for with --mem, or None if that is not ours to ask or the model's size is unknown."""
    facts = draft.facts.cluster
    if not is_queued(draft) or not facts.needs_memory_request or sets_memory(draft.config.cluster.sbatch):
        return None
    try:
        tensors = host_memory(Workload.of(draft)).saving
    except Underivable:
        return None
    rank = RANK_BYTES[draft.device] + (COMPILER_BYTES if draft.config.train.compile else 0)
    return math.ceil((MEMORY_MARGIN * tensors + draft.procs_per_node * rank + AGENT_BYTES) / GIB)


def save_ahead_seconds(draft: Draft) -> int:
    """Returns how long before the time limit Slurm warns the job. A derived time leaves half of it to train."""
    cluster = draft.config.cluster
    if cluster.save_ahead_seconds or not is_queued(draft):
        return cluster.save_ahead_seconds or LEAST_SAVE_AHEAD_SECONDS
    try:
        wanted = ample_save_seconds(draft)
    except Underivable:
        return LEAST_SAVE_AHEAD_SECONDS
    return max(LEAST_SAVE_AHEAD_SECONDS, int(min(wanted, (job_seconds(draft) or math.inf) / 2)))


def job_seconds(draft: Draft) -> float | None:
    """Returns the time limit that the job will get, or None if cluster.time is not one."""
    return limit_seconds(draft.config.cluster.time or draft.facts.cluster.default_time or "UNLIMITED")


def training_seconds(draft: Draft) -> float | None:
    """Returns how long a job trains before it saves for its time limit, if it has one."""
    config = draft.config
    if not is_queued(draft) or not config.has_effect("cluster.time"):
        return None
    limit = job_seconds(draft)
    return None if limit is None else limit - save_ahead_seconds(draft)


def ample_save_seconds(draft: Draft) -> int:
    """Returns the time from the signal to a whole checkpoint if things go slowly, rounded up to minutes."""
    steps = STEPS_BEFORE_SAVE * STEP_MARGIN * _step_seconds(draft, "a100_40gb")
    seconds = steps + saved_bytes(draft) / MODEST_WRITE_SPEED
    if draft.config.checkpoint.store:  # the upload that is under way, and then the last one
        seconds += 2 * saved_bytes(draft) / (draft.config.cluster.nodes * MODEST_UPLOAD_SPEED)
    return min(60 * math.ceil(seconds / 60), MOST_SAVE_AHEAD_SECONDS)


def least_save_seconds(draft: Draft) -> float:
    """Returns that time if all goes well: one step, and a fast file system."""
    return _step_seconds(draft, "b200_180gb") + saved_bytes(draft) / FAST_WRITE_SPEED


def saved_bytes(draft: Draft) -> int:
    work = Workload.of(draft)
    return checkpoint_bytes(work.adapters or work.shape.parameters, work.moments)


def _step_seconds(draft: Draft, unless_known: str) -> float:
    return assumed_hardware(draft, unless_known).step_time(Workload.of(draft)).total
