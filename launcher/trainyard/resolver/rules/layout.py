"""Parallel degrees and ZeRO."""

import math
from collections.abc import Iterator
from itertools import product

from trainyard.resolver.draft import Draft, divisors
from trainyard.resolver.findings import Changes, Problem
from trainyard.resolver.rules.rule import rule


def lower_degrees(name: str, asked: int, total: int) -> list[Changes]:
    """Returns the smaller degrees that divide `total`, nearest first."""
    return [{name: degree} for degree in reversed(divisors(total)) if degree < asked]


@rule(
    "degrees-fill-world", keys=("parallel.dp", "parallel.tp", "parallel.pp", "cluster.nodes", "cluster.procs_per_node")
)
def degrees_fill_world(draft: Draft) -> Iterator[Problem]:
    """Every rank has one place: dp * cp * tp * pp is the number of ranks."""
    draft.require("parallel.cp")
    asked, world, nodes = draft.config.parallel, draft.world_size, draft.config.cluster.nodes
    names = ["tp", "pp"] if asked.cp == 1 else ["cp", "tp", "pp"]
    degrees = {f"parallel.{name}": getattr(asked, name) for name in names}
    copy, formula = math.prod(degrees.values()), " * ".join(names)
    keys = ("parallel.dp", *degrees, "cluster.nodes", "cluster.procs_per_node")
    if world % copy:
        smaller = ([degree for degree in divisors(world) if degree <= most] for most in degrees.values())
        fitting = [choice for choice in product(*smaller) if world % math.prod(choice) == 0]
        fitting.sort(key=lambda choice: (math.prod(choice), choice), reverse=True)
        fixes: list[Changes] = [
            {name: new for name, new in zip(degrees, choice, strict=True) if new != degrees[name]} for choice in fitting
        ]
        yield Problem(f"{world} ranks cannot be divided into model copies of {formula} = {copy} ranks.", fixes, keys)
    elif asked.dp not in (None, world // copy):
        yield Problem(
            f"dp * {formula} is {(asked.dp or 1) * copy}, and there are {world} ranks on {nodes} node(s).",
            [{"parallel.dp": world // copy}],
            keys,
        )


@rule("pp-within-layers", keys=("parallel.pp", "model.layers"))
def pp_within_layers(draft: Draft) -> Iterator[Problem]:
    """Each stage holds at least one block. The layers need not divide evenly."""
    pp, layers = draft.config.parallel.pp, draft.shape.layers
    if pp > layers:
        yield Problem(f"{layers} layers cannot fill {pp} stages.", lower_degrees("parallel.pp", layers + 1, pp))


@rule("pipeline-zero-stage", keys=("sharding.stage", "parallel.pp"))
def pipeline_zero_stage(draft: Draft) -> Iterator[Problem]:
    """Stages 2 and 3 communicate in every micro-batch, which DeepSpeed's pipeline engine refuses."""
    if draft.config.parallel.pp > 1 and draft.config.sharding.stage > 1:
        yield Problem(
            "DeepSpeed's pipeline engine runs with ZeRO stage 0 or 1 only.", [{"sharding.stage": 1}, {"parallel.pp": 1}]
        )


@rule("ep-divides-dp", keys=("parallel.ep", "parallel.dp"))
def ep_divides_dp(draft: Draft) -> Iterator[Problem]:
    """Experts are shared out among the dp * cp ranks, which exchange their tokens."""
    ep, ranks = draft.parallel.ep, draft.parallel.reducing
    if ranks % ep:
        message = f"{_reducing_ranks(draft)} cannot form groups of ep = {ep}."
        yield Problem(message, lower_degrees("parallel.ep", ep, ranks))


@rule("group-divides-dp", keys=("sharding.group_size", "parallel.dp"))
def group_divides_dp(draft: Draft) -> Iterator[Problem]:
    """Each group holds one whole copy of the state, so the groups are of one size."""
    size, ranks = draft.config.sharding.group_size, draft.parallel.reducing
    if size and draft.config.has_effect("sharding.group_size") and ranks % size:
        sizes = sorted(divisors(ranks), key=lambda other: (other < size, abs(other - size)))  # larger saves memory
        message = f"{_reducing_ranks(draft)} cannot form groups of {size}."
        yield Problem(message, [{"sharding.group_size": other} for other in sizes])


def _reducing_ranks(draft: Draft) -> str:
    return f"{'dp' if draft.parallel.cp == 1 else 'dp * cp'} = {draft.parallel.reducing} ranks"


@rule("ep-divides-group", keys=("parallel.ep", "sharding.group_size"))
def ep_divides_group(draft: Draft) -> Iterator[Problem]:
    """Each group of shards holds one whole copy of the state, and so every expert."""
    ep, size, ranks = draft.parallel.ep, draft.parallel.sharding, draft.parallel.reducing
    if size % ep and ranks % ep == 0:
        larger = [{"sharding.group_size": math.lcm(size, ep)}]
        message = f"A group of {size} ranks cannot hold the experts of ep = {ep} ranks."
        yield Problem(message, [*larger, *lower_degrees("parallel.ep", ep, math.gcd(size, ep))])


@rule("offload-needs-stage", keys=("sharding.stage", "sharding.offload_optimizer", "sharding.offload_param"))
def offload_needs_stage(draft: Draft) -> Iterator[Problem]:
    """DeepSpeed offloads only what it shards. At a lower stage it accepts the setting and ignores it."""
    sharding = draft.config.sharding
    for name, lowest in (("sharding.offload_optimizer", 1), ("sharding.offload_param", 3)):
        if draft.config[name] and sharding.stage < lowest:
            stages = f"{lowest} or higher" if lowest < 3 else str(lowest)
            yield Problem(
                f"{name} needs ZeRO stage {stages}; DeepSpeed would ignore it.",
                [{"sharding.stage": lowest}, {name: False}],
                keys=(name, "sharding.stage"),
            )
