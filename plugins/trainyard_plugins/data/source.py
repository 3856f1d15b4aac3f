"""Where a rank's micro-batches come from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor

from trainyard.plan import Plan
from trainyard.runs.skips import batch_number
from trainyard_plugins.base.batch import IGNORED, OF_IMAGES, Batch, pinned
from trainyard_plugins.base.generation import Sampler
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.base.seeds import derive_seed
from trainyard_plugins.data.order import Order, evaluation_rounds
from trainyard_plugins.data.samples import Samples

TRIMMED_UNIT = 16  # tokens, of which each rank that shares a sequence gets a multiple


@dataclass(frozen=True)
class SourceContext:
    plan: Plan
    mesh: Mesh
    samples: Samples
    # Runs micro-batches through the current weights, and returns `read(prediction, batch)` for each, on the host.
    # All ranks must call it together, with equally many micro-batches of one shape.
    predict: Callable[[Sequence[Batch], Callable[[Any, Batch], Any]], list[Any]]


class Weights(Protocol):
    """The trained weights as they are now. All ranks call its methods together."""

    buffers: Mapping[str, Tensor]

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]: ...

    def whole(self, name: str) -> Tensor: ...

    def keep(self) -> Callable[[], AbstractContextManager[None]]:
        """Within what it returns, `predict` runs the weights of this moment again."""


@dataclass(frozen=True, kw_only=True)
class Preparation:
    batches: int  # the run will take at most so many global batches, from the first on
    folder: Path | None  # the run's
    resumes: bool
    starting_weights: Callable[[], AbstractContextManager[None]]  # within it, `predict` runs those
    say: Callable[[str], None]
    wants_to_stop: Callable[[], bool]
    sampler: Sampler  # answers prompts with the current weights
    weights: Weights
    shares_prompts: bool  # the model takes rows with the field `branches`


class BatchSource:
    """Gives the samples in the seed's order. A subclass may add fields to them, keep a state, and run the model.

    All ranks call each method together. It needs no thread: `prefetch` is called while the device works through its
    queue. A thread would also share the global random generators, which users' datasets draw from, with dropout.
    """

    def __init__(self, context: SourceContext) -> None:
        self.plan, self.mesh, self.samples, self.predict = context.plan, context.mesh, context.samples, context.predict
        self.order = Order(self.plan, len(self.samples))
        self.skipped: list[int] = []  # global batches, by their place in the run's order
        self._ahead: dict[int, list[tuple[Batch, list[int]]]] = {}

    def prepare(self, preparation: Preparation) -> bool:
        """Is called before a launch's first batch. Returns False if it was asked to stop, and no step may follow."""
        return True

    def fields(self, batch: Batch, samples: Samples, indices: Sequence[int]) -> Batch:
        """Returns more fields for a micro-batch. It is called as the step begins, and for held-out samples too."""
        return {}

    def state(self) -> dict[str, Any]:
        """Returns what each checkpoint keeps as JSON. It must be the same on all ranks, as any layout may resume."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Takes a checkpoint's state, on a resume and on a rollback."""

    def batches(self, steps_done: int) -> list[Batch]:
        """Returns this rank's micro-batches of the next step."""
        read = self._ahead.pop(steps_done, None) or self._read(steps_done)
        return [batch | self.fields(batch, self.samples, indices) for batch, indices in read]

    def metrics(self) -> dict[str, float]:
        """Returns more for the line of the step, or of the evaluation, whose batches it has just given."""
        return {}

    def held_out_rounds(self, samples: Samples) -> Iterator[tuple[list[Batch], bool]]:
        """Yields this rank's micro-batches, and whether they count. All ranks get equally many."""
        ranks = self.mesh.batch
        for rows, counts in evaluation_rounds(len(samples), self.plan.batch.micro_size, ranks.size, ranks.rank):
            yield [self.held_out_batch(samples, indices) for indices in rows], counts

    def held_out_batch(self, samples: Samples, indices: Sequence[int]) -> Batch:
        batch = self._trimmed(samples.batch(indices))
        return batch | self.fields(batch, samples, indices)

    def prefetch(self, steps_done: int) -> None:
        """Reads a step's samples ahead. Their fields wait, as the weights are about to change."""
        if steps_done < self.plan.steps:
            with suppress(Exception):  # it is raised again by the step that needs these samples
                self._ahead = {steps_done: self._read(steps_done)}

    def samples_of(self, steps_done: int) -> list[int]:
        """Returns the samples of the next step, on all ranks."""
        return self.order.batch(batch_number(steps_done, self.skipped))

    def skip(self, numbers: Sequence[int]) -> None:
        """Takes these global batches out of the run."""
        self.skipped, self._ahead = sorted({*self.skipped, *numbers}), {}

    def close(self) -> None:
        """Ends what it has started."""

    def _trimmed(self, batch: Batch) -> Batch:
        """A row's padding is its last document, in which nothing counts. One token of it stays."""
        if not self.plan.trims_padding:
            return batch
        labels, unit = batch["labels"], TRIMMED_UNIT * self.mesh.context.size * self.mesh.tensor.size
        last_starts = (labels.shape[1] - 1 - batch["position_ids"][:, -1]).tolist()
        if any((row[start:] != IGNORED).any() for row, start in zip(labels, last_starts, strict=True)):
            return batch
        width = (max(last_starts) // unit + 1) * unit
        rows = [name for name, tensor in batch.items() if tensor.ndim == 2 and not name.startswith(OF_IMAGES)]
        return batch | {name: batch[name][:, :width].contiguous() for name in rows}

    def _read(self, steps_done: int) -> list[tuple[Batch, list[int]]]:
        seed, number, read = self.plan.config.train.seed, batch_number(steps_done, self.skipped), []
        rank = self.mesh.batch.rank
        self.samples.expect(
            index for at in (number, number + 1) for some in self.order.micro_batches(at, rank) for index in some
        )
        for indices in self.order.micro_batches(number, rank):
            batch = self._trimmed(self.samples.batch(indices, derive_seed(seed, number)))
            read.append(({name: pinned(tensor, self.mesh.device) for name, tensor in batch.items()}, indices))
        return read
