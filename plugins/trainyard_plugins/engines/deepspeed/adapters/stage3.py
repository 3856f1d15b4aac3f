"""Stage 3: each rank owns one slice of every parameter."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import partition_parameters
from torch import Tensor

from trainyard.plan import Plan
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.base.patching import patch, patched
from trainyard_plugins.engines.deepspeed.adapters.base import ALIGNMENT, ZeroAdapter
from trainyard_plugins.engines.deepspeed.adapters.host_overlap import HostOverlap
from trainyard_plugins.state.buffers import FlatBuffer, Segment


class _GatherAlone:
    """DeepSpeed's gather on one rank leaves each weight where it lies in a flat buffer, and makes the host wait."""

    start = staticmethod(partition_parameters._no_gather_coalesced)

    def __init__(self, params: list[Tensor]) -> None:
        self.handle = self.start(params)
        for parameter in params:
            if parameter.data_ptr() % ALIGNMENT:
                parameter.data = parameter.data.clone()

    def wait(self, **options: Any) -> None:
        """The device waits for the stream of gathers by itself, as it does on several ranks."""
        with patched(get_accelerator(), "resolves_data_dependency", lambda: True):
            self.handle.wait(**options)


class Stage3Adapter(ZeroAdapter):
    def __init__(self, engine: Any, plan: Plan, mesh: Mesh) -> None:
        self.zero, self.mesh = engine.optimizer, mesh
        self.zero.override_loss_scale(1.0)  # the loss arrives scaled
        patch(partition_parameters, "_no_gather_coalesced", _GatherAlone, takes="params")
        sharding = plan.config.sharding
        apart = sharding.offload_optimizer != sharding.offload_param  # masters and weights on different devices
        self.flat_buffers = [self._flat_buffer(index, apart) for index in range(len(self.zero.fp16_groups))]
        # These buffers last for the whole run and, under offload, are on the host already.
        partitions = self.zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        segments: list[Any] = [segment for flat_buffer in self.flat_buffers for segment in flat_buffer.segments]
        self._gradients = [partitions[segment.parameter.ds_id][: segment.length] for segment in segments]
        if stream := self.zero.reduce_and_partition_stream:
            # After each backward pass DeepSpeed would make the host wait. Only the device has to.
            patch(stream, "synchronize", lambda: get_accelerator().current_stream().wait_stream(stream))
        elif plan.wait_for_reduction and mesh.shards.size > 1:
            assert mesh.shards.group is not None
            HostOverlap(self.zero, mesh.shards.group)
        if sharding.offload_optimizer:
            # So DeepSpeed's second, fp32 copy of them is not needed, nor the norms that it takes on the way.
            takes = "param grad_buffer offload_fp32_gradients offload_fp32_offsets"
            patch(self.zero, "_offload_grad_partition_at_boundary", lambda *_: None, takes=takes)
            patch(self.zero, "_offload_grad_partitions_at_boundary", lambda *_: None, takes="params")
            for master in self.zero.fp32_partitioned_groups_flat:
                master.grad = None

    def _flat_buffer(self, index: int, apart: bool) -> FlatBuffer:
        segments, offset = [], 0
        for parameter in self.zero.fp16_groups[index]:
            size = parameter.partition_numel()
            start = size * parameter.ds_zero_partition_rank
            if (length := min(size, parameter.ds_numel - start)) > 0:
                segments.append(Segment(parameter, start, length, offset))
            offset += size
        master = self.zero.fp32_partitioned_groups_flat[index].detach()
        weights = self.zero.fp16_partitioned_groups_flat[index].detach()
        pinned = self.mesh.device.type == "cuda" and master.device.type == "cpu"
        staging = (
            torch.zeros(len(master), dtype=weights.dtype, device=master.device, pin_memory=pinned) if apart else None
        )
        return FlatBuffer(master, weights, segments, staging)

    def end_backward(self) -> None:
        """ZeRO has taken the mean within each group of shards. The groups meet once a step, here."""
        replicas, device = self.mesh.replicas, self.mesh.device
        if replicas.size == 1:
            return
        gradients = self.zero.grad_partitions_flat_buffer
        if gradients.device.type == device.type:
            if stream := self.zero.reduce_and_partition_stream:
                get_accelerator().current_stream().wait_stream(stream)
            replicas.sum_(gradients.div_(replicas.size))
            return
        self.synchronize()  # offloaded gradients may still be on their way to the host
        for part in gradients.split(self.zero.reduce_bucket_size):
            part.copy_(replicas.sum_(part.to(device, non_blocking=True).div_(replicas.size)), non_blocking=True)

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        """DeepSpeed releases no parameter that some module still uses, so each gets a user that is no module."""
        parameters = list(self.zero.module.parameters())
        for parameter in parameters:
            parameter.ds_active_sub_modules.add(None)
        yield
        for parameter in parameters:
            parameter.ds_active_sub_modules.discard(None)
        self.distribute()

    def gradients(self) -> list[Tensor]:
        return self._gradients

    def clear_gradients(self) -> None:
        self.zero._offload_copied_param_ids = set(self.zero._offload_boundary_param_ids)
        self.zero._pre_step()

    def distribute(self) -> None:
        self.zero._partition_all_parameters()  # whatever is still gathered is out of date
        if self.zero.reduce_and_partition_stream:  # then gathers have a stream too, and the update may be under way
            updated = get_accelerator().Event()
            updated.record()
            self.zero._get_param_coordinator().wait_for_external_allgather_dependencies([updated])
        # DeepSpeed would make the host wait for the small parameters that stay whole.
        small = self.zero.persistent_parameters
        with patched(self.zero, "persistent_parameters", []):
            self.zero._post_step(set())
        if small:
            small[0].all_gather_coalesced(small).wait()
