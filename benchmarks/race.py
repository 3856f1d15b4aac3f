"""Times contenders against each other on a machine whose speed drifts.

They take turns in one process, in a new order each round, and a ratio is the median of the rounds' ratios.

    times = race({"ours": Contender(ours.step, prepare=backward), "peer": Contender(peer.step)}, rounds=15)
    print(markdown_table(["ms", "gain"], [[times.milliseconds("ours"), times.speedup("ours", over="peer")]]))
"""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Contender:
    run: Callable[[], object]  # timed
    prepare: Callable[[], object] | None = None  # before each run, not timed


@dataclass(frozen=True)
class Times:
    seconds: dict[str, list[float]]  # by contender, then by round

    def milliseconds(self, name: str) -> float:
        return 1e3 * statistics.median(self.seconds[name])

    def speedup(self, name: str, *, over: str) -> float:
        rounds = zip(self.seconds[name], self.seconds[over], strict=True)
        return statistics.median(theirs / ours for ours, theirs in rounds)

    def fastest(self, names: Iterable[str]) -> str:
        return min(names, key=self.milliseconds)


def race(
    contenders: Mapping[str, Contender],
    *,
    rounds: int,
    warmup: int = 3,
    synchronize: Callable[[], object] = lambda: None,
) -> Times:
    """`synchronize` waits for a device, before the clock starts and before it stops."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    shuffler = random.Random(0)  # the same order on every rank, as contenders may run collectives
    for _ in range(warmup + rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            contender = contenders[name]
            if contender.prepare is not None:
                contender.prepare()
            synchronize()
            start = time.perf_counter()
            contender.run()
            synchronize()
            seconds[name].append(time.perf_counter() - start)
    return Times({name: taken[warmup:] for name, taken in seconds.items()})


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Floats get two decimals."""
    lines = [[f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
