"""Runs the wider matrix, and writes docs/support.md from what it measured."""

import itertools
import random
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.race import markdown_table
from tests.support.matrix import accepted_parts, covering, draw, label, run_case

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
PRECISIONS = ("fp32", "bf16", "fp16")
CELL = ("cp", "tp", "pp", "ep", "stage")
ERRORS = ["loss", "gradient norm", "length of the change", "distance"]
INTRODUCTION = """# What combines with what

Written by `make matrix`, from {count} runs on CPU ranks over gloo. None of them ran on a GPU.

Each run takes three SGD steps beside one plain fp32 process. A cell is the largest distance between the two
sets of weights after a step, as a share of that step's change. `parallel.sequence`, `sharding.group_size`, level,
`main_grad`, `delay_scale`, overlap, recomputation, offload, clipping and `optimizer.groups` vary between the runs, so
that every pair of values that `trainyard check` accepts occurs. It refuses pp with stage 2 or 3.
"""
ROUNDING_INTRODUCTION = """
## fp8, Muon and small moments

In {count} more runs, each of these meets every accepted value of every setting above, and each value of the others.
The plain process has torchao's layers under fp8, `torch.optim.Muon` under Muon, and always fp32 moments.
[`verify`'s limits](precision.md#trainyard-verify) judge them. These are the largest relative errors. Under Muon the
distance is that of its matrices, and it is judged in fp32 alone.
"""


def exact_cases():
    """For each layout and precision one case at random, and on top a set that covers all pairs."""
    generator = random.Random(0)
    yield from ((4, case) for case in covering(4, seed=1))
    for world in (4, 8):
        parts = accepted_parts(world, False)
        cells = sorted({tuple(layout[name] for name in CELL) for layout in parts[0]})
        for cell, precision in itertools.product(cells, PRECISIONS):
            if world == 4 or cell[0] * cell[1] * cell[2] == 8 or cell[:3] == (1, 2, 2):
                yield world, draw(parts, generator, [*zip(CELL, cell, strict=True), ("precision", precision)])


def measure(case, world, failed):
    """Returns the largest of each of ERRORS, and adds a case that fails to `failed`."""
    steps, found = run_case(case, world)
    print("FAIL" if found else "ok  ", world, label(case), *found, flush=True)
    if found:
        failed.append(f"- {label(case)} on {world} ranks: {found[0]}")
    errors = [(s.loss.error, s.norm.error, s.change.error, s.muon_distance or s.distance) for s in steps]
    return [max(column) for column in zip(*errors, strict=True)]


def worst(errors):
    return [f"{max(column):.0e}" for column in zip(*errors, strict=True)]


def exact_tables(failed):
    distances, errors, todo = defaultdict(lambda: defaultdict(float)), defaultdict(list), list(exact_cases())
    for world, case in todo:
        dtype = case["precision"]
        row = (world, world // (case["cp"] * case["tp"] * case["pp"]), *(case[name] for name in CELL))
        errors[dtype].append(measure(case, world, failed))
        distances[row][dtype] = max(distances[row][dtype], errors[dtype][-1][-1])
    rows = [[*row, *(f"{cells[dtype]:.0e}" for dtype in PRECISIONS)] for row, cells in sorted(distances.items())]
    return [
        INTRODUCTION.format(count=len(todo)),
        markdown_table(["ranks", "dp", *CELL, *PRECISIONS], rows),
        "\nThe largest relative errors of all these runs:\n",
        markdown_table(["precision", *ERRORS], [[dtype, *worst(errors[dtype])] for dtype in PRECISIONS]),
    ]


def rounding_table(failed):
    errors, todo = defaultdict(list), covering(4, rounding=True)
    for case in todo:
        precision = case["precision"] if case["fp8"] == "none" else "fp8"
        errors[precision, case["optimizer"], case["moments"]].append(measure(case, 4, failed))
    rows = [[*row, len(found), *worst(found)] for row, found in sorted(errors.items())]
    return [
        ROUNDING_INTRODUCTION.format(count=len(todo)),
        markdown_table(["precision", "optimizer", "moments", "runs", *ERRORS], rows),
    ]


def main():
    failed = []
    rounding = rounding_table(failed)
    parts = [*exact_tables(failed), *rounding]
    if failed:
        parts += ["\n## Runs that fail\n", *failed]
    PAGE.write_text("\n".join(parts) + "\n")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
