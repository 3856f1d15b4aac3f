"""The cache's format: rows of seq_len + 1 words, each a token with two flags above it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from trainyard_plugins.tasks import IGNORED, Batch

WORD = np.dtype("<u4")
COUNTED = np.uint32(1 << 31)  # the model learns to predict this token
STARTS = np.uint32(1 << 30)  # a document starts with it
TOKEN = np.uint32((1 << 30) - 1)


class Rows:
    def __init__(self, path: Path, seq_len: int) -> None:
        self.words = np.memmap(path, WORD, mode="r").reshape(-1, seq_len + 1)

    def __len__(self) -> int:
        return len(self.words)

    def batch(self, indices: Sequence[int]) -> Batch:
        words = self.words[list(indices)]
        tokens = (words & TOKEN).astype(np.int64)
        index = np.arange(words.shape[1] - 1)
        document_start = np.maximum.accumulate(np.where(words[:, :-1] & STARTS, index, 0), axis=1)
        return {
            "input_ids": torch.from_numpy(tokens[:, :-1].copy()),
            "labels": torch.from_numpy(np.where(words[:, 1:] & COUNTED, tokens[:, 1:], IGNORED)),
            "position_ids": torch.from_numpy(index - document_start),
        }
