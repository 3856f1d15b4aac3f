"""A task is the plain form of an objective: a loss over the whole output of a model."""

from typing import Any, Protocol, runtime_checkable

import torch.nn.functional as F
from torch import Tensor

from trainyard.config.overrides import format_changes
from trainyard.config.schema import Config
from trainyard.config.sections.training import Requirements
from trainyard.errors import Refused
from trainyard.registry import call_plugin
from trainyard_plugins.base.batch import IGNORED, Batch
from trainyard_plugins.objectives.next_token import NextToken
from trainyard_plugins.objectives.objective import Objective, Prediction


@runtime_checkable
class Task(Protocol):
    def count(self, batch: Batch) -> int:
        """Returns how many terms the loss has, before any forward pass."""

    def inputs(self, batch: Batch) -> Tensor: ...

    def loss_sum(self, output: Any, batch: Batch) -> Tensor: ...


class TaskObjective(Objective):
    """Gives a task the model's whole output."""

    def __init__(self, task: Task) -> None:
        self.task = task

    def count(self, batch: Batch) -> int:
        return self.task.count(batch)

    def inputs(self, batch: Batch) -> Tensor:
        return self.task.inputs(batch)

    def loss_sum(self, prediction: Prediction, batch: Batch, loss_weight: float) -> Tensor:
        return self.task.loss_sum(prediction.output(), batch)


def load_objective(config: Config) -> Objective:
    """Makes the objective, and holds it to the requirements that the run was planned with."""
    task = config.task
    objective = _objective(task.kind, task._target_, task.arguments, config.data.source_count)
    if objective.requires != task.requires:
        keys = format_changes({f"task.{name}": value for name, value in objective.requires._asdict().items()})
        raise Refused(
            f"The task {task._target_ or task.kind} requires {' '.join(keys)}, and the run was planned otherwise. Set "
            "those keys, or leave them unset and launch where the task can be imported."
        )
    return objective


def requirements(kind: str, target: str | None, arguments: dict[str, Any]) -> Requirements:
    """Answers the launcher, which plans with them."""
    return _objective(kind, target, arguments, sources=0).requires


def _objective(kind: str, target: str | None, arguments: dict[str, Any], sources: int) -> Objective:
    plugin = call_plugin("tasks", kind, target, **arguments)
    if isinstance(plugin, Objective):
        return plugin
    if type(plugin) is CausalLanguageModelling:  # the same loss, without the whole logits
        return NextToken(sources if sources > 1 else 0)
    if not isinstance(plugin, Task):
        raise Refused(
            f"The task {target or kind} must have the methods count, inputs and loss_sum, or subclass Objective."
        )
    return TaskObjective(plugin)


class Classification:
    """Cross-entropy between the logits for `inputs` and the class numbers in `labels`."""

    def count(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORED).sum())

    def inputs(self, batch: Batch) -> Tensor:
        return batch["inputs"]

    def loss_sum(self, output: Any, batch: Batch) -> Tensor:
        logits = getattr(output, "logits", output).flatten(0, -2).float()
        return F.cross_entropy(logits, batch["labels"].flatten(), ignore_index=IGNORED, reduction="sum")


class CausalLanguageModelling(Classification):
    """`labels[i]` is the token that follows `input_ids[i]`."""

    def inputs(self, batch: Batch) -> Tensor:
        return batch["input_ids"]
