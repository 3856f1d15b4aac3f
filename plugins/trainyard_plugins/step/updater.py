"""Shares out a rank's slices among the kernels that their treatments ask for."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainyard.config.schema import Config
from trainyard.errors import Refused, did_you_mean
from trainyard.plan import Plan
from trainyard_plugins.optimizers.kernels import Kernel, make_kernel
from trainyard_plugins.optimizers.rules import Rule
from trainyard_plugins.optimizers.rules.muon import MatrixRule
from trainyard_plugins.state.rank_state import RankState
from trainyard_plugins.state.slices import OwnedSlice
from trainyard_plugins.step.groups import Treatment, chosen_rule, refuse_idle_groups, treatment_of
from trainyard_plugins.step.moments import make_shards
from trainyard_plugins.step.muon import MuonKernel
from trainyard_plugins.step.torch_optimizer import TorchOptimizerKernel


@dataclass
class Updater:
    kernel: Kernel
    places: list[int]  # of its slices, among the rank's
    state_names: tuple[str, ...]
    settings: dict[str, Any]  # the kernel's, besides the rate
    rate: float = 1.0  # as a multiple of the schedule's

    def own(self, gradients: Sequence[Tensor]) -> Sequence[Tensor]:
        return gradients if len(self.places) == len(gradients) else [gradients[index] for index in self.places]


def make_updaters(
    plan: Plan,
    state: RankState,
    slices: Sequence[OwnedSlice],
    inner: Collection[str] | None,
    notify: Callable[[str], None],
) -> list[Updater]:
    """A collective. Each slice goes to one updater."""
    config, mesh, rule = plan.config, state.mesh, chosen_rule(plan.config)
    refuse_idle_groups(config, [owned.placement for owned in slices], mesh.host_world)
    treatments = [treatment_of(owned.placement, config, rule, inner) for owned in slices]
    if isinstance(rule, Rule):
        return _element_wise(plan, rule, slices, treatments, notify)
    if isinstance(rule, MatrixRule):
        places = [place for place, treatment in enumerate(treatments) if treatment.rule is rule]
        own, own_treatments = [slices[place] for place in places], [treatments[place] for place in places]
        muon = MuonKernel(plan, mesh, state.flat_buffers[0].master.device, own, own_treatments, notify)
        matrices = Updater(muon, places, rule.state_names, {"momentum": config.optimizer.momentum})
        return [*_element_wise(plan, rule.rest, slices, treatments, notify), matrices]
    if inspect.isclass(rule) and issubclass(rule, torch.optim.Optimizer):
        is_sharded = config.sharding.stage > 0 or plan.parallel.tp * plan.parallel.ep > 1
        kernel = TorchOptimizerKernel(rule, config.optimizer, slices, treatments, is_sharded, mesh.host_world)
        make_shards(plan, slices, [False] * len(slices), kernel.state_names)  # for the state that checkpoints hold
        return [Updater(kernel, list(range(len(slices))), kernel.state_names, {})]
    raise Refused(f"{config.optimizer._target_ or config.optimizer.kind} must be a subclass of torch.optim.Optimizer.")


def _element_wise(
    plan: Plan, rule: Rule, slices: Sequence[OwnedSlice], treatments: Sequence[Treatment], notify: Callable[[str], None]
) -> list[Updater]:
    """Takes the slices of this rule. A kernel has one rate and one decay, which each slice takes or leaves."""
    optimizer, settings = plan.config.optimizer, rule_settings(rule, plan.config)
    by_kernel = defaultdict(list)
    for place, treatment in enumerate(treatments):
        if treatment.rule is rule:
            by_kernel[treatment.rate, treatment.weight_decay or optimizer.weight_decay].append(place)
    updaters = []
    for (rate, decay), places in by_kernel.items():
        decays = [treatments[place].weight_decay > 0 for place in places]
        shards = make_shards(plan, [slices[place] for place in places], decays, rule.state_names)
        kernel = make_kernel(rule, shards, fused=optimizer.fused, notify=notify)
        updaters.append(Updater(kernel, places, rule.state_names, settings | {"weight_decay": decay}, rate))
    return updaters


def rule_settings(rule: Rule, config: Config) -> dict[str, Any]:
    """A built-in rule has keys of its own. Any other takes optimizer.args."""
    optimizer = config.optimizer
    if not config.has_effect("optimizer.args"):
        return {name: getattr(optimizer, name) for name in ("weight_decay", "betas", "eps", "momentum")}
    if unknown := sorted(optimizer.args.keys() - rule.settings.keys()):
        raise Refused(
            f"The rule {rule.name} has no setting {unknown[0]}.{did_you_mean(unknown[0], rule.settings)} "
            f"optimizer.args may set: {', '.join(rule.settings) or 'nothing'}."
        )
    return {"weight_decay": optimizer.weight_decay, **rule.settings, **optimizer.args}
