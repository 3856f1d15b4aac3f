"""Offers the rules as ordinary torch optimizers, whose state loads into torch's own and back."""

from collections import defaultdict
from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .rules import Rule
from .rules.adamw import ADAMW
from .rules.lion import LION
from .rules.sgd import SGD
from .step_group import StepGroup, is_fusable


class FusedOptimizer(torch.optim.Optimizer):
    """Runs `rule` over each parameter group in one call."""

    rule: ClassVar[Rule]
    # Options of the torch counterpart that the rule has one value for. They are saved with each group,
    # as torch reads them from a loaded state.
    fixed_options: ClassVar[dict[str, Any]] = {}

    _step_groups: list[list[StepGroup]]  # by parameter group
    _known_objects: list[object]
    _known_addresses: list[list[int]]

    def __init__(self, params: ParamsT, **hyper: Any) -> None:
        for name, value in hyper.items():
            if name == "betas":
                if len(value) != 2 or not all(0 <= beta < 1 for beta in value):
                    raise ValueError(f"betas must be two numbers in [0, 1), not {value}.")
            elif not value >= 0:
                raise ValueError(f"{name} must be at least 0, not {value}.")
        super().__init__(params, {**hyper, **self.fixed_options})
        self._forget_step_groups()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Runs on `load_state_dict`, unpickling and copying."""
        for group in state["param_groups"]:
            self._refuse_other_options(group)
        super().__setstate__(state)
        self._forget_step_groups()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._refuse_other_options(param_group)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        active = [[p for p in group["params"] if p.grad is not None] for group in self.param_groups]
        if not self._step_groups_hold(active):
            self._step_groups = [self._form_step_groups(params) for params in active]
            self._known_objects, self._known_addresses = self._fingerprint(active)
        for group, step_groups in zip(self.param_groups, self._step_groups, strict=True):
            for step_group in step_groups:
                step_group.step(group)
        return loss

    def _forget_step_groups(self) -> None:
        self._step_groups = []
        self._known_objects = []
        self._known_addresses = []

    def _step_groups_hold(self, active: list[list[Tensor]]) -> bool:
        """Returns False once a parameter has moved, gained or lost its gradient, or had its state edited."""
        objects, addresses = self._fingerprint(active)
        return (
            addresses == self._known_addresses
            and len(objects) == len(self._known_objects)
            and all(map(is_, objects, self._known_objects))
            and all(map(StepGroup.in_step, chain(*self._step_groups)))
        )

    def _fingerprint(self, active: list[list[Tensor]]) -> tuple[list[object], list[list[int]]]:
        objects = [*chain(*active), *chain.from_iterable(map(dict.values, self.state.values()))]
        return objects, [list(map(Tensor.data_ptr, params)) for params in active]

    def _form_step_groups(self, params: list[Tensor]) -> list[StepGroup]:
        alike = defaultdict(list)
        for param in params:
            if param.is_complex():
                raise ValueError(f"{type(self).__name__} does not support complex parameters.")
            state = self.state[param]
            for name in self.rule.state_names:
                if state.get(name) is None:
                    state[name] = torch.zeros_like(param)
            fusable = all(map(is_fusable, [param, *(state[name] for name in self.rule.state_names)]))
            alike[param.device, int(state.get("step", 0)), fusable].append(param)
        return [
            StepGroup(self.rule, members, [self.state[param] for param in members], steps_taken, fusable)
            for (_, steps_taken, fusable), members in alike.items()
        ]

    def _refuse_other_options(self, group: dict[str, Any]) -> None:
        for name, value in self.fixed_options.items():
            if group.get(name, value) != value:
                raise ValueError(f"{type(self).__name__} does not support {name}={group[name]}.")


class FusedAdamW(FusedOptimizer):
    """Computes `torch.optim.AdamW` in one pass over memory."""

    rule = ADAMW
    fixed_options: ClassVar = {"amsgrad": False, "maximize": False, "decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)


class FusedLion(FusedOptimizer):
    """Computes Lion in one pass over memory."""

    rule = LION
    fixed_options: ClassVar = {"maximize": False}

    def __init__(
        self, params: ParamsT, lr: float = 1e-4, betas: tuple[float, float] = (0.9, 0.99), weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, weight_decay=weight_decay)


class FusedSGD(FusedOptimizer):
    """Computes `torch.optim.SGD` with momentum in one pass over memory."""

    rule = SGD
    fixed_options: ClassVar = {"dampening": 0, "nesterov": False, "maximize": False}

    def __init__(self, params: ParamsT, lr: float = 1e-3, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        super().__init__(params, lr=lr, momentum=momentum, weight_decay=weight_decay)
