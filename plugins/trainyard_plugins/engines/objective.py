"""The module that DeepSpeed sees: the network, under its number formats, giving the weighted loss."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainyard.errors import Refused
from trainyard.resolver.plan import Plan
from trainyard_plugins.engines.formats import OpFormats
from trainyard_plugins.engines.regather import replayed_first, saving_no_weights
from trainyard_plugins.mesh import Mesh
from trainyard_plugins.models.blueprint import Blueprint
from trainyard_plugins.tasks import Batch


class _WithSideLoss(torch.autograd.Function):
    """Lets a stage before the last add to the loss: backward through `hidden` brings `loss` its weight."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, loss: Tensor, weight: float) -> Tensor:
        ctx.loss_gradient = torch.full_like(loss, weight)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.loss_gradient, None


class Objective(nn.Module):
    """Every stage has the micro-batches at hand, and takes them in order. Only hidden states travel."""

    def __init__(self, blueprint: Blueprint, plan: Plan, mesh: Mesh) -> None:
        super().__init__()
        self.network, self.mesh = blueprint.network, mesh
        self.formats = OpFormats(plan.config.precision, mesh.device)
        self.saving = saving_no_weights if plan.config.sharding.stage == 3 else nullcontext
        self.batches: Iterator[Batch] = iter(())
        self.loss_weight = 1.0
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=mesh.device)
        train = plan.config.train
        if (train.recompute or train.compile) and not blueprint.blocks:
            raise Refused(
                "This model has no blocks to recompute or compile. Turn train.recompute and train.compile off."
            )
        for block in blueprint.blocks:
            if train.compile:
                block.forward = torch.compile(block.forward)
            if train.recompute:
                forward = replayed_first(block.forward) if plan.config.sharding.stage == 3 else block.forward
                block.forward = partial(self._recomputed, forward)

    def _recomputed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # torch replays the random state, and the op lists are ours to apply again.
        def contexts() -> tuple[Any, Any]:
            return nullcontext(), self.formats.applied()

        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, context_fn=contexts)

    def begin(self, batches: Sequence[Batch], loss_weight: float) -> None:
        self.batches, self.loss_weight = iter(batches), loss_weight
        self.loss_sum.zero_()

    def forward(self, incoming: Tensor) -> Tensor:
        batch = {name: tensor.to(self.mesh.device, non_blocking=True) for name, tensor in next(self.batches).items()}
        with self.formats.applied(), self.saving():
            hidden, loss = self.network(batch, None if self.mesh.is_first_stage else incoming, self.loss_weight)
        if loss is not None and self.mesh.tensor.rank == 0:  # the other tp ranks have the same
            self.loss_sum += loss.detach()
        if hidden is None:
            return loss.float() * self.loss_weight
        hidden = hidden.contiguous()
        return hidden if loss is None else _WithSideLoss.apply(hidden, loss, self.loss_weight)
