"""Weights, gradients and optimizer state: the bytes that do not depend on the batch."""

import math
from dataclasses import dataclass, replace

from trainyard.resolver.estimates.muon import momentum_parameters
from trainyard.resolver.estimates.workload import FP32, Share, Workload

MOMENT_BYTES = {"fp32": FP32, "bf16": 2, "int8": 1 + 1 / 128}  # a block of 128 has a scale of one byte


@dataclass(frozen=True)
class State:
    weights: int
    gradients: int
    optimizer: int  # masters, moments and, under offload, the staging copy of the weights

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer


def holds_only_own_gradients(work: Workload) -> bool:
    """Stage 1 keeps whole gradients until it sends them, which with overlap and one micro-batch is at once."""
    at_once = work.zero["overlap_comm"] and work.batch.accumulation == 1
    return work.sharding.stage >= 2 or (work.sharding.stage == 1 and at_once)


def moment_bytes(work: Workload) -> float:
    """Returns the bytes of one value of a moment in memory. In a checkpoint it is fp32."""
    config = work.config
    return MOMENT_BYTES[config.optimizer.state_dtype] if config.has_effect("optimizer.state_dtype") else FP32


def _frozen_weights(work: Workload, share: Share) -> int:
    """Quantised ones count as so many weights of the usual size."""
    trained, ep = work.trained(share), work.degrees.ep
    dense, experts = share.dense - (0 if work.adapters else trained.dense), share.experts - trained.experts
    saved = (1 - work.quantized_bytes / work.weight_bytes) * share.layers / work.shape.layers
    dense -= int(saved * (work.quantized + (work.quantized_experts if ep == 1 else 0)))
    experts -= int(saved * work.quantized_experts / ep) if ep > 1 else 0
    held = work.shard(replace(share, dense=dense, experts=experts)) if work.sharding.stage == 3 else dense + experts
    return held + (share.matrix if work.quantized else 0)  # one matrix, or one stack, at a time is decoded


def state_bytes(work: Workload, share: Share) -> tuple[State, State]:
    """Returns the bytes on one rank's device, and those on the host for it."""
    sharding, trained = work.sharding, work.trained(share)
    frozen = _frozen_weights(work, share)
    with_momentum = momentum_parameters(work, share)
    share = trained
    shard = work.shard(share)
    updated, with_gradient, resident = (
        shard if is_sharded else share.parameters
        for is_sharded in (sharding.stage >= 1, holds_only_own_gradients(work), sharding.stage == 3)
    )
    weights, gradients = (resident + frozen) * work.weight_bytes, with_gradient * work.gradient_bytes
    # In fp32 the masters are the weights, unless offload keeps them apart.
    has_masters = work.weight_bytes < FP32 or sharding.offload_optimizer or (sharding.offload_param and work.on_gpu)
    moments = math.ceil((updated - with_momentum) * work.moments * moment_bytes(work)) + with_momentum * FP32
    optimizer = updated * FP32 * has_masters + moments
    if sharding.offload_optimizer != sharding.offload_param:
        optimizer += updated * work.weight_bytes

    host_weights = weights if sharding.offload_param else 0
    if not sharding.offload_optimizer:
        return State(weights - host_weights, gradients, optimizer), State(host_weights, 0, 0)
    if sharding.stage == 3:
        return State(weights - host_weights, 0, 0), State(host_weights, gradients, optimizer)
    separate_sum = work.gradient_bytes > work.weight_bytes  # main_grad adds up on the device
    on_device = gradients if separate_sum or not holds_only_own_gradients(work) else 0
    adds_on_host = sharding.stage == 2 and work.batch.accumulation > 1 and not separate_sum
    return State(weights, on_device, 0), State(
        0, shard * (FP32 + (work.weight_bytes if adds_on_host else 0)), optimizer
    )


def checkpoint_bytes(parameters: int, moments: int) -> int:
    return parameters * FP32 * (1 + moments)
