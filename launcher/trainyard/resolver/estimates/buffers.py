"""What DeepSpeed allocates to move weights and gradients."""

from dataclasses import dataclass

from trainyard.resolver.estimates.state import holds_only_own_gradients
from trainyard.resolver.estimates.workload import Share, Workload


@dataclass(frozen=True)
class Buffers:
    """Bytes on one device."""

    persistent: int = 0  # for the whole run
    gathered: int = 0  # stage 3's whole weights, at most
    buckets: int = 0  # from the start of backward
    message: int = 0  # copies of a bucket while it is sent
    largest_message: int = 0  # the same for a tensor that is too large for one
    own_part: int = 0  # the rank's slice of a reduction, beside the gradients that it has already
    sent_in_backward: bool = False


def transient_buffers(work: Workload, share: Share) -> Buffers:
    if work.sharding.stage == 0:  # reduced in place
        return Buffers()
    return _stage_3(work, share) if work.sharding.stage == 3 else _stages_1_and_2(work, work.trained(share))


def _stages_1_and_2(work: Workload, share: Share) -> Buffers:
    sharding, bucket, overlap = work.sharding, work.zero["reduce_bucket_size"], work.zero["overlap_comm"]
    # A bucket's slices are sent where they lie, unless all ranks get all of them.
    is_copied = work.zero["use_multi_rank_bucket_allreduce"] or work.precision.main_grad
    message = min(share.parameters, bucket) * work.gradient_bytes if is_copied and work.degrees.sharding > 1 else 0
    on_device = 0 if sharding.offload_optimizer else work.gradient_bytes
    overhang = _overhang(work, share) * on_device
    own_part = work.shard(share) * on_device + overhang
    if holds_only_own_gradients(work):  # then only a later micro-batch needs a second slice
        own_part = overhang + (own_part if work.batch.accumulation > 1 and not work.precision.main_grad else 0)
    elif overlap:  # what is sent is freed
        own_part, message = max(0, own_part - bucket * work.gradient_bytes), 0
    return Buffers(
        persistent=share.largest * work.weight_bytes if sharding.offload_optimizer else 0,
        buckets=bucket * (2 if overlap else 1) * (work.gradient_bytes if sharding.stage == 1 else work.weight_bytes),
        message=message,
        largest_message=share.largest * work.gradient_bytes if work.gradient_bytes > work.weight_bytes else 0,
        own_part=own_part,
        sent_in_backward=sharding.stage == 2 or overlap,
    )


def _overhang(work: Workload, share: Share) -> int:
    """A rank keeps the whole gradient of a tensor that reaches into its slice. Its two ends cut one each."""
    if work.precision.main_grad or work.degrees.sharding == 1:
        return 0
    return max(0, share.largest - work.shard(share)) + min(share.matrix, share.parameters - work.shard(share))


def _stage_3(work: Workload, share: Share) -> Buffers:
    zero = work.zero
    # Each layer prefetches one more bucket, until the limit on live parameters stops it.
    prefetch, limit = zero["stage3_prefetch_bucket_size"], zero["stage3_max_live_parameters"]
    at_once = max(share.largest, share.block)  # a block is gathered whole
    gathered = max(limit, at_once + min(prefetch, limit)) if prefetch else at_once
    ranks = work.degrees.sharding
    if ranks == 1 and not (work.sharding.offload_param and work.on_gpu):  # the shard is the whole weight
        gathered = 0
    # Whole gradients wait until their block is complete. They are then packed, in the format of the reduction.
    packed = work.gradient_bytes * (2 if work.gradient_bytes > work.weight_bytes else 1)
    received = 0 if work.on_gpu else work.gradient_bytes * (ranks - 1) / ranks
    bucket = min(work.trained(share).block, zero["reduce_bucket_size"])
    return Buffers(
        gathered=min(share.parameters, gathered) * work.weight_bytes,
        message=int(bucket * (work.weight_bytes + packed + received)),
        largest_message=int(work.trained(share).largest * (packed - work.gradient_bytes + received)),
        sent_in_backward=True,
    )
