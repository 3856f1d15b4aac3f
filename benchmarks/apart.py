"""Contenders that each run in a process of their own, with one thread."""

import json
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")
_spent = {"seconds": 0.0, "cpu_seconds": 0.0}


def cpu_trainer(words: Sequence[str], scratch: Path) -> Any:
    import torch.distributed as dist

    from trainyard.launch.start import check_and_prepare
    from trainyard.resolver.checker import Checker
    from trainyard_plugins.training.trainer import Trainer

    report = check_and_prepare(Checker(launching=True), [*words, "cluster.device=cpu", f"data.cache_dir={scratch}"])
    assert report.plan and "records-lost" not in [finding.rule for finding in report.findings], report.findings
    os.environ |= {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=0, world_size=1)
    return Trainer(report.plan)


def trl_settings(scratch: Path, lr: float) -> dict[str, Any]:
    """One pass in fp32, with no recomputation and nothing saved."""
    return {
        "output_dir": str(scratch / "trl"),
        "num_train_epochs": 1,
        "learning_rate": lr,
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "model_init_kwargs": {"dtype": "float32"},
    }


def timed(work: Callable[[], Result]) -> Result:
    started, cpu_started = time.perf_counter(), time.process_time()
    result = work()
    _spent["seconds"] += time.perf_counter() - started
    _spent["cpu_seconds"] += time.process_time() - cpu_started
    return result


def hand_in(**more: float) -> None:
    """A contender's last act: it prints what `timed` has counted."""
    print("\n" + json.dumps(_spent | {"peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20} | more))


def results_of(module: str, contenders: Iterable[str]) -> dict[str, dict[str, float]]:
    """Runs the module with this process's arguments, once for each. `gain` is the first one's, by CPU time."""
    results = {}
    for name in contenders:
        command = [sys.executable, "-m", module, *sys.argv[1:], "--contender", name]
        done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        results[name] = json.loads(done.stdout.splitlines()[-1])
    first = next(iter(results.values()))
    return {name: one | {"gain": one["cpu_seconds"] / first["cpu_seconds"]} for name, one in results.items()}


def speeds(results: dict[str, dict[str, float]], count: int, things: str) -> tuple[list[str], list[list[Any]]]:
    """Returns a table's header and rows."""
    header = ["", f"{things}/s", f"{things}/CPU s", "Trainyard's gain, by CPU time", "peak GiB"]
    return header, [
        [name, f"{count / one['seconds']:.3f}", f"{count / one['cpu_seconds']:.3f}", one["gain"], one["peak_gib"]]
        for name, one in results.items()
    ]
