"""The smallest cluster of this kind of GPU on which a job fits."""

from collections.abc import Collection, Iterator

from trainyard.resolver.choices.batch import shareable_size
from trainyard.resolver.draft import Draft, Underivable, with_values
from trainyard.resolver.estimates.room import device_room
from trainyard.resolver.estimates.workload import BYTES
from trainyard.resolver.layouts.search import OFFLOAD_KEYS, Values, find_layouts

EVERY_COUNT_UP_TO, MOST_NODES = 64, 4096
USUAL_NODE_GPUS = 8


def fewest_gpus(draft: Draft, pinned: Collection[str]) -> Values | None:
    """Returns the cluster's keys, or None if no size fits. Offload is not added."""
    room = device_room(draft)
    if room is None:
        raise Underivable
    draft = with_values(draft, {name: False for name in OFFLOAD_KEYS if draft.was_chosen(name)})
    config = draft.config
    weights = 0 if config.sharding.offload_param else draft.shape.parameters * BYTES[config.precision.weights]
    node_gpus = draft.procs_per_node if draft.runs_here else config.cluster.procs_per_node or USUAL_NODE_GPUS
    for nodes, per_node in _sizes(node_gpus):
        if weights > nodes * per_node * room:
            continue
        size: Values = {"cluster.nodes": nodes, "cluster.procs_per_node": per_node}
        if config.batch.micro_size and config.batch.accumulation:  # which would move it with dp
            size["batch.global_size"] = draft.global_size
        trial = dict(size)
        if draft.was_chosen("batch.global_size") and not draft.facts.run.plan:  # and would be again, for these ranks
            trial["batch.global_size"] = shareable_size(draft.global_size, nodes * per_node)
        if next(find_layouts(with_values(draft, trial), [*pinned, *OFFLOAD_KEYS]), None):
            return size
    return None


def _sizes(per_node: int) -> Iterator[tuple[int, int]]:
    """Yields parts of one node, then whole nodes: every count at first, and then powers of two."""
    yield from ((1, gpus) for gpus in range(1, per_node))
    for nodes in range(1, MOST_NODES + 1):
        if nodes <= EVERY_COUNT_UP_TO or nodes.bit_count() == 1:
            yield nodes, per_node
