"""Changes with which a run that is out of memory can go on. They leave its learning as it is."""

from collections.abc import Collection, Iterator
from typing import Any

from trainyard.resolver.draft import Draft, Underivable, divisors, with_values
from trainyard.resolver.estimates.memory import Memory, device_memory
from trainyard.resolver.estimates.workload import Workload
from trainyard.resolver.layouts.search import is_refused

ENOUGH = 0.75  # of the estimate, which has just proved too low


def estimated_memory(draft: Draft) -> Memory | None:
    try:
        return device_memory(Workload.of(draft))
    except Underivable:
        return None


def estimated_bytes(draft: Draft) -> int | None:
    memory = estimated_memory(draft)
    return memory.tensors if memory else None


def memory_saving_changes(draft: Draft, held: Collection[str] = ()) -> dict[str, Any]:
    """Takes the remedies that pass the check and save something, cheapest first, until the estimate is well lower."""
    start = least = estimated_bytes(draft)
    # Pinned, or a derived micro-batch would grow into the room that a remedy makes.
    batch = {"batch.global_size": draft.global_size, "batch.micro_size": draft.batch.micro_size}
    batch["batch.accumulation"] = draft.batch.accumulation
    chosen: dict[str, Any] = {}
    for remedy in _remedies(draft):
        if not remedy.keys().isdisjoint(held):
            continue
        trial = with_values(draft, batch | chosen | remedy)
        need = estimated_bytes(trial)
        if (least and need and need >= least) or is_refused(trial):
            continue
        chosen, least = chosen | remedy, need
        if not (start and need) or need <= ENOUGH * start:
            break
    if not chosen:
        return {}
    return {name: value for name, value in (batch | chosen).items() if draft.config[name] != value}


def _remedies(draft: Draft) -> Iterator[dict[str, Any]]:
    config, batch = draft.config, draft.batch
    if "batch.micro_size" not in draft.learning:
        for micro in reversed(divisors(batch.micro_size)[:-1]):
            yield {"batch.micro_size": micro, "batch.accumulation": batch.accumulation * batch.micro_size // micro}
    if config.train.recompute is not True and not config.model.is_custom:  # which may have no blocks
        yield {"train.recompute": True}
    if draft.parallel.tp > 1 and not config.parallel.sequence:
        yield {"parallel.sequence": True}
    if draft.parallel.replicas > 1:
        yield {"sharding.group_size": draft.parallel.reducing}
    if draft.parallel.reducing > 1:
        yield from ({"sharding.stage": stage} for stage in range(config.sharding.stage + 1, 4))
    if draft.device == "cuda" and not config.sharding.offload_optimizer:
        yield {"sharding.offload_optimizer": True}
