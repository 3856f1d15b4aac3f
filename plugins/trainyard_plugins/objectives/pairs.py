"""The base of objectives that compare the two sides of preference pairs. The loss is the mean over pairs."""

import torch
from torch import Tensor

from trainyard.config.sections.training import Requirements
from trainyard.errors import Refused
from trainyard_plugins.base.batch import IGNORED, Batch, on_host, send
from trainyard_plugins.data.source import BatchSource, SourceContext
from trainyard_plugins.objectives.objective import Objective, Prediction
from trainyard_plugins.objectives.reference import WithReference


class PairObjective(Objective):
    """`log_probs`, `reference_log_probs`, `lengths` and `scores` give a row for each pair: chosen, then rejected."""

    requires = Requirements(pairs=True)
    count_name = "pairs"

    def count(self, batch: Batch) -> int:
        return int(batch["scored"].sum()) // 2

    def counted_tokens(self, batch: Batch) -> int:
        return int((batch["labels"] != IGNORED).sum())

    def needed_tokens(self, batch: Batch) -> Tensor:
        return batch["sides"] >= 0

    def batch_source(self, context: SourceContext) -> BatchSource:
        return WithReference(context, self.log_probs) if self.requires.reference else BatchSource(context)

    def log_probs(self, prediction: Prediction, batch: Batch) -> Tensor:
        return _sums(prediction.label_log_probs(batch), batch)

    def reference_log_probs(self, batch: Batch) -> Tensor:
        if not self.requires.reference:
            raise Refused(f"{type(self).__name__} reads the reference. Put reference=True in its `requires`.")
        return _at_scored(batch["reference"], batch)

    def lengths(self, batch: Batch) -> Tensor:
        return _sums(batch["labels"] != IGNORED, batch)

    def scores(self, prediction: Prediction, batch: Batch) -> Tensor:
        if self.requires.head != "score":
            raise Refused(f'{type(self).__name__} reads scores. Put head="score" in its `requires`.')
        return _at_scored(prediction.output(), batch).float()


def _at_scored(values: Tensor, batch: Batch) -> Tensor:
    places = on_host(batch)["scored"].flatten().nonzero().flatten()
    return values.flatten().index_select(0, send(places, values.device)).view(-1, 2)


def _sums(values: Tensor, batch: Batch) -> Tensor:
    """Returns the sum over each document. Padding must hold zeros."""
    sides = on_host(batch)["sides"]
    in_rows = sides.amax(1) + 1
    documents = sides.clamp(min=0) + (in_rows.cumsum(0) - in_rows)[:, None]
    # In float64, so that the order of the terms does not show.
    sums = values.new_zeros(int(in_rows.sum()), dtype=torch.float64)
    return sums.index_add(0, send(documents.flatten(), values.device), values.flatten().double()).float().view(-1, 2)
