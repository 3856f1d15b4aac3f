"""The cache's format: rows of seq_len + 1 words, each a token with three flags above it."""

import zlib
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trainyard.errors import RunFailed
from trainyard.plan.data import SUMMARY
from trainyard_plugins.data.samples import Samples

if TYPE_CHECKING:
    from trainyard_plugins.base.batch import Batch

WORD = np.dtype("<u4")
COUNTED = np.uint32(1 << 31)  # the model learns to predict this token
STARTS = np.uint32(1 << 30)  # a document starts with it
PADDING = np.uint32(1 << 29)
TOKEN = np.uint32((1 << 29) - 1)


def checksums_file(rows: Path) -> Path:
    return rows.with_suffix(".crc")


def row_checksum(words: np.ndarray, row: int) -> int:
    """It depends on the row's place too, so that rows which have moved are noticed."""
    return zlib.crc32(words.tobytes(), row & 0xFFFFFFFF)


class Rows(Samples):
    """`shares` holds (rows, samples) for each part of a mixture, whose rows repeat evenly to give its samples."""

    def __init__(self, path: Path, seq_len: int, shares: Sequence[Sequence[int]] = ()) -> None:
        self.words = np.memmap(path, WORD, mode="r").reshape(-1, seq_len + 1)
        self._shares = shares or [(len(self.words), len(self.words))]
        self.sources, self.folder = len(self._shares), path.parent
        self.path = path
        has_checksums = checksums_file(path).exists()  # the earlier format has none
        self._checksums = np.memmap(checksums_file(path), WORD, mode="r") if has_checksums else None

    def __len__(self) -> int:
        return sum(samples for _, samples in self._shares)

    def row_of(self, index: int) -> int:
        first_row = 0
        for rows, samples in self._shares:
            if index < samples:
                return first_row + index * rows // samples
            first_row, index = first_row + rows, index - samples
        raise IndexError("there are not so many samples")

    def read(self, rows: Sequence[int]) -> np.ndarray:
        words = self.words[list(rows)]
        if self._checksums is not None:
            for row, its_words in zip(rows, words, strict=True):
                if row_checksum(its_words, row) != self._checksums[row]:
                    with suppress(OSError):  # without it, the next launch fills the folder again
                        (self.folder / SUMMARY).unlink()
                    raise RunFailed(
                        f"The tokens in {self.folder} are damaged, at row {row}. Run the same command again: "
                        "it prepares them anew, and goes on from the last checkpoint."
                    )
        return words

    def source_of(self, index: int) -> int:
        return bisect_right(list(accumulate(samples for _, samples in self._shares)), index)

    def batch(self, indices: Sequence[int], seed: int = 0) -> "Batch":
        # Imported here, as the launcher prepares and previews rows without torch.
        import torch

        from trainyard_plugins.base.batch import IGNORED

        words = self.read([self.row_of(index) for index in indices])
        tokens = (words & TOKEN).astype(np.int64)
        index = np.arange(words.shape[1] - 1)
        document_start = np.maximum.accumulate(np.where(words[:, :-1] & STARTS, index, 0), axis=1)
        fields = {
            "input_ids": torch.from_numpy(tokens[:, :-1].copy()),
            "labels": torch.from_numpy(np.where(words[:, 1:] & COUNTED, tokens[:, 1:], IGNORED)),
            "position_ids": torch.from_numpy(index - document_start),
        }
        if self.sources > 1:
            fields["source"] = torch.tensor([self.source_of(index) for index in indices])
        return fields
