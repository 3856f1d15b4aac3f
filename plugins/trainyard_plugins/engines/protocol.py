"""All that the rest of Trainyard knows of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import InitVar, dataclass, field
from typing import Any

from torch import Tensor

from trainyard.plan import Plan
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.base.blueprint import Blueprint
from trainyard_plugins.base.boxes import TensorSource
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.engines.autocast import Autocast
from trainyard_plugins.objectives.criterion import Criterion, Reader
from trainyard_plugins.objectives.objective import Objective
from trainyard_plugins.state.rank_state import RankState


@dataclass
class Engine(ABC):
    """Its constructor and its methods are collectives. The optimizer step is not its job: that works on `state`."""

    plan: Plan
    mesh: Mesh
    blueprint: Blueprint
    criterion: Criterion
    autocast: Autocast
    frozen: InitVar[TensorSource]  # has the values of the parameters that are not trained
    state: RankState = field(init=False)

    @abstractmethod
    def __post_init__(self, frozen: TensorSource) -> None:
        """Calls `allocate` and `wrap_blocks`, and sets `state`, through which trained parameters get their values."""

    @abstractmethod
    def backward(self, batches: Sequence[Batch], loss_weight: float) -> Tensor:
        """Queues a step's passes and reductions, and returns this rank's share of the loss sum, on the device."""

    @abstractmethod
    def evaluate(self, batches: Sequence[Batch]) -> float:
        """Returns this rank's share of the loss sum. All ranks bring equally many micro-batches, of one shape."""

    def predict(self, batches: Sequence[Batch], read: Reader, objective: Objective) -> list[Any]:
        """Runs as `evaluate` does. On the last stage, it returns what `read` makes of each prediction."""
        with self.criterion.reading(read, objective) as results:
            self.evaluate(batches)
        return results

    @abstractmethod
    def run(self, work: Callable[[], None]) -> None:
        """Lets `work` call the model's own modules, as in `evaluate`. All ranks must call the same ones."""

    def keeping_weights(self) -> AbstractContextManager[None]:
        """Within it, weights that are gathered for a forward pass stay for the next."""
        return nullcontext()

    @abstractmethod
    def close(self) -> None: ...
