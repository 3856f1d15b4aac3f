"""What a step asks of one rank: seconds at the maker's peak figures, and counts. No fitted constant enters here."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from trainyard.host.gpus import Accelerator
from trainyard.plan.attention import TILED
from trainyard.plan.survey import EAGER
from trainyard.resolver.estimates.activations import attended_widths
from trainyard.resolver.estimates.fp8 import fp8_parameters, rounded_elements
from trainyard.resolver.estimates.muon import orthogonalising_flops
from trainyard.resolver.estimates.state import moment_bytes
from trainyard.resolver.estimates.traffic import Flow, bubble, flows
from trainyard.resolver.estimates.workload import FP32, Share, Workload

# How often an operation reads or writes a tensor of its own width, in forward. Backward takes about twice as many.
FUSED_NORM, PLAIN_NORM, RESIDUAL, ROTARY, GATE, ACTIVATION, ROUTING = 2, 18, 4, 12, 5, 2, 6
FUSED_ROTARY, FUSED_GATE = 2, 3
SCORES, TILED_SCORES, CHUNKED_LOGITS, WHOLE_LOGITS = 4, 7, 4, 6
ADAPTED_LAYER = 4  # an adapter reads its layer's input, and scales its own output and adds it
# The kernels of a block's forward pass.
BLOCK_KERNELS, PLAIN_NORM_KERNELS, ADAPTER_KERNELS, EXPERT_KERNELS = 25, 12, 35, 30
GATHER_KERNELS = 40  # what stage 3's hooks cost the host


class Transfer(NamedTuple):
    link: float  # seconds
    network: float
    hops: float  # calls, each times the doublings of its group


@dataclass(frozen=True, kw_only=True)
class Effort:
    """Of one pipeline stage."""

    gpu: Accelerator
    matrices: float
    fp8_matrices: float
    weight_reads: float  # each micro-batch reads all weights, those of every expert too
    matrix_elements: float  # tokens * hidden / tp
    attention: float
    memory: float  # to add up gradients, and to move scores and logits
    fusable_memory: float  # for the work between the products
    kernels: float
    is_compiled: bool
    transfers: dict[str, Transfer]  # by axis
    overlap_window: float  # the share of the compute behind which dp's traffic can hide
    bubble: float
    ranks: int
    update_memory: float
    update_matrices: float
    host_bytes: float  # of the whole node


def effort(work: Workload, share: Share, gpu: Accelerator) -> Effort:
    config, layers, count = work.config, share.layers, work.batch.accumulation
    tokens, trained = work.tokens * count, work.trained(share)
    peak, bandwidth = 1e12 * _peak_tflops(work, gpu), 1e9 * gpu.memory_gb_per_second
    repeats = work.recompute is True  # selective recomputation keeps the products and attention
    products = product_passes(work) - repeats
    passes = 3 + bool(work.recompute)
    in_fp8 = min(fp8_parameters(work), share.multiplied)
    blocks = 2 * layers * (products + repeats) * tokens
    outside: float = 2 * tokens * (products * share.head + passes * trained.dense * bool(work.adapters))
    if work.tower:
        outside += work.tower.flops(count * work.batch.micro_size, product_passes(work))
    updated = work.shard(trained) if work.sharding.stage else trained.parameters
    update_bytes = updated * (2 * (FP32 + work.moments * moment_bytes(work) + work.gradient_bytes) + work.weight_bytes)
    summed = trained.parameters * (work.weight_bytes + 2 * work.gradient_bytes)
    is_offloaded = work.sharding.offload_optimizer
    return Effort(
        gpu=gpu,
        matrices=(blocks * (share.multiplied - in_fp8) + outside) / peak,
        fp8_matrices=blocks * in_fp8 / (2 * peak),
        weight_reads=count * (products + repeats) * share.parameters * work.weight_bytes / bandwidth,
        matrix_elements=work.tokens * work.shape.hidden / work.degrees.tp,
        # Two products in forward, and five in backward.
        attention=tokens * layers * 2 * (7 + 2 * repeats) * work.span * attended_widths(work)[0] / peak,
        memory=(count * summed + tokens * _score_and_logit_bytes(work, share)) / bandwidth,
        fusable_memory=tokens * layers * passes * _between_products(work) / bandwidth,
        kernels=count * layers * passes * _block_kernels(work),
        is_compiled=config.train.compile,
        transfers={name: _transfer(flow, work, gpu) for name, flow in flows(work, share).items() if flow.ranks > 1},
        overlap_window=_overlap_window(work),
        bubble=bubble(work),
        ranks=work.degrees.reducing * work.degrees.tp * work.degrees.pp,
        update_memory=0 if is_offloaded else update_bytes / bandwidth,
        update_matrices=orthogonalising_flops(work) / (1e12 * gpu.half_tflops),
        host_bytes=work.procs_per_node * (update_bytes * is_offloaded + _offloaded_bytes(work, share, updated)),
    )


def product_passes(work: Workload) -> int:
    """Returns how many products a block's weight takes part in. A frozen one gets no gradient."""
    return (2 if work.adapters else 3) + (work.recompute is True)


def _peak_tflops(work: Workload, gpu: Accelerator) -> float:
    if work.activation_bytes != FP32:
        return gpu.half_tflops
    return gpu.tf32_tflops if work.precision.tf32 else gpu.fp32_tflops


def _has_plain_norms(work: Workload) -> bool:
    """transformers spells out its RMS norm in fp32, and on the CPU ours takes several passes too."""
    return work.shape.mlp_matrices == 3 and not (work.on_gpu and (work.is_built_in or work.is_fused))


def _runs_kernels(work: Workload) -> bool:
    """What the compiler gains on a whole block is fitted to runs without them."""
    return work.is_fused and work.on_gpu and not work.config.train.compile


def _between_products(work: Workload) -> float:
    """Returns the bytes that one token moves in a block's forward pass, outside the products and attention."""
    shape = work.shape
    norm = PLAIN_NORM if _has_plain_norms(work) else FUSED_NORM
    heads = (work.own_heads(shape.heads) + work.own_heads(shape.kv_heads)) * shape.head_dim
    inner = shape.experts_per_token * work.own_ffn
    elements = 2 * (norm + RESIDUAL) * shape.hidden / work.stream_parts
    if shape.mlp_matrices == 3:
        rotary, gate = (FUSED_ROTARY, FUSED_GATE) if _runs_kernels(work) else (ROTARY, GATE)
        elements += (rotary + norm * shape.head_norms) * heads + gate * inner
    else:
        elements += ACTIVATION * inner
    if shape.experts:  # tokens are sorted by expert and back, and once more among those that arrive
        elements += ROUTING * shape.experts_per_token * shape.hidden * (2 if work.degrees.ep > 1 else 1)
    if work.adapters and not work.is_fused:
        elements += ADAPTED_LAYER * (2 * shape.hidden + heads + 2 * inner)
    return elements * work.activation_bytes + rounded_elements(work) * (3 if work.config.train.compile else 6 * FP32)


def _score_and_logit_bytes(work: Workload, share: Share) -> float:
    """Returns those of one token, in all passes. Flash attention keeps its scores out of memory."""
    heads, passes = attended_widths(work)[0] / work.shape.head_dim, 3 + (work.recompute is True)
    scores = 0.0
    if work.attention == TILED:
        scores = TILED_SCORES * FP32 * work.span
    elif work.attention == EAGER:  # which forms the whole square
        scores = SCORES * work.activation_bytes * work.seq_len
    logits = (WHOLE_LOGITS if work.whole_logits else CHUNKED_LOGITS) * FP32 * work.vocab_rows if share.is_last else 0
    return share.layers * passes * heads * scores + logits


def _block_kernels(work: Workload) -> int:
    kernels = BLOCK_KERNELS + PLAIN_NORM_KERNELS * _has_plain_norms(work) + GATHER_KERNELS * (work.sharding.stage == 3)
    return kernels + ADAPTER_KERNELS * bool(work.adapters) + EXPERT_KERNELS * bool(work.shape.experts)


def _transfer(flow: Flow, work: Workload, gpu: Accelerator) -> Transfer:
    degrees, linked = work.degrees, max(work.procs_per_node, gpu.rack_gpus)
    link, hops = flow.bytes / (1e9 * gpu.link_gb_per_second), flow.calls * math.log2(flow.ranks)
    if degrees.reducing * degrees.tp * degrees.pp <= linked or linked % (flow.ranks * flow.stride) == 0:
        return Transfer(link, 0, hops)
    near = min(flow.ranks, max(1, linked // flow.stride))
    # A ring crosses to the next node once, over the cards of all its members there. An exchange goes to each rank.
    leaving = max(1, flow.ranks - near) / (flow.ranks - 1) if flow.is_exchange else 1 / near
    return Transfer(link, flow.bytes * leaving / (1e9 * gpu.network_gbit / 8), hops)


def _overlap_window(work: Workload) -> float:
    """Gradients travel behind backward, which is two thirds of a pass. Stage 3 prefetches in forward too."""
    if not work.zero["overlap_comm"]:
        return 0
    return {2: 2 / 3, 3: 1}.get(work.sharding.stage, 2 / 3 / work.batch.accumulation)


def _offloaded_bytes(work: Workload, share: Share, updated: int) -> float:
    sharding = work.sharding
    gradients = updated * work.gradient_bytes * (work.batch.accumulation if sharding.stage >= 2 else 1)
    weights = 2 * work.shard(share) * work.weight_bytes * work.batch.accumulation
    return gradients * sharding.offload_optimizer + weights * sharding.offload_param
