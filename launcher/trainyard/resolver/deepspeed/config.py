"""The config that DeepSpeed gets.

Clipping and loss scaling are applied by our own step. They are written out all the same, as
DeepSpeed's defaults differ by wrapper, and a missing gradient_clipping means 1.0.
"""

import math
from typing import Any

from trainyard.config.settings import flatten, nest
from trainyard.plan import Degrees
from trainyard.plan.shape import Shape
from trainyard.resolver.deepspeed.policy import ZERO, tuning_values
from trainyard.resolver.draft import Draft

LARGEST_BUCKET = 50_000_000  # DeepSpeed's own default of 5e8 elements is allocated whatever the model
SMALLEST_BUCKET = 1_000_000
LARGEST_BLOCK = 500_000_000  # that travels as one message at stages 1 and 2, which allocate two


def deepspeed_config(draft: Draft) -> dict[str, Any]:
    return nest(dict(flatten(planned_config(draft))) | tuning_values(draft.config))


def zero_settings(draft: Draft) -> dict[str, Any]:
    """The flat inside of zero_optimization, with the user's tuning."""
    tuned = tuning_values(draft.config)
    return _zero(draft) | {name.removeprefix(ZERO): value for name, value in tuned.items() if name.startswith(ZERO)}


def planned_config(draft: Draft) -> dict[str, Any]:
    """Without the user's own `deepspeed` keys."""
    precision, clipping, batch = draft.config.precision, draft.config.clipping, draft.batch
    config: dict[str, Any] = {
        # DeepSpeed knows only ZeRO's group of ranks, and takes each of them for a copy with sequences of its own.
        "train_batch_size": batch.micro_size * batch.accumulation * draft.parallel.sharding,
        "train_micro_batch_size_per_gpu": batch.micro_size,
        "gradient_accumulation_steps": batch.accumulation,
        "gradient_clipping": clipping.max_norm if clipping.kind == "global_norm" else 0,
        "bf16": {"enabled": precision.weights == "bf16"},
        "fp16": {"enabled": precision.weights == "fp16"},
        "data_types": {"grad_accum_dtype": precision.gradients},
        "communication_data_type": precision.gradients,
        "zero_optimization": _zero(draft),
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    if precision.weights == "fp16":
        scale = precision.loss_scale
        config["fp16"] |= {
            "loss_scale": 0 if scale.dynamic else scale.initial,
            "initial_scale_power": max(0, round(math.log2(scale.initial))),
            "loss_scale_window": scale.window,
            "hysteresis": scale.hysteresis,
            "min_loss_scale": math.ceil(scale.minimum),  # DeepSpeed takes whole numbers only
        }
    if draft.parallel.pp > 1:
        config["pipeline"] = {"pipe_partitioned": False, "grad_partitioned": False}
    return config


def _zero(draft: Draft) -> dict[str, Any]:
    sharding, shape, degrees = draft.config.sharding, draft.known_shape, draft.parallel
    bucket = LARGEST_BUCKET
    if shape:
        local = math.ceil(shape.parameters / (degrees.tp * degrees.pp))
        bucket = min(LARGEST_BUCKET, max(local // 8, min(local, SMALLEST_BUCKET)))
        if sharding.stage in (1, 2) and draft.wait_for_reduction and not draft.config.lora.rank:
            bucket = max(bucket, min(LARGEST_BLOCK, _block(shape, degrees)))
    zero: dict[str, Any] = {
        "stage": sharding.stage,
        "overlap_comm": draft.wait_for_reduction,
        "reduce_bucket_size": bucket,
    }
    if sharding.stage in (1, 2):
        zero["use_multi_rank_bucket_allreduce"] = False  # each slice goes to its owner alone
        zero["parameter_alignment"] = True
    if sharding.stage == 3:
        zero |= _stage_3(shape, degrees, bucket)
        # Our engine keeps no gathered weight for backward. DeepSpeed's layer also spares O1's casts of them.
        zero["memory_efficient_linear"] = draft.config.precision.autocasts
    for name in ("offload_optimizer", "offload_param"):
        if getattr(sharding, name):
            zero[name] = {"device": "cpu", "pin_memory": draft.device == "cuda"}
    return zero


def _block(shape: Shape, degrees: Degrees) -> int:
    """Counts a rank's parameters of the largest block. tp leaves the router and the norms whole."""
    elsewhere = shape.experts * shape.mlp_parameters * (degrees.ep - 1) // degrees.ep
    whole = min(shape.block_parameters // 8, (shape.experts + 8) * shape.hidden)
    return math.ceil((max(shape.block_parameters - elsewhere, whole) + whole * (degrees.tp - 1)) / degrees.tp)


def _stage_3(shape: Shape | None, degrees: Degrees, bucket: int) -> dict[str, Any]:
    """Sizes the messages to one block, and prefetches at least the next."""
    if shape is None:
        block, live, persistent = bucket, 4 * bucket, 10_000
    else:
        block, persistent = _block(shape, degrees), 10 * shape.hidden
        head = math.ceil(shape.embedding_parameters / (degrees.tp if shape.family == "decoder" else 1))
        # Just under the last two blocks and the head. With more room DeepSpeed looks on into backward while it still
        # holds the last block but one, and then never prefetches that.
        live = 2 * block + max(0, head - block // 8)
        bucket = 2 * block  # a limit only: the adapter sends each block's gradients by themselves
    return {
        "reduce_bucket_size": bucket,
        "contiguous_gradients": False,  # the reduction packs its own message, so this would be a second copy
        "stage3_prefetch_bucket_size": block,
        "stage3_max_reuse_distance": block,
        "stage3_max_live_parameters": live,
        "stage3_param_persistence_threshold": persistent,
    }
