"""`trainyard sweep --dry-run` against hydra.compose, for each point: python -m benchmarks.sweep_dry_run

Ours is the whole command in a new process: start-up, every rule on every point, and the report. Hydra's is a
warm compose and resolve of a sample of the same points, with no check. Both are counted in CPU time.
"""

import resource
import statistics
import subprocess
import sys
import time

from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

import trainyard
from benchmarks.race import markdown_table
from trainyard.config.tree import BUILT_IN

ROUNDS, SAMPLE = 3, 8


def overrides(points: int) -> list[str]:
    """Four combinations of groups, and a value that is interpolated anew for each point."""
    groups = ["optimizer=adamw,lion", "precision=fp32,bf16"]
    values = ["model.hidden=32,64,96,128,160", f"++train.seed=range({points // 20})"]
    return [*groups, *values, "++model.ffn=${model.hidden}", "++cluster.device=cpu"]


def dry_run_seconds(points: int) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "trainyard", "sweep", "--dry-run", *overrides(points)]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert f"{points:,} points: {points:,} valid" in report, report
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compose_seconds(points: list[list[str]]) -> float:
    started = time.process_time()
    for point in points:
        OmegaConf.to_container(compose("config", point), resolve=True)
    return (time.process_time() - started) / len(points)


def main() -> None:
    points = [checked.point.overrides for checked in trainyard.sweep(overrides(40), dry_run=True).points]
    sample = points[:: len(points) // SAMPLE]
    with initialize_config_dir(str(BUILT_IN), version_base="1.3"):
        compose_seconds(sample[:1])
        rounds = [(compose_seconds(sample), dry_run_seconds(1000), dry_run_seconds(10_000)) for _ in range(ROUNDS)]
    hydra, thousand, ten_thousand = map(statistics.median, zip(*rounds, strict=True))
    gain = statistics.median(theirs / (ours / 1000) for theirs, ours, _ in rounds)
    growth = statistics.median(many / few for _, few, many in rounds)
    rows = [
        ["hydra.compose", 1e3 * hydra, ""],
        ["dry run, 1,000 points", thousand, f"{gain:.0f}x faster a point (target: 40x)"],
        ["dry run, 10,000 points", ten_thousand / 10, f"{growth:.1f}x the time of 1,000 (target: at most 10x)"],
    ]
    print(markdown_table(["", "ms a point", ""], rows))


if __name__ == "__main__":
    main()
