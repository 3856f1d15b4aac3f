"""What fp8, small moments and Muon do to learning: the default model, on the source of Python's standard library.

python -m benchmarks.learning [--only moments fp8 muon]
"""

import argparse
import subprocess
import sys
import sysconfig
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from benchmarks.layout import PLAIN
from benchmarks.race import markdown_table
from trainyard.runs.journal import Tail

STEPS = 300
RATES = {"adamw": (3e-4, 1e-3, 3e-3), "muon": (3e-3, 1e-2, 3e-2)}
RATE = "optimizer.lr=1e-3"
SETTINGS = [f"train.steps={STEPS}", "train.eval_every=10", "batch.global_size=16", "data.eval_fraction=0.003"]
SETTINGS += ["data.seq_len=64", "optimizer.betas=[0.9,0.999]", "optimizer.weight_decay=0.01", *PLAIN]
VARIANTS = {
    "moments": ("precision=fp32", ["optimizer.state_dtype=bf16", "optimizer.state_dtype=int8"]),
    "fp8": ("precision=bf16", ["precision.fp8=tensorwise", "precision.fp8=rowwise"]),
}


@cache
def held_out_losses(folder: Path, *overrides: str) -> dict[int, float]:
    """Returns them by step."""
    run = Path(mkdtemp(dir=folder))
    data = ["data=text", f"data.path={folder / 'text.txt'}", f"data.cache_dir={folder / 'cache'}"]
    command = [sys.executable, "-m", "trainyard", "train", *data, *SETTINGS, *overrides, f"run.dir={run}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    records = Tail(run / "metrics.jsonl").read()
    return {record["step"]: record["eval_loss"] for record in records if "eval_loss" in record}


def rounding_table(folder: Path, base: str, variants: list[str]) -> str:
    without = held_out_losses(folder, RATE, base)[STEPS]
    rows = [[base, f"{without:.4f}", ""]]
    for variant in variants:
        loss = held_out_losses(folder, RATE, base, variant)[STEPS]
        rows.append([variant, f"{loss:.4f}", f"{loss / without - 1:+.2%}"])
    return markdown_table(["", f"held-out loss at step {STEPS}", "change"], rows)


def muon_table(folder: Path) -> str:
    runs = {
        (kind, rate): held_out_losses(folder, f"optimizer={kind}", f"optimizer.lr={rate}", "optimizer.weight_decay=0.1")
        for kind, rates in RATES.items()
        for rate in rates
    }
    goal = min(runs["adamw", rate][STEPS] for rate in RATES["adamw"])
    rows = [
        [kind, f"{rate:g}", f"{losses[STEPS]:.4f}", next((step for step in losses if losses[step] <= goal), "")]
        for (kind, rate), losses in runs.items()
    ]
    return markdown_table(["optimizer", "rate", f"held-out loss at step {STEPS}", "reaches AdamW's best at"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=[*VARIANTS, "muon"], default=[*VARIANTS, "muon"])
    chosen = parser.parse_args().only
    with TemporaryDirectory() as scratch:
        folder, sources = Path(scratch), sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        (folder / "text.txt").write_bytes(b"".join(source.read_bytes() for source in sources))
        for name in chosen:
            table = muon_table(folder) if name == "muon" else rounding_table(folder, *VARIANTS[name])
            print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
