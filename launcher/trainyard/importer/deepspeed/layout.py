"""Translates the batch, ZeRO and the parallel degrees."""

from typing import Literal

from trainyard.importer.deepspeed.translation import Translation
from trainyard.importer.result import Outcome
from trainyard.resolver.deepspeed.policy import ZERO


def translate(file: Translation) -> None:
    _batch(file)
    switch = file.source.get("zero_optimization")
    if isinstance(switch, bool):  # the oldest form
        stage = int(switch)
        file.write("zero_optimization", "sharding.stage", stage)
    else:
        stage = file.carry(ZERO + "stage", "sharding.stage", 0)
    if stage == 0:
        file.dismiss(ZERO + "overlap_comm", Outcome.UNNEEDED, "DeepSpeed ignores it at stage 0")
    else:
        file.carry(ZERO + "overlap_comm", "sharding.overlap", stage == 3)
    _offload(file, "offload_optimizer", "cpu_offload", ignored=stage == 0)
    _offload(file, "offload_param", "cpu_offload_param", ignored=stage in (0, 1, 2))
    for name, ours in (
        ("tensor_parallel.autotp_size", "parallel.tp"),
        ("pipeline.stages", "parallel.pp"),
        ("expert_parallel.autoep_size", "parallel.ep"),
    ):
        degree = file.read(name, int, ours)
        if degree is not None:
            file.write(name, ours, degree or 1)
    interval = "pipeline.activation_checkpoint_interval"
    blocks = file.read(interval, int, "train.recompute")
    if blocks is not None:
        file.write(interval, "train.recompute", blocks > 0)


def _batch(file: Translation) -> None:
    size = file.carry("train_batch_size", "batch.global_size")
    micro = file.carry("train_micro_batch_size_per_gpu", "batch.micro_size")
    alone = micro and file.is_absent("train_batch_size")
    accumulation = file.carry("gradient_accumulation_steps", "batch.accumulation", 1 if alone else None)
    if not size and not (micro and accumulation) and file.is_absent("train_batch_size"):
        file.remark("train_batch_size", Outcome.ASSUMED, "the file gives no global batch. Set batch.global_size")


def _offload(file: Translation, block: str, old_switch: str, ignored: bool) -> None:
    ours, name = f"sharding.{block}", f"{ZERO}{block}.device"
    device = file.read(name, Literal["none", "cpu", "nvme"], ours)
    switched = file.read(ZERO + old_switch, bool, ours)
    if switched:
        name, device = ZERO + old_switch, "cpu"
    elif switched is not None:
        file.remark(ZERO + old_switch, Outcome.UNNEEDED, "it is off")
    if device in ("cpu", "nvme") and ignored:
        file.dismiss(ZERO + old_switch, Outcome.UNNEEDED, "DeepSpeed ignores it at this stage")
        file.dismiss(ZERO + block, Outcome.UNNEEDED, "DeepSpeed ignores it at this stage")
    elif device in ("cpu", "nvme"):
        file.write(name, ours, True)
        if device == "nvme":
            file.remark(name, Outcome.CHANGED, "there is no NVMe offload, so host memory must hold it")
    else:
        file.dismiss(ZERO + block, Outcome.UNNEEDED, "nothing is offloaded")
