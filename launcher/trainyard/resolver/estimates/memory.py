"""The peak of tensor memory on the fullest device, and on the host."""

from dataclasses import asdict, dataclass

from trainyard.resolver.estimates import activations
from trainyard.resolver.estimates.state import State, checkpoint_bytes, state_bytes
from trainyard.resolver.estimates.workload import Share, Workload

# Beyond this share of a device, the CUDA context, NCCL and fragmentation may not find room.
COMFORTABLE = 0.9


@dataclass(frozen=True)
class Memory:
    """Bytes. The last three count only what they add at the peak: gradients take the room of activations."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int
    buffers: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.logits + self.buffers

    def to_json(self) -> dict[str, int]:
        return {"total_bytes": self.total} | {f"{name}_bytes": size for name, size in asdict(self).items()}


@dataclass(frozen=True)
class HostMemory:
    """Bytes on one node. On the CPU they include the devices' memory."""

    training: int
    saving: int  # loading reads one tensor at a time, and needs less


def device_memory(work: Workload) -> Memory:
    return max((stage_memory(work, share) for share in work.shares), key=lambda memory: memory.total)


def stage_memory(work: Workload, share: Share) -> Memory:
    state = state_bytes(work, share)[0]
    kept, flowing = activations.kept_bytes(work, share), activations.backward_bytes(work, share)
    logits, buffers = activations.logits_bytes(work, share), _standing_buffers(work, share)
    held = kept * activations.in_flight(work, share)
    head_gradient = share.head * work.activation_bytes
    reducing, last_reduction = _reduction_buffers(work, share)
    absent = _absent_gradients(work, share, state)
    moments = (  # activations, logits and buffers: in the loss, as backward begins, as it ends, in the reduction
        (held - absent, logits, buffers + head_gradient),
        (held - absent + flowing, 0, buffers + reducing + _gradient_in_passing(work, share, share.block // 3)),
        (held - kept + flowing, 0, buffers + reducing + _gradient_in_passing(work, share, share.largest)),
        (0, 0, buffers + last_reduction),
    )
    live, chunk, extra = max(moments, key=sum)
    if live < 0:
        chunk, extra = max(0, chunk + min(0, extra + live)), max(0, extra + live)
    return Memory(state.weights, state.gradients, state.optimizer, max(0, live), chunk, extra)


def _absent_gradients(work: Workload, share: Share, state: State) -> int:
    """Stages 1 and 2 make their gradients in backward. With one micro-batch none exist in forward."""
    is_first_backward = work.batch.accumulation <= activations.in_flight(work, share) and work.degrees.pp == 1
    return state.gradients if work.sharding.stage in (1, 2) and is_first_backward else 0


def _gradient_in_passing(work: Workload, share: Share, elements: int) -> int:
    """Autograd forms a whole gradient before it is added to the sum."""
    adds_up = work.sharding.stage != 1 or work.batch.accumulation > 1 or work.precision.main_grad
    return elements * work.weight_bytes * adds_up


def _standing_buffers(work: Workload, share: Share) -> int:
    zero, sharding = work.zero, work.sharding
    if sharding.stage == 3:
        ahead = zero["stage3_prefetch_bucket_size"] + zero["stage3_max_reuse_distance"]
        gathered = min(share.parameters, share.largest + min(ahead, zero["stage3_max_live_parameters"]))
        return (gathered + zero["reduce_bucket_size"]) * work.weight_bytes
    return share.largest * work.weight_bytes * sharding.offload_optimizer


def _reduction_buffers(work: Workload, share: Share) -> tuple[int, int]:
    """During backward, and in the reduction that follows it."""
    stage, bucket = work.sharding.stage, work.zero["reduce_bucket_size"]
    if stage == 0:
        return 0, 0
    message = min(share.parameters, max(bucket, share.largest)) * work.gradient_bytes  # copied to be sent
    if stage == 3:
        return message, message
    buckets = bucket * (1 + work.zero["overlap_comm"]) * (work.gradient_bytes if stage == 1 else work.weight_bytes)
    # The rank's own part of the sum is copied out of the buckets, beside the gradients that exist already.
    own = work.shard(share) * work.gradient_bytes * (not work.sharding.offload_optimizer)
    if stage == 1:
        return buckets, buckets + message + own
    own *= work.batch.accumulation > 1 and not work.precision.main_grad
    return buckets + message + own, buckets + message + own


def host_memory(work: Workload) -> HostMemory:
    """The ranks of a node are taken to be as full as the fullest."""
    training = saving = 0
    for share in work.shares:
        held = state_bytes(work, share)[1].total + (0 if work.on_gpu else stage_memory(work, share).total)
        training = max(training, held * work.procs_per_node)
        # At stage 0 one copy of the model writes it all.
        writers = work.procs_per_node if work.sharding.stage else min(work.procs_per_node, _copy_ranks(work))
        written = checkpoint_bytes(work.shard(share) if work.sharding.stage else share.parameters, work.moments)
        saving = max(saving, held * work.procs_per_node + written * writers)
    return HostMemory(training, saving)


def _copy_ranks(work: Workload) -> int:
    return work.degrees.tp * work.degrees.pp * work.degrees.ep
