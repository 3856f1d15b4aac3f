"""What Muon changes: its matrices have one moment, and orthogonalising them takes room and time."""

import math
from collections import Counter

from trainyard.plan.groups import ROUND_ELEMENTS
from trainyard.resolver.estimates.workload import FP32, Share, Workload

BF16 = 2
ITERATIONS = 5


def momentum_parameters(work: Workload, share: Share) -> int:
    """Counts the parameters that have Muon's fp32 momentum in place of AdamW's moments, on the fullest rank."""
    shapes, degrees, stage = work.muon_shapes, work.degrees, work.sharding.stage
    if not shapes:
        return 0
    trained = work.trained(share)
    whole = sum(count * (math.prod(shape) // (degrees.ep if len(shape) == 3 else 1)) for shape, count in shapes.items())
    matrices = min(trained.parameters, whole * share.layers // (work.shape.layers * degrees.tp))
    if stage == 0:
        return matrices
    rest = trained.parameters - matrices
    if stage == 3:
        return work.shard(trained) - rest // degrees.sharding
    # Stages 1 and 2 cut one flat buffer, so an embedding falls to few ranks. The output layer is at the other end.
    if degrees.sharding > 1 and share.is_first and not work.shape.tied:
        rest = max(0, rest - trained.head)
    return max(0, work.shard(trained) - rest)


def scratch_bytes(work: Workload) -> int:
    """Returns what a device needs for one round of orthogonalisation."""
    counts = _matrix_counts(work)
    if not counts:
        return 0
    working = BF16 if work.on_gpu or work.cpu_has_bf16 else FP32
    largest = held = 0
    for (rows, columns), count in counts.items():
        size, own = rows * columns, math.ceil(count / _ranks(work))
        stack = min(own, max(1, ROUND_ELEMENTS // size))
        # The matrices, two of their iterates, and the square of their shorter side.
        largest = max(largest, stack * (size * (BF16 + 2 * working) + min(rows, columns) ** 2 * working))
        held += own * size
    is_split = work.sharding.stage == 3 or work.degrees.tp > 1
    # Otherwise a rank holds most of its matrices itself, and only a few arrive in pieces.
    arriving = max(min(held, ROUND_ELEMENTS) if is_split else 0, *map(math.prod, counts))
    return largest + (arriving * BF16 if _ranks(work) > 1 else 0)


def orthogonalising_flops(work: Workload) -> float:
    """Returns the busiest rank's operations in a step."""
    costs = {shape: 2 * ITERATIONS * min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in _matrix_counts(work)}
    total = sum(costs[shape] * count for shape, count in _matrix_counts(work).items())
    return max(total / _ranks(work), *costs.values(), 0)


def _ranks(work: Workload) -> int:
    return work.degrees.reducing * work.degrees.tp * work.degrees.pp


def _matrix_counts(work: Workload) -> Counter[tuple[int, int]]:
    counts = Counter[tuple[int, int]]()
    for (*stack, rows, columns), tensors in work.muon_shapes.items():
        counts[rows, columns] += tensors * math.prod(stack)
    return counts
