"""The micro-batch, where the config leaves it open."""

from dataclasses import replace

from trainyard.plan import BatchSizes
from trainyard.resolver.draft import Draft, Underivable, divisors
from trainyard.resolver.estimates.memory import device_memory
from trainyard.resolver.estimates.room import device_room
from trainyard.resolver.estimates.workload import Workload

# Of a GPU's memory. It leaves a margin for what the estimate misses.
MOST_MEMORY = 0.8
# Of the residual stream, on the CPU and where the memory cannot be estimated.
MOST_ELEMENTS = 1 << 21


def derived_micro_size(draft: Draft, per_rank: int) -> int:
    """Returns the largest size that divides a rank's share of the global batch, and fits."""
    sizes = divisors(per_rank)
    earlier = draft.facts.run.learning.get("batch.micro_size")  # there only if it decides what that run learns
    if earlier in sizes:
        return earlier
    if draft.parallel.pp > 1:  # enough micro-batches to keep the stages busy
        sizes = [size for size in sizes if size <= per_rank // (2 * draft.parallel.pp)]
    try:
        fitting = _within_memory(draft, per_rank, sizes)
    except Underivable:
        hidden = draft.known_shape.hidden if draft.known_shape else 1024
        fitting = [size for size in sizes if size * hidden * draft.config.row_tokens <= MOST_ELEMENTS]
    return max(fitting, default=1)


def _within_memory(draft: Draft, per_rank: int, sizes: list[int]) -> list[int]:
    room = device_room(draft)
    if room is None:
        raise Underivable
    work = Workload.of(draft, BatchSizes(draft.global_size, 1, per_rank))

    def fits(size: int) -> bool:
        batch = BatchSizes(draft.global_size, size, per_rank // size)
        memory = device_memory(replace(work, batch=batch))
        return memory.total <= MOST_MEMORY * room and memory.safe_room() <= room

    return list(filter(fits, sizes))
