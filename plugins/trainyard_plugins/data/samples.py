from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the launcher prepares data without torch
    from trainyard_plugins.base.batch import Batch


class Samples(ABC):
    """Data that gives whole batches. A data plugin that is a subclass is made from the Plan."""

    held_out: "Samples | None" = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def batch(self, indices: Sequence[int], seed: int = 0) -> "Batch":
        """Whatever is random in a sample follows from `seed` and its index."""

    def expect(self, indices: Iterable[int]) -> None:  # noqa: B027 - most data has no use for it
        """Is told of the samples of this step and the next, which data that is far away may begin to fetch."""
