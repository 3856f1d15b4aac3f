"""How much of the device a step uses."""

import resource
import statistics
import sys
import time
from typing import Any

import torch

from trainyard.host.gpus import gpus_called
from trainyard.plan import Plan
from trainyard.runs import journal
from trainyard.runs.folder import RunFolder
from trainyard.units import format_bytes, format_seconds
from trainyard_plugins.base.callback import Callback, RunContext
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.base.products import multiply

TIMED_STEPS = 20  # after which a run says how it compares with its estimate


def step_flops(plan: Plan) -> float | None:
    """Returns those of forward and backward over a full batch, with dense attention and without recomputation."""
    if (shape := plan.shape) is None or plan.trims_padding or plan.config.data.has_prompts:
        return None
    block = shape.attention_parameters + shape.experts_per_token * shape.mlp_parameters
    weights = shape.layers * block + shape.embedding_parameters
    attention = 12 * shape.layers * shape.heads * shape.head_dim * plan.config.data.seq_len
    per_weight = 4 if plan.config.lora.rank else 6  # a frozen weight needs no gradient of its own
    return (per_weight * weights + attention) * plan.batch.global_size * plan.config.data.seq_len


def peak_flops(dtype: str, device: torch.device) -> float:
    """Returns the maker's figure for a GPU that we know, and otherwise the best of a few matrix products."""
    listed = gpus_called(torch.cuda.get_device_name(device)) if device.type == "cuda" else []
    if listed:
        return (listed[0].fp32_tflops if dtype == "fp32" else listed[0].half_tflops) * 1e12
    side = 4096 if device.type == "cuda" else 384
    # A CPU with no half-precision unit is slower in half than in fp32, which is then its peak.
    matrix = torch.ones(side, side, dtype=DTYPES[dtype if device.type == "cuda" else "fp32"], device=device)
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


class Usage(Callback):
    """Adds model FLOPs utilisation and this rank's peak memory to the record, and holds both against the check."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.device, flops = device, step_flops(plan)
        precision = plan.config.precision
        if device.type == "cuda" and precision.dtype == "fp32" and precision.tf32:
            peak = peak_flops("fp16", device) / 2  # the makers' figure for TF32
        else:
            peak = peak_flops(precision.dtype, device) if flops else 1.0
        self.best_seconds = flops and flops / (plan.world_size * peak)
        self.plan, self.folder = plan, RunFolder(plan.config.run.dir or "")
        self.timed: list[dict[str, Any]] = []

    def start(self, run: RunContext) -> None:
        self.folder = RunFolder(run.folder)

    def after_step(self, record: dict[str, Any]) -> None:
        if self.best_seconds:
            record["mfu"] = self.best_seconds / record["step_seconds"]
        if self.device.type == "cuda":
            record["peak_memory_bytes"] = torch.cuda.max_memory_allocated(self.device)
        else:
            unit = 1 if sys.platform == "darwin" else 1024
            record["peak_memory_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
        if len(self.timed) < TIMED_STEPS:
            self.timed.append(record)
            if len(self.timed) == TIMED_STEPS:
                self._compare()

    def finish(self) -> None:
        if 0 < len(self.timed) < TIMED_STEPS:
            self._compare()

    def _compare(self) -> None:
        """The first third of the steps only warm up."""
        plan, last = self.plan, self.timed[-1]
        seconds = statistics.median(record["step_seconds"] for record in self.timed[len(self.timed) // 3 :])
        message = f"A step takes {format_seconds(seconds)}"
        if plan.estimated_step_seconds:
            message += f" (estimated: {format_seconds(plan.estimated_step_seconds)})"
        holder = "tensors" if self.device.type == "cuda" else "process, with Python and torch,"
        message += f". Rank 0's {holder} reached {format_bytes(last['peak_memory_bytes'])}"
        if plan.estimated_bytes:
            message += f" (estimated: {format_bytes(plan.estimated_bytes)} of tensors)"
        figures = {
            "measured_step_seconds": seconds,
            "estimated_step_seconds": plan.estimated_step_seconds,
            "measured_bytes": last["peak_memory_bytes"],
            "estimated_bytes": plan.estimated_bytes,
        }
        journal.append(self.folder.events, {"step": last["step"], "message": f"{message}.", **figures})
