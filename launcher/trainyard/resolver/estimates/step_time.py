"""The time of a step: a rank's effort, at the efficiencies that were fitted. docs/cost-model.md explains it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from trainyard.host.gpus import HOPPER_CAPABILITY, RTX_BLACKWELL_CAPABILITY, Accelerator
from trainyard.resolver.estimates.constants import FITTED, Constants
from trainyard.resolver.estimates.effort import Effort, Transfer, effort, product_passes
from trainyard.resolver.estimates.workload import Workload

NOTABLE_WAIT = 0.1  # of a step
DECODING_KERNELS = 40  # of one block, for one token
_COMPUTE = ("matrices", "attention", "memory")
_NAMES = {"matrices": "matrix products", "memory": "memory traffic", "launches": "kernel launches"}
_NAMES |= {axis: f"{axis} traffic" for axis in ("dp", "cp", "tp", "pp", "ep")}


class StepTime(NamedTuple):
    """Seconds, which add up to the step. Traffic counts only where compute waits for it."""

    matrices: float
    attention: float
    memory: float
    launches: float
    stragglers: float
    dp: float
    cp: float
    tp: float
    pp: float
    ep: float
    bubble: float
    update: float
    offload: float
    sampling: float = 0.0  # on the ranks, if every completion has its full length

    @property
    def total(self) -> float:
        return sum(self)


def limit_of(parts: Mapping[str, float]) -> str:
    """Names the longest wait, if that is notable, and otherwise the longest work. Stragglers are no layout's fault."""
    total = sum(parts.values())
    wait = max((name for name in parts if name not in (*_COMPUTE, "stragglers")), key=parts.__getitem__)
    name = wait if parts[wait] >= NOTABLE_WAIT * total else max(_COMPUTE, key=parts.__getitem__)
    return f"{_NAMES.get(name, name)} ({parts[name] / total:.0%})"


def efforts(work: Workload, gpu: Accelerator) -> list[Effort]:
    return [effort(work, share, gpu) for share in work.shares]


def step_time(work: Workload, gpu: Accelerator, constants: Constants = FITTED) -> StepTime:
    time = slowest_stage(efforts(work.with_completions, gpu), constants)
    if work.teacher:  # its forward pass
        share = work.teacher.parameters / work.shape.parameters / product_passes(work)
        time = time._replace(matrices=time.matrices * (1 + share * work.degrees.tp * work.degrees.pp))
    if work.sampling:
        time = time._replace(sampling=sampling_seconds(work, gpu, constants) / work.config.rollout.updates)
    return time


def sampling_seconds(work: Workload, gpu: Accelerator, constants: Constants) -> float:
    """A token takes as long as the slowest of reading weights and cache, multiplying, and launching the kernels."""
    assert work.sampling is not None
    shape, sampling, rollout, share = work.shape, work.sampling, work.config.rollout, work.shares[0]
    prompts = work.batch.global_size / work.degrees.dp
    flops = (gpu.fp32_tflops if work.precision.dtype == "fp32" else gpu.half_tflops) * 1e12
    product = 2 * (share.multiplied * shape.layers + share.head) / (flops * constants.matrix_efficiency)
    weights, filled = shape.parameters * work.weight_bytes, 1 - rollout.max_tokens / (2 * work.seq_len)
    reads = (weights + filled * sampling.cache_bytes) / (gpu.memory_gb_per_second * 1e9 * constants.memory_efficiency)
    token = max(reads, sampling.rows * product, DECODING_KERNELS * shape.layers * constants.launch_seconds)
    if work.sharding.stage == 3 and work.degrees.sharding > 1 and not sampling.gathered_bytes:
        token += weights / (gpu.link_gb_per_second * 1e9 * constants.link_efficiency)
    waves = math.ceil(prompts * rollout.samples / sampling.rows)
    return waves * rollout.max_tokens * token + prompts * work.config.data.seq_len * product


def slowest_stage(stages: list[Effort], constants: Constants) -> StepTime:
    return max((_stage_time(stage, constants) for stage in stages), key=sum)


def _stage_time(stage: Effort, constants: Constants) -> StepTime:
    if HOPPER_CAPABILITY <= stage.gpu.capability < RTX_BLACKWELL_CAPABILITY:
        of_matrices, of_attention = constants.hopper_matrix_efficiency, constants.hopper_attention_efficiency
    else:
        of_matrices, of_attention = constants.matrix_efficiency, constants.attention_efficiency
    matrices = (stage.matrices + stage.fp8_matrices / constants.fp8_share) / of_matrices
    matrices *= 1 + constants.half_speed_elements / stage.matrix_elements
    matrices = max(matrices, stage.weight_reads / constants.memory_efficiency)
    attention = stage.attention / of_attention
    unfused = constants.compiled_traffic if stage.is_compiled else 1
    memory = (stage.memory + stage.fusable_memory * unfused) / constants.memory_efficiency
    launches = stage.kernels * unfused * constants.launch_seconds
    if not stage.gpu.is_cpu:  # the host runs ahead, and holds up only a GPU that it cannot keep busy
        launches = max(0, launches - matrices - attention - memory)
    compute = matrices + attention + memory + launches
    stragglers = compute * constants.straggling * math.log2(stage.ranks)

    waits = {name: _seconds(transfer, constants) for name, transfer in stage.transfers.items()}
    dp = waits.pop("dp", 0)
    dp += waits.pop("replicas", 0) - constants.hidden_share * min(dp, compute * stage.overlap_window)
    bubble = (compute + stragglers + sum(waits.values())) * stage.bubble / (1 - stage.bubble)
    update = stage.update_memory / constants.memory_efficiency + stage.update_matrices / of_matrices
    offload = stage.host_bytes / constants.host_bytes_per_second
    cp, tp, pp, ep = (waits.get(name, 0) for name in ("cp", "tp", "pp", "ep"))
    return StepTime(matrices, attention, memory, launches, stragglers, dp, cp, tp, pp, ep, bubble, update, offload)


def _seconds(transfer: Transfer, constants: Constants) -> float:
    flowing = max(transfer.link / constants.link_efficiency, transfer.network / constants.network_efficiency)
    return flowing + transfer.hops * constants.latency_seconds
