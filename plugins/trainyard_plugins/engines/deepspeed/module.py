"""The module that DeepSpeed sees: the network, under its number formats, giving the weighted loss."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from trainyard.plan import Plan
from trainyard_plugins.base.batch import Batch, DeviceBatch
from trainyard_plugins.base.blueprint import Blueprint
from trainyard_plugins.base.clock import CLOCK
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.engines.autocast import Autocast
from trainyard_plugins.engines.deepspeed.regather import saving_no_weights


def gathered_whole(blueprint: Blueprint, plan: Plan) -> Sequence[nn.Module]:
    """Returns the modules whose weights stage 3 gathers at once. A hook inside a compiled block would cut its graph."""
    return blueprint.blocks if blueprint.blocks_run_whole or plan.config.train.compile else ()


class _WithSideLoss(torch.autograd.Function):
    """Lets a stage before the last add to the loss: backward through `hidden` brings `loss` its weight."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, weight: float) -> Tensor:
        ctx.loss_gradient = torch.full_like(loss, weight)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.loss_gradient, None


class EngineModule(nn.Module):
    """Every stage has the micro-batches at hand, and takes them in order. Only hidden states travel."""

    def __init__(self, blueprint: Blueprint, plan: Plan, mesh: Mesh, autocast: Autocast) -> None:
        super().__init__()
        self.network, self.mesh = blueprint.network, mesh
        self.autocast = autocast
        self.saving = saving_no_weights if plan.config.sharding.stage == 3 else nullcontext
        self.batches: Iterator[Batch] = iter(())
        self.loss_weight = 1.0
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=mesh.device)

    def begin(self, batches: Sequence[Batch], loss_weight: float) -> None:
        self.batches, self.loss_weight = iter(batches), loss_weight
        self.loss_sum.zero_()

    def forward(self, incoming: Tensor, instead: Callable[[], None] | None = None) -> Tensor:
        if instead:
            with self.autocast.applied():
                instead()
            return incoming
        batch = DeviceBatch(next(self.batches), self.mesh.device)
        with CLOCK.part("forward"), self.autocast.applied(), self.saving():
            hidden, loss = self.network(batch, None if self.mesh.is_first_stage else incoming, self.loss_weight)
        if loss is not None and self.mesh.reports_loss:
            self.loss_sum += loss.detach()
        if hidden is None:
            return loss.float() * self.loss_weight
        hidden = hidden.contiguous()
        return hidden if loss is None else _WithSideLoss.apply(hidden, loss, self.loss_weight)
