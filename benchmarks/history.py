"""`trainyard list` over a thousand runs, against a `check`; and the page of a run with a million steps."""

import json
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.race import markdown_table

RUNS, STEPS, TURNS = 1000, 10**6, 5
JOB = ["cluster.device=cpu", "model.hidden=32", "model.layers=1", "model.ffn=8", "data.eval_fraction=0.1"]


def seconds_of(*words: object) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "trainyard", *map(str, words)], check=True, capture_output=True)
    return time.perf_counter() - began


def with_many_steps(metrics: Path) -> None:
    first, noise = json.loads(metrics.read_text().partition("\n")[0]), random.Random(0)
    with metrics.open("w") as file:
        for step in range(1, STEPS + 1):
            drawn = {
                name: value * noise.uniform(0.97, 1.03) for name, value in first.items() if isinstance(value, float)
            }
            loss = (2 + 8 * step**-0.25) * noise.uniform(0.97, 1.03) + (3 if step in (314_159, 777_777) else 0)
            file.write(json.dumps(first | drawn | {"step": step, "loss": loss}) + "\n")


def main() -> None:
    with TemporaryDirectory() as name:
        run, copies = Path(name, "run"), Path(name, "runs")
        seconds_of("train", *JOB, "train.steps=200", "batch.global_size=2", "checkpoint.every=100", f"run.dir={run}")
        plan = json.loads((run / "plan.json").read_text())
        for number in range(RUNS):
            plan["config"]["train.seed"] = number
            shutil.copytree(run, copies / str(number), symlinks=True)
            (copies / str(number) / "plan.json").write_text(json.dumps(plan, indent=1))
        turns = [(seconds_of("check"), seconds_of("list", copies)) for _ in range(TURNS)]
        check, listing = map(statistics.median, zip(*turns, strict=True))
        print(markdown_table(["check, s", "list, s", "ratio"], [[check, listing, listing / check]]), end="\n\n")
        with_many_steps(run / "metrics.jsonl")
        row = [seconds_of("report", run), (run / "report.html").stat().st_size / 1e6]
        print(markdown_table(["report, s", "page, MB"], [row]), end="\n\n")


if __name__ == "__main__":
    main()
