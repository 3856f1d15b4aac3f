"""Measures the bytes that a rank's tensors really hold."""

import gc
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.operators import call_seeing_inside
from trainyard_plugins.training.trainer import Trainer


def storage_bytes(tensors) -> int:
    storages = (tensor.untyped_storage() for tensor in tensors if tensor is not None)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def living_tensors():
    gc.collect()
    return [found for found in gc.get_objects() if issubclass(type(found), torch.Tensor) and not found.is_meta]


class PeakMeter(TorchDispatchMode):
    """Follows every storage from the op that makes it until it is freed.

    It cannot see what a kernel allocates and frees within one op. And under it autograd adds a tied
    weight's two gradients out of place, which costs a copy that a run does not make.
    """

    def __init__(self, existing):
        super().__init__()
        self.sizes, self.peak = {}, 0
        self.follow(existing)

    def follow(self, values):
        for tensor in values:
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    weakref.finalize(storage, self.sizes.pop, id(storage))
                self.sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(self.sizes.copy().values()))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind.__module__.startswith("torchao") for kind in types):
            return NotImplemented  # its fp8 tensor holds no memory of its own, and what it calls comes here
        result = call_seeing_inside(self, function, args, kwargs)
        self.follow(tree_leaves(result))
        return result


def _gradients(trainer):
    """Wherever DeepSpeed or we keep them."""
    engine = trainer.engine
    held = [p.grad for p in engine.placements] + [getattr(p, "grad_accum", None) for p in engine.placements]
    accumulated = getattr(engine.deepspeed.optimizer, "accumulated_grads_in_cpu", [])
    return [*held, *accumulated, *getattr(engine.state, "host_gradients", {}).values()]


def _sums_on_device(plan):
    return plan.config.precision.gradients != plan.config.precision.dtype


def measure(plan) -> dict[str, int]:
    """Of the second step, when every lasting buffer exists."""
    earlier = [tensor.untyped_storage() for tensor in living_tensors()]  # left by other tests
    foreign = set(map(id, earlier))
    trainer = Trainer(plan)
    engine, seen = trainer.engine, {}
    trainer.step()

    def watch(owner, name, tensors):
        function = getattr(owner, name)

        def noting(*args, **kwargs):
            seen["gradients"] = storage_bytes(tensors())
            return function(*args, **kwargs)

        setattr(owner, name, noting)

    # Stage 1 holds whole gradients until it begins to reduce them.
    if plan.config.sharding.stage == 1 and not plan.wait_for_reduction:
        watch(engine.deepspeed.optimizer, "reduce_gradients", lambda: _gradients(trainer))
    elif plan.config.sharding.stage == 1 and plan.batch.accumulation > 1:
        watch(engine.deepspeed, "set_gradient_accumulation_boundary", lambda: _gradients(trainer))
    elif plan.config.sharding.offload_optimizer and plan.config.sharding.stage == 2 and _sums_on_device(plan):
        zero = engine.deepspeed.optimizer  # it frees that sum once the host has it

        def with_sums():
            return [
                *_gradients(trainer),
                *(group.flat_partition for group in zero.averaged_gradients.values() if group),
            ]

        watch(zero, "_offload_compact_grad_partitions", with_sums)
    else:
        watch(trainer.optimizer, "run", lambda: [*_gradients(trainer), *engine.state.gradients()])
    with PeakMeter(tensor for tensor in living_tensors() if id(tensor.untyped_storage()) not in foreign) as meter:
        trainer.step()

    flat_buffers = engine.state.flat_buffers
    weights = [flat_buffer.weights for flat_buffer in flat_buffers] + [
        weight for weight in engine.placements if not weight.requires_grad
    ]
    state = [
        tensor
        for flat_buffer in flat_buffers
        for tensor in (flat_buffer.master, flat_buffer.staging, *flat_buffer.state.values())
    ]
    seen |= {"weights": storage_bytes(weights), "optimizer": storage_bytes(weights + state) - storage_bytes(weights)}
    trainer.close()
    return seen | {"peak": meter.peak, "pipeline_stage": trainer.mesh.pipe.rank}
