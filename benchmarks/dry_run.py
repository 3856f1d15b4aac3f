"""Times the dry-run's commands from a cold start, against importing what a training script imports.

python -m benchmarks.dry_run [--rounds N]. It exits with 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
from functools import partial

from benchmarks.race import Contender, markdown_table, race

H100S = "precision=bf16 cluster.gpu=h100_80gb cluster.procs_per_node=8"
IMPORTS = "import torch, deepspeed"
COMMANDS = {
    "check": "check",
    "check 8B on 64": f"check model=llama3_8b {H100S} cluster.nodes=8",
    "plan 70B on 1,024": f"plan model=llama3_70b {H100S} cluster.nodes=128",
}
# A command, what it is held against, and the largest share of that one's time that it may take.
TARGETS = (("check", IMPORTS, 1 / 3), ("check 8B on 64", IMPORTS, 1 / 4), ("plan 70B on 1,024", "check 8B on 64", 3.0))


def python(*arguments: str) -> None:
    result = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=os.environ | {"DS_ACCELERATOR": "cpu"}
    )
    if result.returncode:
        sys.exit(f"python {' '.join(arguments)} failed:\n{result.stdout}{result.stderr}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    contenders = {name: Contender(partial(python, "-m", "trainyard", *line.split())) for name, line in COMMANDS.items()}
    contenders[IMPORTS] = Contender(partial(python, "-c", IMPORTS))
    times = race(contenders, rounds=parser.parse_args().rounds, warmup=1)
    rows, missed = [], False
    for name, other, target in TARGETS:
        share = times.speedup(other, over=name)
        missed |= share >= target
        rows.append([name, times.milliseconds(name) / 1e3, other, times.milliseconds(other) / 1e3, share, target])
    print(markdown_table(["command", "seconds", "against", "seconds", "ratio", "target"], rows))
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
