"""`trainyard train` against a hand-written DeepSpeed script: the default model, two CPU ranks, ZeRO-2."""

import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from benchmarks.layout import PLAIN
from benchmarks.race import Contender, markdown_table, race
from trainyard.plan.data import SAMPLE
from trainyard.runs.journal import Tail

STEPS = 60
OURS = ["trainyard", "train", *PLAIN, "cluster.device=cpu", "cluster.procs_per_node=2", "sharding.stage=2"]
THEIRS = ["torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]


def main() -> None:
    step_seconds: dict[str, list[float]] = {"Trainyard": [], "script": []}
    environment = os.environ | {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 2) // 2))}

    def run(name: str, scratch: str) -> None:
        out = mkdtemp(dir=scratch)
        script = [*THEIRS, str(Path(__file__).with_name("hand_written.py")), str(SAMPLE), str(STEPS), out]
        words = script if name == "script" else [*OURS, f"train.steps={STEPS}", f"run.dir={out}"]
        subprocess.run([sys.executable, "-m", *words], env=environment, check=True, capture_output=True)
        step_seconds[name] += [record["step_seconds"] for record in Tail(Path(out, "metrics.jsonl")).read()]

    with TemporaryDirectory() as scratch:
        times = race({name: Contender(partial(run, name, scratch)) for name in step_seconds}, rounds=2, warmup=1)
    ours, theirs = (1e3 * statistics.median(step_seconds[name]) for name in step_seconds)
    whole = [times.milliseconds(name) / 1e3 for name in step_seconds]
    rows = [
        [f"command to exit, {STEPS} steps, s", *whole, times.speedup("Trainyard", over="script")],
        ["median step, ms", ours, theirs, theirs / ours],
    ]
    print(markdown_table(["", "Trainyard", "hand-written DeepSpeed", "gain"], rows), end="\n\n")


if __name__ == "__main__":
    main()
