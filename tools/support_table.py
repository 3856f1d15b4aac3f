"""Runs the wider matrix, and writes docs/support.md from what it measured."""

import random
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.race import markdown_table
from tests.support.matrix import accepted_cases, covering, label, run_case

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
PRECISIONS = ("fp32", "bf16", "fp16")
INTRODUCTION = """# What combines with what

Written by `make matrix`, from {count} runs on CPU ranks over gloo. None of them ran on a GPU.

Each run takes three SGD steps beside one plain fp32 process. A cell is the largest distance between the two
sets of weights after a step, as a share of that step's change. Level, `main_grad`, `delay_scale`, overlap,
recomputation, offload and clipping vary between the runs, so that every pair of their values that
`trainyard check` accepts occurs. It refuses the layouts that are absent: pp with stage 2 or 3, and ep with stage 3.
"""


def cases():
    """For each layout and precision one case at random, and on top a set that covers all pairs."""
    generator = random.Random(0)
    for world in (4, 8):
        cells = defaultdict(list)
        for case in accepted_cases(world):
            if world == 4 or case["tp"] == case["pp"] == 2:
                cells[tuple(case[name] for name in ("tp", "pp", "ep", "stage", "precision"))].append(case)
        assert cells, f"no case runs on {world} ranks"
        yield from ((world, generator.choice(members)) for members in cells.values())
    yield from ((4, case) for case in covering(4, seed=1))


def main():
    distances, failed, errors = defaultdict(dict), set(), defaultdict(list)
    todo = sorted(cases(), key=lambda entry: entry[0])
    for world, case in todo:
        steps, found = run_case(case, world)
        print("FAIL" if found else "ok  ", world, label(case), *found, flush=True)
        row, dtype = (
            (world, world // case["tp"] // case["pp"], *(case[n] for n in ("tp", "pp", "ep", "stage"))),
            case["precision"],
        )
        distances[row][dtype] = max(distances[row].get(dtype, 0), *(step.distance for step in steps))
        errors[dtype] += [(step.loss.error, step.norm.error, step.change.error, step.distance) for step in steps]
        failed |= {(row, dtype)} if found else set()
    rows = [
        [*row, *(f"{cells[dtype]:.0e}{' FAILS' * ((row, dtype) in failed)}" for dtype in PRECISIONS)]
        for row, cells in sorted(distances.items())
    ]
    worst = [[dtype, *(f"{max(column):.0e}" for column in zip(*errors[dtype], strict=True))] for dtype in PRECISIONS]
    parts = [
        INTRODUCTION.format(count=len(todo)),
        markdown_table(["ranks", "dp", "tp", "pp", "ep", "stage", *PRECISIONS], rows),
        "\nThe largest relative errors of all these runs:\n",
        markdown_table(["precision", "loss", "gradient norm", "length of the change", "distance"], worst),
    ]
    PAGE.write_text("\n".join(parts) + "\n")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
