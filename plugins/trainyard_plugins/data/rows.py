"""Samples as rows of seq_len + 1 words, each a token with three flags above it."""

import zlib
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from trainyard.errors import RunFailed
from trainyard.plan.data import SUMMARY
from trainyard_plugins.data.notes import read_note
from trainyard_plugins.data.samples import Samples

if TYPE_CHECKING:
    from trainyard_plugins.base.batch import Batch

WORD = np.dtype("<u4")
COUNTED = np.uint32(1 << 31)  # the model learns to predict this token
STARTS = np.uint32(1 << 30)  # a document starts with it
PADDING = np.uint32(1 << 29)
TOKEN = np.uint32((1 << 29) - 1)
FETCHERS = 32  # requests at a time, from one rank to a store


def checksums_file(rows: Path) -> Path:
    return rows.with_suffix(".crc")


def row_checksum(words: np.ndarray, row: int) -> int:
    """It depends on the row's place too, so that rows which have moved are noticed."""
    return zlib.crc32(words.tobytes(), row & 0xFFFFFFFF)


def damaged(where: str, *folders: Path) -> RunFailed:
    for folder in folders:
        with suppress(OSError):  # without it, the next launch fills the folder again
            (folder / SUMMARY).unlink()
    return RunFailed(
        f"The tokens in {folders[0]} are damaged, at {where}. Run the same command again: "
        "it prepares them anew, and goes on from the last checkpoint."
    )


class RowFile:
    def __init__(self, path: Path, seq_len: int) -> None:
        self.path, self.words = path, np.memmap(path, WORD, mode="r").reshape(-1, seq_len + 1)
        has_checksums = checksums_file(path).exists()  # the earlier format has none
        self._checksums = np.memmap(checksums_file(path), WORD, mode="r") if has_checksums else None

    def __len__(self) -> int:
        return len(self.words)

    def row(self, number: int) -> np.ndarray:
        words = self.words[number]
        if self._checksums is not None and row_checksum(words, number) != self._checksums[number]:
            raise damaged(f"row {number}", self.path.parent)
        return words

    def note(self, number: int) -> dict[str, Any]:
        try:
            return read_note(self.path, number)
        except (ValueError, IndexError):
            raise damaged(f"the note of row {number}", self.path.parent) from None


class Rows(Samples):
    """`parts` hold the rows, one after another. Each has a length, and a method `row`.

    `shares` holds (rows, samples) for each run of rows that is of one source; its rows repeat evenly to give its
    samples. `sources` says which source that is, where the runs are not simply the sources in their order.
    """

    def __init__(self, parts: Sequence[Any], shares: Sequence[Sequence[int]] = (), sources: Sequence[int] = ()) -> None:
        self.parts, self._part_starts = parts, [0, *accumulate(map(len, parts))]
        self._shares = shares or [(self._part_starts[-1],) * 2]
        self._first_rows, self._first_samples = ([0, *accumulate(column)] for column in zip(*self._shares, strict=True))
        self._sources = sources or (range(len(self._shares)) if len(self._shares) > 1 else ())
        self._fetching: dict[int, Future[np.ndarray]] = {}
        is_far = any(getattr(part, "is_far", False) for part in parts)
        self._fetchers = ThreadPoolExecutor(FETCHERS, "shards") if is_far else None

    def __len__(self) -> int:
        return self._first_samples[-1]

    def _share_of(self, index: int) -> int:
        return bisect_right(self._first_samples, index) - 1

    def row_of(self, index: int) -> int:
        share = self._share_of(index)
        rows, samples = self._shares[share]
        return self._first_rows[share] + (index - self._first_samples[share]) * rows // samples

    def source_of(self, index: int) -> int:
        return self._sources[self._share_of(index)] if self._sources else 0

    def _row(self, row: int) -> np.ndarray:
        part = bisect_right(self._part_starts, row) - 1
        return self.parts[part].row(row - self._part_starts[part])

    def note(self, index: int) -> dict[str, Any]:
        """Only rows in a file have notes, and those are one part."""
        return self.parts[0].note(self.row_of(index))

    def tokens(self, index: int) -> list[int]:
        words = self._row(self.row_of(index))
        return (words[words & PADDING == 0] & TOKEN).tolist()

    def expect(self, indices: Iterable[int]) -> None:
        if self._fetchers:
            rows, fetchers = dict.fromkeys(map(self.row_of, indices)), self._fetchers
            self._fetching = {row: self._fetching.get(row) or fetchers.submit(self._row, row) for row in rows}

    def read(self, rows: Sequence[int]) -> np.ndarray:
        if not self._fetchers:
            return np.stack([self._row(row) for row in rows])
        fetching = [self._fetching.get(row) or self._fetchers.submit(self._row, row) for row in rows]
        return np.stack([future.result() for future in fetching])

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
        if self._sources:
            fields["source"] = torch.tensor([self.source_of(index) for index in indices])
        return fields
