"""Reads a CSV file of measured runs, and describes each as the estimates would. docs/cost-model.md has the columns."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path

from trainyard.errors import Refused
from trainyard.host.gpus import GPUS, Accelerator
from trainyard.plan.survey import EAGER
from trainyard.resolver.checker import Checker
from trainyard.resolver.draft import Underivable
from trainyard.resolver.estimates.effort import Effort
from trainyard.resolver.estimates.memory import Memory, device_memory
from trainyard.resolver.estimates.step_time import efforts
from trainyard.resolver.estimates.workload import Workload

KNOWN_GPUS = GPUS | {
    "a800_80gb": replace(GPUS["a100_80gb"], link_gb_per_second=200),
    "h100_96gb_500w": replace(GPUS["h100_80gb"], memory_gib=95.0, memory_gb_per_second=2400),
}
KEYS = {
    "layers": "model.layers", "hidden": "model.hidden", "heads": "model.heads", "kv_heads": "model.kv_heads",
    "ffn": "model.ffn", "vocab": "model.vocab", "experts": "model.experts", "seq_len": "data.seq_len",
    "micro_batch": "batch.micro_size", "accumulation": "batch.accumulation", "tp": "parallel.tp", "pp": "parallel.pp",
    "cp": "parallel.cp", "ep": "parallel.ep", "zero_stage": "sharding.stage", "gpus_per_node": "cluster.procs_per_node",
}  # fmt: skip
# These frameworks hand whole fp32 logits to the loss. The others fuse it, or split it over tp.
WHOLE_LOGITS = ("hf", "aa-scaling")
RECOMPUTE = {"none": False, "unstated": False, "selective": "selective", "full": True}


@dataclass(frozen=True)
class Run:
    source: str
    group: str
    gpu: Accelerator
    work: Workload  # with the kernels that the run had
    as_config: Workload  # as the built-in decoder would run that layout
    stages: list[Effort]
    memory: Memory
    seconds: float | None  # of a step. None if it ran out of memory
    states_recomputation: bool


def read_runs(path: Path) -> list[Run]:
    checker, runs = Checker(), []
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = list(csv.DictReader(file, restval=""))
    except (OSError, UnicodeError, csv.Error) as error:
        raise Refused(f"{path} cannot be read as CSV in UTF-8: {error}") from None
    for line, row in enumerate(rows, 2):
        cells = {name.strip(): cell.strip() for name, cell in row.items() if name}
        try:
            if any(cells.values()):
                runs.append(_run(cells, checker))
        except KeyError as error:
            raise Refused(f"{path}, line {line}: {error} is a column that it lacks, or an unknown value.") from None
        except (ValueError, ArithmeticError, Underivable) as error:
            raise Refused(f"{path}, line {line}: {str(error) or 'its sizes make no layout'}") from None
    return runs


def _overrides(row: dict[str, str]) -> list[str]:
    values = {key: int(row[column]) for column, key in KEYS.items()} | {
        "cluster.device": "cuda",
        "cluster.nodes": int(row["gpus"]) // int(row["gpus_per_node"]),
        "model.experts_per_token": int(row["experts_per_token"]) or 1,
        "model.tie_embeddings": bool(int(row["tied"])),
        "parallel.sequence": bool(int(row["sequence_parallel"])),
        "sharding.overlap": True,
        "sharding.offload_optimizer": "optimizer" in row["offload"],
        "sharding.offload_param": "param" in row["offload"],
        "train.recompute": RECOMPUTE[row["recompute"]],
        # Published fp8 runs all round in fused kernels: Transformer Engine's, or those of torch.compile.
        "train.compile": bool(int(row["compile"])) or row["precision"] == "fp8",
        "precision": {"fp8": "bf16", "bf16": "bf16", "fp16": "fp16", "fp32": "fp32"}[row["precision"]],
        "precision.fp8": "tensorwise" if row["precision"] == "fp8" else "none",
        "precision.main_grad": row["grad_dtype"] == "fp32",
    }
    return [f"{key}={value}" for key, value in values.items()]


def _run(row: dict[str, str], checker: Checker) -> Run:
    as_config = Workload.of(checker.resolve(_overrides(row)).draft)
    gpu, work = KNOWN_GPUS[row["gpu"]], _as_it_ran(as_config, row)
    gpu = replace(gpu, network_gbit=float(row["network_gbit"] or gpu.network_gbit))
    # An interleaved pipeline has that many times more stages to fill, each as much shorter.
    bubble = (work.degrees.pp - 1) / (work.batch.accumulation * int(row["vpp"]) + work.degrees.pp - 1)
    seconds = None
    if {"ok": True, "oom": False}[row["status"]]:
        seconds = work.batch.global_size * work.seq_len / (int(row["gpus"]) * float(row["tokens_per_s_per_gpu"]))
        if not 0 < seconds < float("inf"):
            raise ValueError("tokens_per_s_per_gpu must be above 0")
    return Run(
        source=row["source"],
        group=f"{row['source']}/{row['group']}",
        gpu=gpu,
        work=work,
        as_config=as_config,
        stages=[replace(stage, bubble=bubble) for stage in efforts(work, gpu)],
        memory=_memory(work, row),
        seconds=seconds,
        states_recomputation=row["recompute"] != "unstated",
    )


def _as_it_ran(work: Workload, row: dict[str, str]) -> Workload:
    """Gives the run its own kernels. Unless it says otherwise, its norms are spelt out as in transformers."""
    shape = replace(work.shape, head_dim=int(row["head_dim"]))
    if row["arch"] == "gpt":
        shape = replace(shape, mlp_matrices=2, family="gpt2")
    elif row["attention"] != "flash2+rms" and not work.config.train.compile:
        shape = replace(shape, family="llama")
    attention_widths = 4 * shape.hidden + 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    widths = attention_widths + shape.mlp_matrices * (shape.hidden + shape.ffn)
    return replace(
        work,
        shape=shape,
        is_fused=False,
        whole_logits=row["framework"].startswith(WHOLE_LOGITS),
        splits_vocab=True,
        attention=EAGER if row["attention"] == "fused_softmax" else work.attention,
        adapters=int(row["lora_rank"]) * shape.layers * widths,
        zero=work.zero | {"overlap_comm": work.sharding.stage >= 2},
    )


def _memory(work: Workload, row: dict[str, str]) -> Memory:
    """DeepSpeed's own bf16 optimizer holds each gradient in bf16 too, beside its sum in fp32."""
    memory = device_memory(work)
    if "deepspeed" in row["framework"] and work.precision.main_grad:
        return replace(memory, gradients=memory.gradients * 3 // 2)
    return memory
