"""torch.optim.Muon, on the matrices that optimizer=muon is meant to take."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainyard.plan import Plan
from trainyard_plugins.models.build import chosen_builder
from trainyard_plugins.models.custom import build_model, layers_of
from trainyard_plugins.models.hidden_matrices import hidden_matrices
from trainyard_plugins.verification.plain_roles import vector_names


class PlainMuon:
    """torch's class takes no stacks, so it gets a view of each expert's matrix."""

    def __init__(self, groups: Sequence[dict[str, Any]], momentum: float) -> None:
        self.views = {weight: _matrices(weight) for group in groups for weight in group["params"]}
        unstacked = [
            group | {"params": [view for weight in group["params"] for view in self.views[weight]]} for group in groups
        ]
        self.muon = torch.optim.Muon(unstacked, momentum=momentum, adjust_lr_fn="match_rms_adamw")
        self.param_groups = self.muon.param_groups

    def step(self) -> None:
        for weight, views in self.views.items():
            assert weight.grad is not None
            for view, gradient in zip(views, _matrices(weight.grad), strict=True):
                view.grad = gradient
        self.muon.step()


def _matrices(tensor: Tensor) -> list[Tensor]:
    return list(tensor.detach()) if tensor.ndim == 3 else [tensor.detach()]


def muon_matrices(plan: Plan, weights: Mapping[str, Tensor]) -> list[str]:
    if chosen_builder(plan):
        inner = {name for name, weight in weights.items() if _maps_within_a_block(name, weight)}
    else:
        model = build_model(plan)
        inner = hidden_matrices(model, layers_of(model))
    names, inner = [], inner - vector_names(plan, weights)
    for name, weight in weights.items():
        rules = [group.get("rule") for group in plan.config.optimizer.groups if re.search(group["pattern"], name)]
        is_wanted = rules[0] == "muon" if rules and rules[0] else name in inner
        if is_wanted and (weight.ndim == 2 or (weight.ndim == 3 and 1 not in weight.shape[1:])):
            names.append(name)
    return names


def _maps_within_a_block(name: str, weight: Tensor) -> bool:
    is_numbered = any(part.isdigit() for part in name.split(".")[:-1])
    is_bias = ".experts." in name and name.endswith("_bias")
    is_filter = weight.ndim == 3 and "conv" in name
    return is_numbered and not (is_bias or is_filter or "embed" in name or "lm_head" in name)
