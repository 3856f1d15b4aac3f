"""The room that a run's checkpoints take."""

import math

from trainyard.resolver.draft import Draft
from trainyard.resolver.estimates.run_time import estimated_step
from trainyard.resolver.estimates.state import checkpoint_bytes
from trainyard.resolver.estimates.workload import moment_count
from trainyard.resolver.facts.timing import WORD_BYTES


def checkpoint_size(draft: Draft) -> int:
    draft.require("optimizer.kind")
    trained = draft.adapter_parameters or draft.shape.parameters - draft.shape.counted_frozen
    return checkpoint_bytes(trained, moment_count(draft))


def cache_bytes_to_come(draft: Draft) -> int:
    data, found = draft.config.data, draft.facts.data
    if found.prepared or found.shards or not found.cache_folder:
        return 0
    tokens = draft.expected_tokens
    if data.max_tokens is not None and draft.config.has_effect("data.max_tokens"):
        limit = sum(data.of_source(number).max_tokens for number in range(data.source_count))  # type: ignore[misc]
        tokens = min(tokens or limit, limit)
    elif data.max_records:  # of unknown length
        return 0
    return max(0, int(WORD_BYTES * tokens) - found.cached_bytes)


def room_for_checkpoints(draft: Draft) -> int:
    run = draft.facts.run
    shares_disk = run.device is not None and run.device == draft.facts.data.cache_device
    taken = cache_bytes_to_come(draft) if shares_disk else 0
    return run.free_bytes - (taken if taken <= run.free_bytes else 0)  # or a rule refuses the cache itself


def steps_between_saves(draft: Draft) -> int:
    settings = draft.config.checkpoint
    intervals = [settings.every, settings.keep_every, draft.steps]
    step = estimated_step(draft) if settings.minutes else None
    if step and step.total:
        intervals.append(math.ceil(60 * settings.minutes / step.total))
    return min(filter(None, intervals))


def _at_once(draft: Draft) -> int:
    """The oldest is removed only when the newest is whole, and one that is on its way to a store stays."""
    settings = draft.config.checkpoint
    return settings.keep + (2 if settings.store else 1)


def surely_fits(draft: Draft, free_bytes: float) -> bool:
    """Needs no estimate of the step's time, which would be a tenth of a sweep's check."""
    settings = draft.config.checkpoint
    return not settings.keep_every and _at_once(draft) * checkpoint_size(draft) <= free_bytes


def checkpoints_to_come(draft: Draft) -> int:
    """Counts how many more there are at once."""
    settings, done, interval = draft.config.checkpoint, draft.facts.run.saved_step, steps_between_saves(draft)
    saves = math.ceil((draft.steps - done) / interval)
    kept_already = min(settings.keep, math.ceil(done / interval))
    milestones = draft.steps // settings.keep_every - done // settings.keep_every if settings.keep_every else 0
    return min(saves, _at_once(draft) - kept_already + milestones)
