"""What a network calls with its prediction. It asks the objective, and keeps the named sums."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainyard.errors import Refused
from trainyard_plugins.base.batch import Batch, send
from trainyard_plugins.objectives.objective import Loss, Objective, Prediction

Reader = Callable[[Prediction, Batch], Any]


class Criterion:
    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self._sums: dict[str, Tensor] = {}
        self._read: Callable[[Prediction, Batch], None] | None = None

    def __call__(self, prediction: Prediction, batch: Batch, loss_weight: float) -> Tensor:
        """Returns the sum of the micro-batch's losses."""
        if self._read:
            self._read(prediction, batch)
            return torch.zeros((), device=self.objective.inputs(batch).device)
        loss = self.objective.loss_sum(prediction, batch, loss_weight)
        if not isinstance(loss, Loss):
            return loss
        if loss.sums.keys() != set(self.objective.sum_names):
            raise Refused(
                f"{type(self.objective).__name__} returned the sums {sorted(loss.sums)}, and its sum_names are "
                f"{sorted(self.objective.sum_names)}. Make them the same: ranks that see no loss need the names too."
            )
        for name, value in loss.sums.items():
            self._sums[name] = self._sums.get(name, 0) + torch.as_tensor(value).detach().sum(dtype=torch.float64)
        return loss.total

    def take_sums(self, device: torch.device) -> Tensor:
        """Returns the sums since the last call, in the order of their names, with no wait for the device."""
        sums, self._sums = self._sums, {}
        if not sums:
            return torch.zeros(len(self.objective.sum_names), dtype=torch.float64, device=device)
        return torch.stack([send(sums[name], device) for name in self.objective.sum_names])

    @contextmanager
    def reading(self, read: Reader, objective: Objective) -> Iterator[list[Any]]:
        """Collects what `read` makes of each prediction, in place of a loss. `objective` finds the batches' inputs."""
        results: list[Any] = []
        own, self.objective = self.objective, objective
        self._read = lambda prediction, batch: results.append(read(prediction, batch))
        try:
            yield results
        finally:
            self.objective, self._read = own, None
