"""Token shards in place: the time to step 1 on a small and on a vast corpus, and what one core feeds from them.

The start is timed on sparse files. The feed is timed on 400 MB of real ones, from the page cache, in the run's order.
"""

import os
import statistics
import struct
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.layout import PLAIN
from benchmarks.race import markdown_table
from trainyard.launch.start import check_and_prepare
from trainyard.resolver.checker import Checker
from trainyard_plugins.data.corpus import Corpus
from trainyard_plugins.data.order import Order

SHARD_TOKENS, TURNS, FED_TOKENS, END = 10**8, 3, 5 * 10**7, 256
JOB = ["cluster.device=cpu", "data=tokens", "batch.global_size=8", *PLAIN]


def llm_c_header() -> bytes:
    return struct.pack("<256i", 20240520, 1, SHARD_TOKENS, *[0] * 253)


def first_step(folder: Path, shards: int) -> tuple[float, int]:
    """Returns the seconds from the command's start to its step, and the bytes in its cache."""
    with TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        for number in range(shards):
            with (scratch / f"{number:04d}.bin").open("wb") as file:
                file.write(llm_c_header())
                file.truncate(file.tell() + 2 * SHARD_TOKENS)
        words = [f"data.path={scratch}/*.bin", f"data.cache_dir={scratch}/cache", f"run.dir={scratch}/run"]
        command = [sys.executable, "-m", "trainyard", "train", *JOB, *words, "data.seq_len=256", "train.steps=1"]
        began = time.time()
        subprocess.run(command, check=True, capture_output=True)
        seconds = (scratch / "run" / "metrics.jsonl").stat().st_mtime - began
        return seconds, sum(file.stat().st_size for file in (scratch / "cache").rglob("*") if file.is_file())


def write_shards(folder: Path) -> None:
    """In llm.c's form and in Megatron's, with documents of 700 tokens on average."""
    for number in range(2):
        generator = np.random.default_rng(number)
        tokens = generator.integers(END, size=SHARD_TOKENS, dtype="<u2")
        starts = np.unique(np.append(generator.integers(SHARD_TOKENS, size=SHARD_TOKENS // 700), 0))
        tokens[starts - 1] = END
        (folder / f"llm.c-{number}.bin").write_bytes(llm_c_header() + tokens.tobytes())
        tokens.tofile(folder / f"Megatron-{number}.bin")
        head = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(starts), len(starts) + 1)
        arrays = np.diff(starts, append=SHARD_TOKENS).astype("<i4"), 2 * starts, np.arange(len(starts) + 1)
        (folder / f"Megatron-{number}.idx").write_bytes(head + b"".join(array.tobytes() for array in arrays))


def feed(folder: Path, form: str, seq_len: int) -> float:
    words = [f"data.path={folder}/{form}-*.bin", f"data.cache_dir={folder}/cache", f"data.seq_len={seq_len}"]
    report = check_and_prepare(Checker(launching=True), [*JOB, *words, "model.context=8192"])
    assert report.plan, report.causes
    corpus = Corpus(report.plan)
    order = Order(report.plan, len(corpus))
    corpus.batch([0])  # which imports torch
    began = time.perf_counter()
    tokens = sum(corpus.batch(order.batch(step))["input_ids"].numel() for step in range(FED_TOKENS // (8 * seq_len)))
    return tokens / (time.perf_counter() - began)


def main() -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        turns = [(*first_step(folder, 1), *first_step(folder, 1000)) for _ in range(TURNS)]
        small, small_cache, vast, vast_cache = map(statistics.median, zip(*turns, strict=True))
        rows = [["200 MB", small, 1.0, small_cache / 1e3], ["200 GB", vast, vast / small, vast_cache / 1e3]]
        print(markdown_table(["shards", "step 1, s", "ratio", "cache, kB"], rows), end="\n\n")
        write_shards(folder)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        lengths = (512, 2048, 8192)
        rows = [[form, *(feed(folder, form, size) / 1e6 for size in lengths)] for form in ("llm.c", "Megatron")]
        print(markdown_table(["million tokens/s", *(f"sequences of {size}" for size in lengths)], rows), end="\n\n")


if __name__ == "__main__":
    main()
