"""Where the best rate lies at each width, with and without model.base_width, on Python's standard library.

    python -m benchmarks.widths [--optimizer muon]

At each width it walks along rates a factor of two apart, from the best one of the width before, until the held-out
loss rises on both sides. The scale is the root mean square of what the last block gives, at the base's best rate.
"""

import argparse
import os
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch.distributed as dist

from benchmarks.layout import PLAIN
from benchmarks.race import markdown_table
from trainyard.launch.start import check_and_prepare
from trainyard.resolver.checker import Checker
from trainyard_plugins.training.trainer import Trainer

WIDTHS, FIRST_EXPONENT = (64, 128, 256, 512), -7
TEXT = Path(sysconfig.get_path("stdlib"))
JOB = [*PLAIN, "cluster.device=cpu", "data=text", f"data.path='{TEXT}/[a-r]*.py'", f"data.eval_path='{TEXT}/sh*.py'"]
JOB += ["model.layers=2", "data.seq_len=64", "batch.global_size=8", "schedule.warmup_fraction=0.1"]


def run(words: list[str]) -> tuple[float, float]:
    report = check_and_prepare(Checker(launching=True), words)
    assert report.plan, report.causes
    trainer, scales = Trainer(report.plan), []
    for _ in range(report.plan.steps):
        trainer.step()
    last_block = trainer.blueprint.blocks[-1]
    with last_block.register_forward_hook(lambda _, __, given: scales.append(given[0].square().mean().sqrt().item())):
        loss = trainer.held_out_metrics()["eval_loss"]
    trainer.close()
    return loss, sum(scales) / len(scales)


def lowest(loss_at: Callable[[int], float], exponent: int) -> int:
    while (best := min((exponent, exponent - 1, exponent + 1), key=loss_at)) != exponent:
        exponent = best
    return exponent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="adamw")
    parser.add_argument("--steps", type=int, default=200)
    asked = parser.parse_args()
    with TemporaryDirectory() as scratch:
        os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "DS_ACCELERATOR": "cpu"}
        dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=0, world_size=1)
        job = [*JOB, f"optimizer={asked.optimizer}", f"train.steps={asked.steps}", f"data.cache_dir={scratch}"]

        @cache
        def result(width: int, exponent: int, is_scaled: bool) -> tuple[float, float]:
            base = [f"model.base_width={WIDTHS[0]}"] if is_scaled else []
            found = run([*job, *base, f"model.hidden={width}", f"optimizer.lr={2.0**exponent}"])
            print(
                f"width {width}, rate 2^{exponent}, µP {is_scaled}: loss {found[0]:.4f}, scale {found[1]:.3g}",
                flush=True,
            )
            return found

        rows, base_best = [], lowest(lambda exponent: result(WIDTHS[0], exponent, True)[0], FIRST_EXPONENT)
        for is_scaled in (True, False):
            best = base_best
            for width in WIDTHS:
                at = (is_scaled or width == WIDTHS[0], width)
                best = lowest(lambda exponent, at=at: result(at[1], exponent, at[0])[0], best)
                loss, scale = result(width, best, at[0])[0], result(width, base_best, at[0])[1]
                rows.append(["µP" if is_scaled else "plain", str(width), f"2^{best}", loss, scale])
    print(markdown_table(["", "width", "best rate", "held-out loss", "scale"], rows), end="\n\n")


if __name__ == "__main__":
    main()
