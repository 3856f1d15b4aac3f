"""The peak of memory on the fullest device, and on the host."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

from trainyard.resolver.estimates import activations
from trainyard.resolver.estimates.buffers import transient_buffers
from trainyard.resolver.estimates.muon import scratch_bytes
from trainyard.resolver.estimates.overhead import BAD_SLACK, SLACK, overhead_bytes
from trainyard.resolver.estimates.state import State, checkpoint_bytes, state_bytes
from trainyard.resolver.estimates.tower import STEPS_IN_MEMORY
from trainyard.resolver.estimates.workload import Share, Workload

COMFORTABLE = 0.9  # of a host's memory, or of a disk
SAFE = 0.97  # of a GPU, when its allocator fragments badly


@dataclass(frozen=True)
class Memory:
    """Bytes. What comes and goes in a step counts as at the peak, where gradients take the room of activations."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    logits: int
    buffers: int
    overhead: int  # a GPU's CUDA context, NCCL's buffers and the allocator's slack

    @property
    def tensors(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.logits + self.buffers

    @property
    def total(self) -> int:
        return self.tensors + self.overhead

    def safe_room(self, bad_slack: float = BAD_SLACK) -> int:
        """Returns the least memory of a GPU on which the run is unlikely to die."""
        return int((self.total + (bad_slack - SLACK) * (self.activations + self.logits + self.buffers)) / SAFE)

    def to_json(self) -> dict[str, int]:
        sums = {"total_bytes": self.total, "tensor_bytes": self.tensors}
        return sums | {f"{name}_bytes": size for name, size in asdict(self).items()}


@dataclass(frozen=True)
class HostMemory:
    """Bytes on one node. On the CPU they include the devices' memory."""

    training: int
    saving: int  # loading reads one tensor at a time, and needs less


def device_memory(work: Workload) -> Memory:
    return max((stage_memory(work, share) for share in work.shares), key=lambda memory: memory.total)


def stage_memory(work: Workload, share: Share) -> Memory:
    work = work.with_completions
    state = state_bytes(work, share)[0]
    live, logits, buffers = max(_moments(work, share, state), key=sum)
    if live < 0:  # what the other two hold lies partly where gradients will be
        logits, buffers = max(0, logits + min(0, buffers + live)), max(0, buffers + live)
    live = max(0, live)
    overhead = overhead_bytes(work, live + logits + buffers)
    return Memory(
        state.weights + work.other_models_bytes * share.is_last,
        state.gradients,
        state.optimizer,
        live,
        logits,
        buffers,
        overhead,
    )


def _moments(work: Workload, share: Share, state: State) -> Iterator[tuple[int, int, int]]:
    """Yields activations, logits and buffers beyond the state, at each moment of a step that can be its peak."""
    stage, single_pass = work.sharding.stage, work.batch.accumulation == 1
    kept, flowing = activations.kept_bytes(work, share), activations.backward_bytes(work, share)
    held = kept * activations.in_flight(work, share) + activations.received_bytes(work, share)
    extra = transient_buffers(work, share)
    if tower := work.tower:  # which runs before the text side, and after it in backward
        rows, each = work.batch.micro_size, work.activation_bytes
        of_images = tower.kept_bytes(rows, each, work.recompute)
        yield of_images + tower.running_bytes(rows, each, work.recompute), 0, extra.persistent + extra.gathered
        held += of_images
    share = work.trained(share)
    # Stages 1 and 2 make their gradients in backward, so none exist in a step's first forward.
    absent = state.gradients if stage in (1, 2) and single_pass else 0
    head_gradient = share.head * work.activation_bytes  # formed in forward, with the loss
    forward = extra.persistent + extra.gathered
    if stage == 1 and not single_pass:
        forward += extra.buckets
    yield 0, 0, extra.persistent + scratch_bytes(work)  # the update
    if sampling := work.sampling:
        prompts = flowing + extra.gathered
        yield sampling.cache_bytes + prompts, sampling.logits_bytes, extra.persistent + sampling.gathered_bytes
    yield held - absent, activations.logits_bytes(work, share), forward + head_gradient

    # A gradient is whole before it is added to the sum, or sent. A tied one waits for the embedding's.
    adds_up = stage != 1 or not single_pass or work.precision.main_grad or work.zero["overlap_comm"]
    waiting = head_gradient if work.shape.tied and share.is_first else 0
    backward = extra.persistent + extra.buckets + waiting
    matrix, largest = (size * work.weight_bytes if adds_up else 0 for size in (share.matrix, share.largest))
    yield held + flowing - absent, 0, backward + extra.gathered + max(matrix, 0 if adds_up else head_gradient - waiting)
    sending = extra.sent_in_backward
    if sending:
        freed = kept * min(share.parameters, work.zero["reduce_bucket_size"]) // share.parameters
        ready = backward + extra.gathered + matrix
        yield held + flowing - freed, 0, ready + max(extra.message, extra.own_part)
        yield max(held - kept, held - 2 * freed) + flowing, 0, ready + extra.message + extra.own_part
        if share.head > work.zero["reduce_bucket_size"]:  # too large for a bucket, so it goes at once
            yield (
                held,
                0,
                backward + extra.gathered + head_gradient - waiting + max(extra.largest_message, extra.own_part),
            )
    yield held - kept, 0, backward + largest + (extra.own_part + extra.largest_message if sending else 0)
    if stage == 1 and not sending:  # each gradient is freed as it enters the bucket
        yield (
            0,
            0,
            extra.persistent + max(extra.message, extra.own_part + (extra.message if work.precision.main_grad else 0)),
        )


def host_memory(work: Workload) -> HostMemory:
    """The ranks of a node are taken to be as full as the fullest."""
    training = saving = 0
    for share in work.shares:
        held = state_bytes(work, share)[1].total + (0 if work.on_gpu else stage_memory(work, share).total)
        if work.tower:
            rows = STEPS_IN_MEMORY * work.batch.micro_size * work.batch.accumulation
            held += rows * work.tower.values * work.weight_bytes
        training = max(training, held * work.procs_per_node)
        # At stage 0 one copy of the model writes it all.
        writers = work.procs_per_node if work.sharding.stage else min(work.procs_per_node, _copy_ranks(work))
        saved = work.trained(share)
        own = work.shard(saved) // work.degrees.replicas  # the replicas of a shard share out its writing
        written = checkpoint_bytes(own if work.sharding.stage else saved.parameters, work.moments)
        saving = max(saving, held * work.procs_per_node + written * writers)
    return HostMemory(training, saving)


def _copy_ranks(work: Workload) -> int:
    return work.degrees.tp * work.degrees.pp * work.degrees.ep
