"""Stages 1 and 2: each rank owns one slice of each group's flat buffer."""

from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from torch import Tensor, nn

from trainyard.plan import Plan
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.base.patching import patch, patched
from trainyard_plugins.engines.deepspeed.adapters.base import ZeroAdapter
from trainyard_plugins.state.buffers import FlatBuffer, Segment


class Stage12Adapter(ZeroAdapter):
    def __init__(self, engine: Any, plan: Plan, mesh: Mesh) -> None:
        self.zero, self.mesh = engine.optimizer, mesh
        self.zero.override_loss_scale(1.0)  # the loss arrives scaled
        patch(self.zero, "reduce_gradients", self._reduce_the_rest, takes="pipeline_parallel")
        takes = "small_bucket communication_data_type rank log divide process_group output_bucket"
        patch(self.zero, "allreduce_and_copy", self._reduce_to_owner, takes=takes)
        self._epilogue = patch(self.zero, "independent_gradient_partition_epilogue", self._end_pass, takes="")
        self.flat_buffers = [self._flat_buffer(index) for index in range(len(self.zero.bit16_groups))]
        self.host_gradients: dict[int, Tensor] = {}
        if self.zero.cpu_offload:
            # DeepSpeed would take each gradient's norm and overflow flag during backward, for its own step.
            patch(self.zero, "set_norm_for_param_grad_in_gpu", lambda _: None, takes="param")
            patch(self.zero, "update_offload_overflow_tracker", lambda _: None, takes="grad")
            masters = zip(self.flat_buffers, self.zero.single_partition_of_fp32_groups, strict=True)
            self.host_gradients = {
                self.zero.get_param_id(segment.parameter): segment.of(master.grad)
                for flat_buffer, master in masters
                for segment in flat_buffer.segments
            }

    def _flat_buffer(self, index: int) -> FlatBuffer:
        zero = self.zero
        rank, size = dist.get_rank(zero.real_dp_process_group[index]), zero.partition_size[index]
        segments = []
        for parameter, at in zip(
            zero.round_robin_bit16_groups[index], zero.round_robin_bit16_offsets[index], strict=True
        ):
            low, high = max(at, rank * size), min(at + parameter.numel(), (rank + 1) * size)
            if low < high:
                segments.append(Segment(parameter, low - at, high - low, low - rank * size))
        master = zero.single_partition_of_fp32_groups[index]
        weights = zero.parallel_partitioned_bit16_groups[index][rank].detach()
        if zero.cpu_offload:
            staging = zero.param_buffer_of_bit16_for_cpu_offload_groups[index]
            return FlatBuffer(master.detach(), weights, segments, staging)
        if weights.dtype == torch.float32:  # DeepSpeed's second copy is not needed
            master.data = weights
            for segment in segments:
                segment.parameter._hp_mapping = None  # type: ignore[attr-defined]
        return FlatBuffer(master.detach(), weights, segments)

    def _reduce_the_rest(self, pipeline_parallel: bool = False) -> None:
        """Stage 1's reduction. DeepSpeed's leaves out what has no gradient on this rank, which matches unlike
        buffers across ranks, and with overlap it forgets what only earlier micro-batches used."""
        zero = self.zero
        zero.setup_buckets()
        queued = {identity for bucket in zero.ipg_buckets.values() for *_, identity in bucket.params}
        for index, group in enumerate(zero.bit16_groups):
            for parameter in group:
                identity = zero.get_param_id(parameter)
                if identity not in queued and not zero.params_already_reduced[identity]:
                    self.local_gradient(parameter)
                    zero.reduce_ready_partitions_and_remove_grads(parameter, index)
        zero.overlapping_partition_gradients_reduce_epilogue()

    def _reduce_to_owner(
        self,
        slices: list[Tensor],
        dtype: torch.dtype,
        *,
        rank: int,
        process_group: dist.ProcessGroup,
        output_bucket: list[Tensor | None],
        **_: Any,
    ) -> None:
        """Sums slices of a bucket on the rank that owns them, which over all owners is a reduce-scatter.

        DeepSpeed's own would first make the host wait. It calls this on its reduction stream, after the division.
        """
        message = (slices[0] if len(slices) == 1 else torch.cat(slices)).to(dtype)
        deepspeed.comm.reduce(message, dist.get_global_rank(process_group, rank), group=process_group)
        if slices[0].is_cuda:
            slices[0].record_stream(get_accelerator().current_stream())
        if rank != process_group.rank():
            return
        sums = message.split([len(part) for part in slices])
        for part, total, accumulator in zip(slices, sums, output_bucket, strict=True):
            part.copy_(total)
            if accumulator is not None:
                accumulator.add_(total)

    def _end_pass(self) -> None:
        """With overlap, DeepSpeed would make the host wait after each backward pass. Only the device has to."""
        accelerator = get_accelerator()

        def wait_on_device() -> None:
            accelerator.current_stream().wait_stream(self.zero.reduction_stream)

        with patched(accelerator, "synchronize", wait_on_device):
            self._epilogue()

    def local_gradient(self, parameter: nn.Parameter) -> Tensor:
        if self.zero.get_gradient_for_reduction(parameter) is None:
            zeros = torch.zeros_like(parameter, dtype=self.zero.gradient_accumulation_dtype)
            setattr(parameter, "grad_accum" if self.zero.use_grad_accum_attribute else "grad", zeros)
        return self.zero.get_gradient_for_reduction(parameter)

    def gradients(self) -> list[Tensor]:
        if self.zero.cpu_offload:
            self.zero._wait_for_offload_copies()
            arrived = self.zero._offload_accumulated_param_ids
            for identity, gradient in self.host_gradients.items():
                if identity not in arrived:  # the others were overwritten, which spares a pass that clears them all
                    gradient.zero_()
            return list(self.host_gradients.values())
        views = (view for index in range(len(self.flat_buffers)) for view in self.zero.averaged_gradients[index])
        return [view for view in views if view.numel() and not hasattr(view, "_zero_padding")]

    def clear_gradients(self) -> None:
        zero = self.zero
        zero.micro_step_id = -1
        if zero.use_grad_accum_attribute:  # backward has cleared .grad itself
            zero.zero_grad()
        zero._release_preflattened_grad_buffers()
        zero.averaged_gradients.clear()
        zero.all_grad_tensors.clear()
        if zero.cpu_offload:
            self._clear_host_gradients()

    def _clear_host_gradients(self) -> None:
        zero = self.zero
        for identities in (
            zero._offload_accumulated_param_ids,
            zero._offload_partition_only_param_ids,
            zero._offload_unpublished_param_ids,
            zero._host_owned_compact_partitions,
        ):
            identities.clear()

    def distribute(self) -> None:
        for flat, flat_buffer, group in zip(
            self.zero.bit16_groups_flat, self.flat_buffers, self.zero.real_dp_process_group, strict=True
        ):
            if group.size() > 1:
                deepspeed.comm.all_gather_into_tensor(flat, flat_buffer.weights, group=group)
