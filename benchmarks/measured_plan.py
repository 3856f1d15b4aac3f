"""Measures once with `plan --measure` on CPU ranks, and holds what `check` then says against runs of other layouts.

python -m benchmarks.measured_plan [OVERRIDE ...]. It needs an idle machine, and exits with 1 if the target is missed.
"""

import argparse
import json
import statistics
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.layout import PLAIN
from benchmarks.race import markdown_table
from trainyard import check
from trainyard.planner.measuring import measure
from trainyard.resolver.checker import Checker
from trainyard.runs.folder import RunFolder

JOB = (
    "cluster.device=cpu cluster.procs_per_node=2 model.hidden=384 model.layers=4 data.seq_len=256 batch.global_size=8 "
    "check.calibration=speeds.json"
)
OTHERS = (
    "sharding.stage=1 batch.micro_size=1",
    "sharding.stage=2 batch.micro_size=1",
    "sharding.stage=3 batch.micro_size=1",
    "sharding.stage=3 batch.micro_size=2 train.recompute=true",
    "sharding.stage=1 batch.micro_size=4 train.recompute=selective",
    "parallel.tp=2 batch.micro_size=2",
    "parallel.pp=2 batch.micro_size=4",
    "parallel.cp=2 batch.micro_size=4",
)
STEPS, TARGET = 9, 0.2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    job = [*JOB.split(), *parser.parse_args().overrides]
    rows = []
    with TemporaryDirectory() as scratch, chdir(scratch):
        command = [sys.executable, "-m", "trainyard", "plan", "--measure", "--json", *job]
        for layout in json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["layouts"]:
            print(f"measured {layout['measured_step_seconds']:.2f} s: {' '.join(layout['overrides'])}")
        for number, other in enumerate(OTHERS):
            overrides = [*job, *PLAIN, *other.split()]
            predicted = check(overrides).to_json()["plan"]["time"]["step_seconds"]
            found = measure(Checker(launching=True), overrides, RunFolder(Path(str(number))), STEPS, sys.stderr)
            if found.seconds is None:
                sys.exit(f"{other}: {found.error}")
            rows.append((other, predicted, found.seconds, predicted / found.seconds - 1))
    print(markdown_table(["layout", "predicted s", "measured s", "error"], rows))
    median = statistics.median(abs(error) for *_, error in rows)
    print(f"median error {median:.0%}")
    return int(median > TARGET)


if __name__ == "__main__":
    sys.exit(main())
