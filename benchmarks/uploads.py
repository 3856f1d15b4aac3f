"""What checkpoint.store costs the steps. It needs the tests' S3 server, which then runs on this machine's cores too."""

import os
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.layout import PLAIN
from benchmarks.race import markdown_table
from tests.support.s3 import BUCKET, running_server, variables_for
from trainyard.runs.journal import Tail

STEPS, EVERY, TURNS = 22, 5, 3
JOB = ["cluster.device=cpu", "model.hidden=512", "model.layers=4", "model.ffn=2048", "data.seq_len=256"]
JOB += ["batch.global_size=8", f"train.steps={STEPS}", f"checkpoint.every={EVERY}", *PLAIN]


def run(threads: int, variables: dict[str, str], *words: str) -> tuple[float, int]:
    """Returns the mean step from the first save on, and the bytes of a checkpoint."""
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "trainyard", "train", *JOB, f"run.dir={folder}", *words]
        environment = os.environ | variables | {"OMP_NUM_THREADS": str(threads)}
        subprocess.run(command, env=environment, check=True, capture_output=True)
        records = Tail(Path(folder, "metrics.jsonl")).read()[EVERY:-2]
        size = sum(file.stat().st_size for file in Path(folder).glob(f"checkpoints/step-*{STEPS}/*"))
    return statistics.mean(record["step_seconds"] for record in records), size


def main() -> None:
    rows = []
    with running_server() as server:
        variables = variables_for(server.port)
        for threads in dict.fromkeys((1, os.cpu_count() or 1)):
            turns = []
            for turn in range(TURNS):
                local, size = run(threads, variables)
                stored, _ = run(threads, variables, f"checkpoint.store=s3://{BUCKET}/{threads}-{turn}")
                turns.append((local, stored, stored / local))
            local, stored, ratio = map(statistics.median, zip(*turns, strict=True))
            rows.append([str(threads), size / 1e6 / (EVERY * stored), 1e3 * local, 1e3 * stored, ratio])
    print(markdown_table(["threads", "MB/s sent", "step, ms", "with a store, ms", "ratio"], rows), end="\n\n")


if __name__ == "__main__":
    main()
