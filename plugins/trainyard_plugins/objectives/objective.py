"""An objective says what a micro-batch is worth. The loss of a step is the sum of losses over the sum of counts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from trainyard.config.sections.training import Requirements
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.data.source import BatchSource, SourceContext

TokenLosses = Callable[[Tensor, Tensor], Tensor]


class Prediction(Protocol):
    """What a network says of a micro-batch. Only `output` forms the logits of all tokens at once."""

    def output(self) -> Any:
        """Returns the logits, the scores or, from a model of the user's, whatever it gave."""

    def log_probs(self, labels: Tensor) -> Tensor:
        """Returns each label's log-probability in fp32, and 0 where the label is -100."""

    def label_log_probs(self, batch: Batch) -> Tensor:
        """Returns `log_probs(batch["labels"])`, at the cost of the counted tokens alone."""

    def cross_entropy_sum(self, batch: Batch, loss_weight: float, by_row: Tensor | None = None) -> Tensor:
        """Returns the negated sum of `log_probs(batch["labels"])`, at less cost. Zeros in `by_row` get each row's."""

    def logits_at(self, places: Tensor) -> Tensor:
        """Returns the logits of these tokens of the flattened batch, with no gradient."""

    def tempered(self, temperature: float) -> "Prediction":
        """Returns the prediction whose logits are these, divided by the temperature."""

    def token_loss_sum(self, batch: Batch, loss_weight: float, token_losses: TokenLosses) -> Tensor:
        """Adds up `token_losses(logits, places)` over the counted tokens, which it is given a few at a time."""


class Loss(NamedTuple):
    total: Tensor
    sums: Mapping[str, Tensor | float]  # by the objective's `sum_names`; a tensor's elements are added up


class Objective(ABC):
    requires = Requirements()
    sum_names: Sequence[str] = ()
    count_name = "tokens"  # what `count` counts, as in tokens_per_second

    @abstractmethod
    def count(self, batch: Batch) -> int:
        """Returns how many terms the loss has. It gets the host's copy of the batch, before any forward pass."""

    @abstractmethod
    def loss_sum(self, prediction: Prediction, batch: Batch, loss_weight: float) -> Tensor | Loss:
        """`loss_weight` is the gradient that backward will bring to the result. Only `cross_entropy_sum` needs it."""

    def inputs(self, batch: Batch) -> Tensor:
        return batch["input_ids"]

    def needed_tokens(self, batch: Batch) -> Tensor:
        """Marks the tokens whose prediction matters. A network may skip a document that has none."""
        return torch.ones_like(self.inputs(batch), dtype=torch.bool)

    def counted_tokens(self, batch: Batch) -> int:
        return self.count(batch)

    def batch_source(self, context: SourceContext) -> BatchSource:
        return BatchSource(context)

    def summarize(self, sums: Mapping[str, float], count: float) -> dict[str, float]:
        """Turns the sums over a global batch, or over the held-out data, into metrics."""
        return {name: total / max(count, 1) for name, total in sums.items()}

    def metrics(self, mean_loss: float) -> dict[str, float]:
        """Returns what else an evaluation reports. Each name gets the prefix eval_."""
        return {}
