"""The cache's rows, as batches of preference pairs."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from trainyard_plugins.base.batch import Batch
from trainyard_plugins.data.rows import PADDING, STARTS, TOKEN, Rows
from trainyard_plugins.data.samples import Samples


class PairRows(Samples):
    def __init__(self, rows: Rows, pad_token: int | None) -> None:
        self.rows, self.pad_token = rows, pad_token
        self.held_out = PairRows(rows.held_out, pad_token) if isinstance(rows.held_out, Rows) else None

    def __len__(self) -> int:
        return len(self.rows)

    def expect(self, indices: Iterable[int]) -> None:
        self.rows.expect(indices)

    def batch(self, indices: Sequence[int], seed: int = 0) -> Batch:
        """`sides` numbers the documents of each row, from 0, and is -1 in the padding. Even ones are chosen.

        `scored` marks the token of each at which a score is read.
        """
        words = self.rows.read([self.rows.row_of(index) for index in indices])[:, :-1]
        sides = np.where(words & PADDING, -1, np.cumsum(words & STARTS != 0, axis=1) - 1)
        scored = np.stack([self._scored(*row) for row in zip(words, sides, strict=True)])
        return self.rows.batch(indices) | {"sides": torch.from_numpy(sides), "scored": torch.from_numpy(scored)}

    def _scored(self, words: np.ndarray, sides: np.ndarray) -> np.ndarray:
        """Marks each document's last token that is not the pad token, which is where transformers reads a score."""
        can_be = (sides >= 0) & ((words & TOKEN != self.pad_token) | (words & STARTS != 0))
        places = np.flatnonzero(can_be)
        scored = np.zeros(len(words), bool)
        scored[places[np.diff(sides[places], append=-1) != 0]] = True
        return scored
