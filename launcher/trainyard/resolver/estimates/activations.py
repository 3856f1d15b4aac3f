"""What forward keeps for backward, counted tensor by tensor as the models compute them."""

import math
from dataclasses import replace

from trainyard.config.sections.numerics import Precision
from trainyard.plan import Degrees
from trainyard.plan.attention import TILED, tile_queries
from trainyard.plan.shape import loss_chunk_tokens
from trainyard.plan.survey import EAGER
from trainyard.resolver.estimates.fp8 import fp8_parameters, rounding_bytes
from trainyard.resolver.estimates.workload import FP32, Share, Workload, may_ask_for_logits

TILE_COPIES = 4
ONE_RANK = Degrees(dp=1, tp=1, pp=1, ep=1)
PURE = {"fp32": Precision(dtype="fp32"), "bf16": Precision(dtype="bf16")}
INNER_TENSORS = {"gpt2": 2, "gpt_neox": 2, "gpt_oss": 7}  # that an MLP keeps, where it has no fused gate


def _norm(work: Workload, readers: int, parts: int = 1) -> float:
    """Bytes for each element: what the norm keeps, over `parts` ranks, and its output as the next matrices keep it."""
    output = work.activation_bytes * (readers if work.precision.autocasts else 1)  # each makes its own cast
    if work.is_fused or (work.on_gpu and work.is_built_in) or work.shape.mlp_matrices == 2:  # it keeps its input
        return work.weight_bytes / parts + output
    in_fp32 = work.is_built_in or work.shape.family == "gemma2"
    for_gain = 0 if work.adapters else FP32 if in_fp32 else work.weight_bytes  # a frozen gain has no gradient
    return (FP32 + for_gain) / parts + output


def _widths(work: Workload) -> tuple[int, int]:
    """Returns the width of this rank's queries, and that of its keys."""
    shape = work.shape
    return work.own_heads(shape.heads) * shape.head_dim, work.own_heads(shape.kv_heads) * shape.head_dim


def attended_widths(work: Workload) -> tuple[int, int]:
    """Returns the same widths as attention sees them: context ranks fill up the heads, and repeat KV heads."""
    shape, cp = work.shape, work.degrees.cp
    if cp == 1:
        return _widths(work)
    own_heads = -(-work.own_heads(shape.heads) // cp)
    group = math.gcd(shape.heads // shape.kv_heads, own_heads)
    return cp * own_heads * shape.head_dim, cp * own_heads // group * shape.head_dim


def _attention(work: Workload) -> float:
    """Returns the bytes for each token. Only transformers' eager attention keeps a matrix of scores."""
    queries, keys = _widths(work)
    kept = 2 * sum(attended_widths(work))
    if work.degrees.cp > 1:  # the result, once more as it comes back
        kept += queries
    if work.shape.family in ("gpt_neox", "phi3"):  # their v is a view that keeps the unrotated q and k alive
        kept += queries + keys
    head_norms = (queries + keys) * _norm(work, 0) if work.shape.head_norms else 0
    latents = (work.setting("q_lora_rank") + work.setting("kv_lora_rank")) * _norm(work, 1)
    if latents:  # such values are narrower than the keys, so the result is cut from a padded one
        kept += work.own_heads(work.shape.heads) * work.setting("v_head_dim")
    per_head = FP32 + (work.seq_len * (FP32 + work.activation_bytes % FP32) if work.attention == EAGER else 0)
    return kept * work.activation_bytes + work.own_heads(work.shape.heads) * per_head + head_norms + latents


def _attention_scratch(work: Workload) -> int:
    """Returns what the tiled kernel needs for a moment in backward: a few copies of one tile's scores."""
    if work.attention != TILED:
        return 0
    scores_per_query = work.tokens * work.own_heads(work.shape.heads)
    return TILE_COPIES * scores_per_query * min(work.seq_len, tile_queries(scores_per_query)) * FP32


def _products(work: Workload) -> int:
    """Returns the bytes that selective recomputation keeps for each token of a block."""
    shape = work.shape
    queries, keys = _widths(work)
    mlp = (shape.mlp_matrices - 1) * work.own_ffn + shape.hidden
    elements = 2 * queries + 2 * keys + shape.hidden + shape.experts_per_token * mlp
    return elements * work.activation_bytes + work.own_heads(shape.heads) * FP32


def _mlp(work: Workload) -> int:
    """Returns the bytes for each token. Routing is taken to be even."""
    shape = work.shape
    inner = work.own_ffn * INNER_TENSORS.get(shape.family, 3 if work.is_fused else 4) * work.activation_bytes
    if not shape.experts:
        return inner
    routed = (2 + work.precision.autocasts) * shape.hidden * work.activation_bytes  # each visit's input and result
    shared = work.setting("n_shared_experts") * shape.ffn + work.setting("shared_expert_intermediate_size")
    return shape.experts_per_token * (inner + routed) + inner * shared // shape.ffn


def block_bytes(work: Workload) -> int:
    """Returns what one block keeps for one micro-batch."""
    return int(work.tokens * _counted(work) * _measured_over_counted(work))


def _measured_over_counted(work: Workload) -> float:
    """A Hugging Face family was measured whole, on one rank. The count says how the layout and LoRA change that."""
    dtype = "fp32" if work.precision.dtype == "fp32" else "bf16"
    if work.is_built_in or not (work.survey and dtype in work.survey.kept):
        return 1
    per_token, per_pair = work.survey.kept[dtype]
    as_measured = replace(
        work,
        degrees=ONE_RANK,
        stream_parts=1,
        precision=PURE[dtype],
        on_gpu=False,
        adapters=0,
        dropout=False,
        is_fused=True,
    )
    return (per_token + per_pair * work.seq_len) / _counted(as_measured)


def _counted(work: Workload) -> float:
    """Returns the bytes for each token."""
    shape = work.shape
    fused_qkv = shape.mlp_matrices == 2
    parts = work.stream_parts
    stream = _norm(work, 1 if fused_qkv else 3, parts) + _norm(work, 1 if fused_qkv or shape.experts else 2, parts)
    if shape.family == "gemma2":
        stream += 2 * _norm(work, 0) / parts
    if work.dropout:
        stream += 2 * (1 if work.on_gpu and parts == 1 else work.activation_bytes) / parts
    return stream * shape.hidden + _attention(work) + _mlp(work)


def _cast_weights(work: Workload, parameters: int) -> int:
    return parameters * work.activation_bytes if work.precision.autocasts else 0


def _cast_block(work: Workload, share: Share) -> int:
    return _cast_weights(work, max(0, share.block - fp8_parameters(work)))


def kept_bytes(work: Workload, share: Share) -> int:
    """Returns what a stage keeps for one micro-batch."""
    stream = work.tokens * work.shape.hidden
    own_stream = stream * work.weight_bytes // work.stream_parts
    block = own_stream if work.recompute else block_bytes(work) + _cast_block(work, share)
    if work.recompute == "selective":
        block += work.tokens * _products(work)
    return share.layers * block + (int(stream * _norm(work, 1, work.stream_parts)) if share.is_last else own_stream)


def backward_bytes(work: Workload, share: Share) -> int:
    """Returns what lives while backward is in a block: gradients of its widest tensors, and what is recomputed."""
    shape = work.shape
    widest = shape.experts_per_token * max(2 * work.own_ffn, 2 * shape.hidden if shape.experts else 0)
    flowing = work.tokens * (widest * work.activation_bytes + shape.hidden * work.weight_bytes)
    flowing = max(flowing + rounding_bytes(work), _attention_scratch(work))
    if not work.recompute:
        return flowing
    kept_already = work.tokens * _products(work) if work.recompute == "selective" else 0
    return flowing + block_bytes(work) + _cast_block(work, share) - kept_already


def in_flight(work: Workload, share: Share) -> int:
    """Micro-batches between forward and backward, in DeepSpeed's one-forward-one-backward schedule."""
    return min(work.batch.accumulation, work.degrees.pp - share.stage)


def received_bytes(work: Workload, share: Share) -> int:
    """A later stage has a buffer to receive into, a copy for each micro-batch in flight, and a gradient to send."""
    hidden_state = work.tokens * work.shape.hidden * work.weight_bytes // work.stream_parts
    return 0 if share.is_first else (2 + in_flight(work, share)) * hidden_state


DIVERGENCE_COPIES = 10  # of a chunk: both models' logits, what autograd keeps of them, and their gradient


def logits_bytes(work: Workload, share: Share) -> int:
    """Returns the bytes of one chunk, in fp32 beside the format that it was computed in."""
    if not share.is_last or work.config.task.has_score_head:
        return 0
    if work.teacher and not work.whole_logits:
        chunk = min(work.tokens, loss_chunk_tokens(work.vocab_rows, work.shape.hidden))
        hidden = work.tokens * (work.shape.hidden + work.teacher.hidden) * work.activation_bytes
        return chunk * work.shape.vocab * FP32 * DIVERGENCE_COPIES + hidden
    if work.whole_logits:  # and their log-softmax, and its gradient
        # An objective may ask for those of all cp ranks.
        tokens = work.tokens * (work.degrees.cp if may_ask_for_logits(work.config) else 1)
        return tokens * work.shape.vocab * (3 * FP32 + work.activation_bytes % FP32)
    chunk = min(work.tokens, loss_chunk_tokens(work.vocab_rows, work.shape.hidden))
    each = FP32 * (1 + (work.shape.family == "gemma2")) + work.activation_bytes % FP32
    if work.on_gpu or work.config.train.compile:  # the kernel works in place
        each = work.activation_bytes
    of_hidden = (work.tokens + chunk) * work.shape.hidden * work.activation_bytes  # their gradient is formed at once
    return chunk * work.vocab_rows * each + of_hidden + _cast_weights(work, share.head)
