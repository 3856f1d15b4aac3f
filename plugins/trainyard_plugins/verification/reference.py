"""One plain torch process in fp32: backward, clip_grad_norm_ and torch.optim."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trainyard.plan import Plan
from trainyard.plan.width import scales_of
from trainyard.registry import load_plugin
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.optimizers.rules import Rule
from trainyard_plugins.verification.plain_models import PlainLoss, plain_model
from trainyard_plugins.verification.plain_muon import PlainMuon, muon_matrices
from trainyard_plugins.verification.plain_roles import vector_names


class PlainLion(torch.optim.Optimizer):
    """torch has none."""

    def __init__(self, parameters: Iterable[Any], betas: tuple[float, float]) -> None:
        super().__init__(parameters, {"betas": betas})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                direction = weight.grad.lerp(mean, group["betas"][0]).sign()
                weight -= group["lr"] * (direction + group["weight_decay"] * weight)
                mean.copy_(weight.grad.lerp(mean, group["betas"][1]))


class PlainRule(torch.optim.Optimizer):
    """Another package's rule has no other definition, so its own update runs, on whole parameters."""

    def __init__(self, parameters: Iterable[Any], rule: Rule, settings: Mapping[str, Any]) -> None:
        super().__init__(parameters, dict(settings))
        self.rule, self.steps = rule, 0

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self.steps += 1
        for group in self.param_groups:
            coefficients = self.rule.coefficients(group, self.steps)
            for weight in group["params"]:
                state = self.state.get(weight) or [torch.zeros_like(weight) for _ in self.rule.state_names]
                updated, *self.state[weight] = self.rule.update(coefficients, weight.clone(), weight.grad, *state)
                weight.copy_(updated)


def _plain_groups(plan: Plan, weights: Mapping[str, Tensor], takes_muon: bool = False) -> list[dict[str, Any]]:
    """Each has its peak rate under `peak`."""
    asked = plan.config.optimizer
    members, vectors = defaultdict(list), vector_names(plan, weights)
    for name, weight in weights.items():
        peak, decay = asked.lr, 0.0 if name in vectors else asked.weight_decay
        for group in asked.groups:
            if re.search(group["pattern"], name):
                peak, decay = group.get("lr", peak), group.get("weight_decay", decay)
                break
        by_width = scales_of(name, plan.config, takes_muon).rate
        members[peak * by_width, decay / by_width].append(weight)
    return [
        {"params": params, "lr": peak, "peak": peak, "weight_decay": decay} for (peak, decay), params in members.items()
    ]


def _plain_optimizers(plan: Plan, weights: Mapping[str, Tensor], matrices: Sequence[str]) -> list[Any]:
    """`matrices` names those that Muon takes."""
    if not matrices:
        return [_plain_optimizer(plan, weights)]
    groups = _plain_groups(plan, {name: weights[name] for name in matrices}, takes_muon=True)
    muon = PlainMuon(groups, plan.config.optimizer.momentum)
    rest = {name: weight for name, weight in weights.items() if name not in matrices}
    return [muon, _plain_optimizer(plan, rest)] if rest else [muon]


def _plain_optimizer(plan: Plan, weights: Mapping[str, Tensor]) -> torch.optim.Optimizer:
    asked, groups = plan.config.optimizer, _plain_groups(plan, weights)
    if asked.is_muon:
        return torch.optim.AdamW(groups, betas=asked.betas, eps=asked.eps)
    chosen = load_plugin("optimizers", asked.kind, asked._target_)
    if not isinstance(chosen, Rule):
        return chosen(groups, lr=asked.lr, **asked.args)
    if plan.config.has_effect("optimizer.args"):
        return PlainRule(groups, chosen, {**chosen.settings, **asked.args})
    if chosen.name == "lion":
        return PlainLion(groups, asked.betas)
    if chosen.name == "sgd":
        return torch.optim.SGD(groups, momentum=asked.momentum)
    return torch.optim.AdamW(groups, betas=asked.betas, eps=asked.eps)


class Reference:
    def __init__(self, plan: Plan, start: Mapping[str, Tensor]) -> None:
        """`start` holds the trained parameters."""
        self.clipping, self.loss = plan.config.clipping, PlainLoss(plan)
        weights, self.loss_sum = plain_model(plan, start, self.loss)
        self.weights = {name: weights[name] for name in start}
        self.set_weights(start)
        self.with_reference = self.loss.pairs or self.loss.policy
        self.start = start if self.with_reference and plan.config.task.requires.reference else None
        self.peak = plan.config.optimizer.lr
        self.muon_matrices = muon_matrices(plan, self.weights) if plan.config.optimizer.is_muon else []
        self.optimizers = _plain_optimizers(plan, self.weights, self.muon_matrices)

    @torch.no_grad()
    def set_weights(self, values: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(values[name])

    @torch.no_grad()
    def _pass_with_starting_weights(self, batches: Sequence[Batch]) -> None:
        """Gives DPO and GRPO their reference."""
        assert self.start is not None and self.with_reference is not None
        now = {name: weight.clone() for name, weight in self.weights.items()}
        self.set_weights(self.start)
        self.with_reference.is_reference_pass = True
        for batch in batches:
            self.loss_sum(batch)
        self.with_reference.is_reference_pass = False
        self.set_weights(now)

    def step(self, batches: Sequence[Batch], lr: float) -> tuple[float, float]:
        """Returns the loss, and the gradient's norm before clipping."""
        if self.start is not None:
            self._pass_with_starting_weights(batches)
        weights, count = list(self.weights.values()), max(1, sum(map(self.loss.count, batches)))
        for weight in weights:  # a parameter that is not used has a gradient of zero
            weight.grad = torch.zeros_like(weight)
        loss = 0.0
        for batch in batches:
            part = self.loss_sum(batch) / count
            part.backward()
            loss += part.item()
        self.loss_magnitude = self.loss.policy.magnitude / count if self.loss.policy else 0.0
        # In float64: torch's fp32 norm of a large tensor is off by more than we allow.
        norm = torch.stack([weight.grad.double().norm() for weight in weights if weight.grad is not None]).norm()
        if self.clipping.kind == "global_norm":
            nn.utils.clip_grads_with_norm_(weights, self.clipping.max_norm, norm.float())
        elif self.clipping.kind == "value":
            nn.utils.clip_grad_value_(weights, self.clipping.max_value)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr * (group["peak"] / self.peak)
            optimizer.step()
        return loss, norm.item()
