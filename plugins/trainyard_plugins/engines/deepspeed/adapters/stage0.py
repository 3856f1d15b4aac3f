"""Stage 0. DeepSpeed has no wrapper that is right here, and none with fp32 gradients, so the buffers are ours."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainyard.plan import Plan
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.base.mesh import Axis, Mesh
from trainyard_plugins.base.patching import patch
from trainyard_plugins.engines.deepspeed.adapters.base import ALIGNMENT, ZeroAdapter
from trainyard_plugins.state.buffers import FlatBuffer, Segment


@dataclass
class Bucket:
    gradient: Tensor
    axis: Axis
    parameters: list[nn.Parameter]
    ready: int = 0

    @property
    def is_complete(self) -> bool:
        return self.ready == len(self.parameters)


class Stage0Adapter(ZeroAdapter):
    replicas_share_the_work = False

    def __init__(self, engine: Any, plan: Plan, mesh: Mesh) -> None:
        self.engine, self.mesh, self.overlap = engine, mesh, plan.deepspeed["zero_optimization"]["overlap_comm"]
        self.flat_buffers, self.buckets = [], list[Bucket]()
        self.views: dict[nn.Parameter, Tensor] = {}
        self.written_to: set[nn.Parameter] = set()
        self.started = 0
        self.in_flight: list[Any] = []
        for group in engine.optimizer.param_groups:
            self._flatten(group["params"], mesh.expert_data if group.get("moe") else mesh.data, plan)
        self._gradients = list(self.views.values())
        # Backward reaches the last layers first. Every rank keeps this order, whichever layers it used.
        order = {parameter: index for index, parameter in enumerate(engine.module.parameters())}
        self.buckets.sort(key=lambda bucket: -order[bucket.parameters[0]])
        for bucket in self.buckets:
            for parameter in bucket.parameters:
                parameter.register_post_accumulate_grad_hook(partial(self._collect, bucket))
        patch(engine, "allreduce_gradients", self._after_backward)

    def _flatten(self, parameters: list[nn.Parameter], axis: Axis, plan: Plan) -> None:
        lengths = [each.numel() + -each.numel() % (ALIGNMENT // each.itemsize) for each in parameters]
        weights = parameters[0].new_zeros(sum(lengths))
        gradient = torch.zeros_like(weights, dtype=DTYPES[plan.config.precision.gradients])
        limit = plan.deepspeed["zero_optimization"]["reduce_bucket_size"]
        segments, offset, bucket_start, members = [], 0, 0, []
        for parameter, length in zip(parameters, lengths, strict=True):
            segment = Segment(parameter, 0, parameter.numel(), offset)
            segments.append(segment)
            parameter.data = segment.of(weights).view_as(parameter)
            self.views[parameter] = segment.of(gradient).view_as(parameter)
            members.append(parameter)
            offset += length
            if offset - bucket_start >= limit or parameter is parameters[-1]:
                self.buckets.append(Bucket(gradient[bucket_start:offset], axis, members))
                bucket_start, members = offset, []
        self.flat_buffers.append(FlatBuffer(weights.float(), weights, segments))

    def _collect(self, bucket: Bucket, parameter: nn.Parameter) -> None:
        if parameter.grad is not None:
            view = self.views[parameter]
            (view.add_ if parameter in self.written_to else view.copy_)(parameter.grad)
            self.written_to.add(parameter)
            parameter.grad = None
        if self.overlap and self.engine.is_gradient_accumulation_boundary():
            bucket.ready += 1
            while self.started < len(self.buckets) and self.buckets[self.started].is_complete:
                self._start_next()

    def _start_next(self) -> None:
        bucket = self.buckets[self.started]
        self.started += 1
        for parameter in bucket.parameters:
            self.local_gradient(parameter)
        if self.mesh.data.size > 1:
            bucket.gradient.div_(self.mesh.data.size)
        if bucket.axis.size > 1 and self.overlap:
            self.in_flight.append(dist.all_reduce(bucket.gradient, group=bucket.axis.group, async_op=True))
        else:
            bucket.axis.sum_(bucket.gradient)

    def _after_backward(self, **_: Any) -> None:
        while self.engine.is_gradient_accumulation_boundary() and self.started < len(self.buckets):
            self._start_next()

    def local_gradient(self, parameter: nn.Parameter) -> Tensor:
        if parameter not in self.written_to:
            self.written_to.add(parameter)
            self.views[parameter].zero_()
        return self.views[parameter]

    def wait(self) -> None:
        while self.in_flight:
            self.in_flight.pop(0).wait()

    def gradients(self) -> list[Tensor]:
        return self._gradients

    def clear_gradients(self) -> None:
        self.written_to.clear()
        self.started = 0
        for bucket in self.buckets:
            bucket.ready = 0

    def distribute(self) -> None:
        """Every rank has made the same update."""
