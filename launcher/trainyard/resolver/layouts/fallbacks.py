"""The layouts in which a run goes on by itself, if the one that was chosen runs out of memory."""

from collections.abc import Iterator
from contextlib import suppress

from trainyard.config.schema import CHOSEN_LAYOUT_KEYS
from trainyard.resolver.choices.layout import best_layout
from trainyard.resolver.draft import Draft, Underivable, with_values
from trainyard.resolver.estimates.memory import device_memory
from trainyard.resolver.estimates.workload import Workload
from trainyard.resolver.job_needs import node_memory_gib
from trainyard.resolver.layouts.saving_memory import memory_saving_changes
from trainyard.resolver.layouts.search import OFFLOAD_KEYS, SEARCHED_KEYS, Values
from trainyard.units import GIB

MOST_FALLBACKS = 8
SHARE = 0.85  # of the estimate that has just proved too low, which the next layout must fit with room to spare


def fallbacks(draft: Draft) -> Iterator[tuple[Values, Draft]]:
    """Yields each with its changes to the one before. None changes what is learned, or a key that the user set."""
    held = [name for name in (*SEARCHED_KEYS, *OFFLOAD_KEYS) if name in draft.validated.given or name in draft.learning]
    if node_memory_gib(draft):  # the job has asked for the host memory of its first layout
        held += OFFLOAD_KEYS
    for _ in range(MOST_FALLBACKS):
        found = _fastest_in_less(draft, held) or memory_saving_changes(draft, held)
        changes = {
            name: found[name]
            for name in CHOSEN_LAYOUT_KEYS
            if found.get(name, draft.config[name]) != draft.config[name]
        }
        if not changes:
            return
        draft = with_values(draft, changes)
        yield changes, draft


def _fastest_in_less(draft: Draft, held: list[str]) -> Values | None:
    if draft.device != "cuda":
        return None
    with suppress(Underivable):
        room = SHARE * device_memory(Workload.of(draft)).total / GIB
        # Offload is slow, so it waits until `memory_saving_changes` has nothing else left.
        return best_layout(with_values(draft, {"check.device_memory_gib": room}), [*held, *OFFLOAD_KEYS])
    return None
