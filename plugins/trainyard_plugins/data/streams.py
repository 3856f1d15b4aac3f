"""Cuts rows from a stream of tokens. A row's last word is the next one's first, so every token is predicted once."""

import zlib
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainyard.errors import Refused
from trainyard.plan.streams import Stamped
from trainyard.plan.token_files import HEAD_BYTES
from trainyard_plugins.data.rows import COUNTED, PADDING, STARTS, TOKEN, WORD, checksums_file, damaged
from trainyard_plugins.data.shard_files import Ascending, ShardFile

BLOCK_WORDS = 1024  # of tokenised text, to a checksum


class Piece(NamedTuple):
    """Neighbouring tokens of one file. A document starts with the first."""

    file: Sequence[Any]  # a Stamped; for text in the cache, with a name that starts at the summary's folder
    first: int
    tokens: int
    dtype: str | None = None  # None for the words of such text
    offset: int = 0  # in bytes, of the file's first token
    idx: Sequence[Any] | None = None  # the Stamped of its index, and the numbers of its sequences and documents


def rows_in(tokens: int, seq_len: int, keep_tail: bool) -> int:
    rows, rest = divmod(max(tokens - 1, 0), seq_len)
    return rows + bool(rest and keep_tail)


class ShardWords:
    def __init__(self, piece: Piece, end_token: int | None, vocab: int, seen_at: float | None = None) -> None:
        self.file, self.dtype = ShardFile(Stamped(*piece.file), seen_at), np.dtype(piece.dtype)
        self.offset, self.end_token, self.vocab = piece.offset, end_token, min(vocab, int(TOKEN))
        self.is_far = self.file.is_far
        self.sequences = self.documents = None
        if piece.idx:
            file, sequences, documents = piece.idx
            index = ShardFile(Stamped(*file), seen_at)
            self.sequences = Ascending(index, HEAD_BYTES + 4 * sequences, sequences, self.file.size)
            if documents != sequences + 1:
                self.documents = Ascending(index, HEAD_BYTES + 12 * sequences, documents, sequences)

    def tokens(self, first: int, count: int) -> np.ndarray:
        width = self.dtype.itemsize
        return np.frombuffer(self.file.read(self.offset + first * width, count * width), self.dtype)

    def starts(self, first: int, tokens: np.ndarray) -> np.ndarray:
        """Returns the places among these tokens at which a document starts."""
        if self.sequences is None:
            return np.flatnonzero(tokens[:-1] == self.end_token) + 1
        width = self.dtype.itemsize
        sequence, offsets = self.sequences.between(first * width, (first + len(tokens)) * width)
        if self.documents and len(offsets):
            offsets = offsets[self.documents.between(sequence, sequence + len(offsets))[1] - sequence]
        return offsets // width - first

    def words(self, first: int, count: int) -> np.ndarray:
        tokens = self.tokens(first, count)
        if tokens.max() >= self.vocab or tokens.min() < 0:
            at = int(np.flatnonzero((tokens < 0) | (tokens.astype(np.int64) >= self.vocab))[0])
            raise Refused(
                f"{self.file.name} holds token {tokens[at]} as its token {first + at + 1:,}, and the vocabulary has "
                f"{self.vocab:,}. Check data.tokenizer, data.token_dtype and model.vocab."
            )
        words, starts = tokens.astype(WORD) | COUNTED, self.starts(first, tokens)
        words[starts] = words[starts] & TOKEN | STARTS
        return words


def block_checksums(content: bytes, first_block: int) -> np.ndarray:
    """Each depends on its block's place too, so that blocks which have moved are noticed."""
    size, view = BLOCK_WORDS * WORD.itemsize, memoryview(content)
    starts = enumerate(range(0, len(content), size), first_block)
    return np.array([zlib.crc32(view[start : start + size], block & 0xFFFFFFFF) for block, start in starts], WORD)


class TextWords:
    is_far = False

    def __init__(self, piece: Piece, folder: Path) -> None:
        name, size, _ = piece.file
        path, blocks = (folder / name).resolve(), -(-size // (BLOCK_WORDS * WORD.itemsize))
        self.folders, self.file = (path.parent, folder), ShardFile(Stamped(str(path), size, ""))
        self.checksums = ShardFile(Stamped(str(checksums_file(path)), blocks * WORD.itemsize, ""))

    def words(self, first: int, count: int) -> np.ndarray:
        block, skipped = divmod(first, BLOCK_WORDS)
        blocks, size = -(-(skipped + count) // BLOCK_WORDS), BLOCK_WORDS * WORD.itemsize
        content = self.file.read(block * size, blocks * size)
        if block_checksums(content, block).tobytes() != self.checksums.read(4 * block, 4 * blocks):
            raise damaged(f"token {first:,}", *self.folders)
        return np.frombuffer(content, WORD)[skipped : skipped + count].copy()


class Stream:
    """The rows of one source."""

    def __init__(
        self, pieces: Sequence[Piece], readers: Sequence[ShardWords | TextWords], seq_len: int, rows: int
    ) -> None:
        self.pieces, self.readers, self.seq_len, self.rows = pieces, readers, seq_len, rows
        self.starts = [0, *accumulate(piece.tokens for piece in pieces)]
        self.is_far = any(reader.is_far for reader in readers)

    def __len__(self) -> int:
        return self.rows

    def row(self, number: int) -> np.ndarray:
        at, parts = number * self.seq_len, []
        end = min(at + self.seq_len + 1, self.starts[-1])
        while at < end:
            index = bisect_right(self.starts, at) - 1
            inside, count = at - self.starts[index], min(end, self.starts[index + 1]) - at
            parts.append(self.readers[index].words(self.pieces[index].first + inside, count))
            if not inside:
                parts[-1][0] = parts[-1][0] & TOKEN | STARTS
            at += count
        if missing := (number + 1) * self.seq_len + 1 - end:  # the padding is a document in which nothing counts
            parts.append(np.full(missing, PADDING, WORD))
            parts[-1][0] |= STARTS
        return parts[0] if len(parts) == 1 else np.concatenate(parts)
