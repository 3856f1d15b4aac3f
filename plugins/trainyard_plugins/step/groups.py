"""Which rule, rate and decay each parameter gets."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from trainyard.config.schema import Config
from trainyard.errors import Refused
from trainyard.plan.groups import STACKED_BIAS, first_match, idle_groups, is_block_matrix, takes_muon
from trainyard.plan.width import scales_of
from trainyard.registry import load_plugin
from trainyard_plugins.base.boxes import Placement
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.optimizers.rules.muon import MatrixRule


@dataclass(frozen=True)
class Treatment:
    rule: Any  # a Rule, a MatrixRule, or a subclass of torch.optim.Optimizer
    rate: float  # as a multiple of the schedule's
    weight_decay: float


def chosen_rule(config: Config) -> Any:
    return load_plugin("optimizers", config.optimizer.kind, config.optimizer._target_)


def treatment_of(placement: Placement, config: Config, rule: Any, inner: Collection[str] | None) -> Treatment:
    """`rule` is the chosen one. `inner` names the blocks' matrices, where their names do not show it."""
    name, shape, optimizer = placement.name, placement.full_shape, config.optimizer
    group = first_match(optimizer.groups, name)
    if isinstance(rule, MatrixRule):
        is_inner = is_block_matrix(name, shape) if inner is None else name in inner
        rule = rule if takes_muon(group, shape, is_inner and not placement.holds_vectors) else rule.rest
    decays = len(shape) >= 2 and not placement.holds_vectors and not re.search(STACKED_BIAS, name)
    decay = optimizer.weight_decay if decays else 0.0
    rate = 1.0
    if group is not None:
        rate, decay = group.get("lr", optimizer.lr) / optimizer.lr, group.get("weight_decay", decay)
    by_width = scales_of(name, config, isinstance(rule, MatrixRule)).rate
    return Treatment(rule, rate * by_width, decay / by_width)


def refuse_idle_groups(config: Config, placements: Sequence[Placement], ranks: Axis) -> None:
    """A collective. The check has done this already, unless the model is the user's own."""
    if not config.optimizer.groups:
        return
    held = ranks.gather({placement.name: placement.full_shape for placement in placements})
    trained = {name: shape for of_rank in held for name, shape in of_rank.items()}
    for _, message in idle_groups(config.optimizer.groups, trained):
        raise Refused(f"{message} Correct the group, or remove it.")
