"""The batch triple."""

from collections.abc import Iterator

from trainyard.resolver.draft import Draft, divisors
from trainyard.resolver.findings import WARNING, Changes, Problem
from trainyard.resolver.rules.rule import rule


@rule("batch-divides", keys=("batch.global_size", "batch.micro_size", "batch.accumulation", "parallel.dp"))
def batch_divides(draft: Draft) -> Iterator[Problem]:
    """The global batch is micro_size * accumulation * dp exactly. Rounding it would change what is learned."""
    asked, dp, size = draft.config.batch, draft.parallel.dp, draft.global_size
    given = {name: value for name in ("micro_size", "accumulation") if (value := getattr(asked, name))}
    unit = dp * (asked.micro_size or 1) * (asked.accumulation or 1)
    if size == unit if len(given) == 2 else size % unit == 0:
        return
    fixes: list[Changes] = []
    if size % dp == 0:  # the same global batch, cut another way
        if asked.micro_size:
            micro = max(d for d in divisors(size // dp) if d <= asked.micro_size)
            changed = {"batch.micro_size": micro} if micro != asked.micro_size else {}
            fixes.append(changed | ({"batch.accumulation": size // dp // micro} if asked.accumulation else {}))
        else:
            fixes.append({"batch.accumulation": min(divisors(size // dp), key=lambda d: abs(d - unit // dp))})
    lower = size - size % unit
    sizes = [unit] if len(given) == 2 else sorted({lower or unit, lower + unit}, key=lambda n: abs(n - size))
    fixes += [{"batch.global_size": other} for other in sizes]
    parts = " * ".join([f"dp {dp}", *(f"{name} {value}" for name, value in given.items())])
    yield Problem(
        f"A global batch of {size} is not {'' if len(given) == 2 else 'a multiple of '}{parts}. "
        f"The nearest that would be: {' or '.join(map(str, sorted(sizes)))}.",
        fixes,
    )


@rule("idle-stages", keys=("parallel.pp", "batch.accumulation"), severity=WARNING)
def idle_stages(draft: Draft) -> Iterator[Problem]:
    """With fewer micro-batches than stages the pipeline runs, but is never full."""
    pp, count = draft.parallel.pp, draft.batch.accumulation
    if count < pp:
        yield Problem(
            f"{count} micro-batch(es) leave {pp} stages idle for {(pp - 1) / (count + pp - 1):.0%} of each step. "
            "Use a smaller micro-batch, a larger global batch or fewer stages."
        )
