"""Packs documents into rows. Text flows on from row to row; a conversation stays whole."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from trainyard.config.sections.data import Data
from trainyard.plan.data import RecordCounts
from trainyard_plugins.data.notes import WHERE
from trainyard_plugins.data.rows import COUNTED, PADDING, STARTS, WORD

# What is held back to be packed together. These bound the memory, and changing them changes the rows.
WINDOW_WORDS = 1 << 21
WINDOW_DOCUMENTS = 1 << 15


SEEN = "seen"  # in a row's note: what each of its documents has seen


class Seen(NamedTuple):
    """The images of a document."""

    images: tuple[Any, ...] = ()
    values: int = 0  # that the processor makes of them
    least: int = 0  # the words that a cut must leave, or it would cut an image


class Segment(NamedTuple):
    """Holds a document, or the next part of a divisible one. Its first word says which."""

    words: np.ndarray
    divisible: bool
    seen: Seen = Seen()
    place: str = ""  # of its record, if it cannot be divided


class Pair(NamedTuple):
    chosen: np.ndarray
    rejected: np.ndarray
    seen: tuple[Seen, ...] = (Seen(), Seen())
    place: str = ""


class Prompt(NamedTuple):
    words: np.ndarray
    note: dict[str, Any]
    place: str = ""


class Noted(NamedTuple):
    """Rows, each with its note."""

    rows: np.ndarray
    notes: list[dict[str, Any]]


def needed_length(whole: Segment | Pair | Prompt) -> int:
    """Returns the data.seq_len that just holds it, or 0 if it has nothing to learn from."""
    if isinstance(whole, Prompt):
        return len(whole.words)
    if isinstance(whole, Segment):
        return max(len(_up_to_last_counted(whole.words)) - 1, 0)  # its last token is no input
    has_answers = (whole.chosen & COUNTED).any() and (whole.rejected & COUNTED).any()
    return len(whole.chosen) + len(whole.rejected) if has_answers else 0


def pack_prompts(prompts: Iterable[Prompt], data: Data, counts: RecordCounts) -> Iterator[Noted]:
    """Each has a row of its own. It is packed with others once it has been answered."""
    for prompt in prompts:
        counts.longest = max(counts.longest, len(prompt.words) + 1)
        if len(prompt.words) > data.seq_len:
            _count_overlong(counts, len(prompt.words), 0, prompt.place)
        else:
            yield Noted(_padded([prompt.words], data.seq_len + 1), [prompt.note | {WHERE: prompt.place}])


def pack_pairs(pairs: Iterable[Pair], data: Data, counts: RecordCounts) -> Iterator[np.ndarray | Noted]:
    """A row's last word is no input, so it stays padding: a reward is read from the last token of a side."""
    whole = _Whole(data.seq_len + 1, data.packing, room=data.seq_len)
    for pair in pairs:
        kept = _fitted_pair(pair, data, counts)
        if len(kept):
            yield from whole.add(kept, pair.seen)
    yield from whole.finish()


def _fitted_pair(pair: Pair, data: Data, counts: RecordCounts) -> np.ndarray:
    """Returns both sides in one array. If they are cut, each may take half of the room, and what the other leaves."""
    length, room, sides = needed_length(pair), data.seq_len, (pair.chosen, pair.rejected)
    if not length:
        counts.skipped += 1
        return pair.chosen[:0]
    counts.longest = max(counts.longest, length + 1)
    if length <= room:
        return np.concatenate(sides)
    cut = [side[: max(room // 2, room - len(other))] for side, other in (sides, sides[::-1])]
    shorter = min(map(len, cut))
    still_differ = not np.array_equal(cut[0][:shorter], cut[1][:shorter])
    is_kept = data.overlong == "cut" and still_differ and all((side & COUNTED).any() for side in cut)
    is_kept = is_kept and all(len(side) >= seen.least for side, seen in zip(cut, pair.seen, strict=True))
    kept = np.concatenate(cut) if is_kept else pair.chosen[:0]
    _count_overlong(counts, length, len(kept), pair.place)
    return kept


def pack(pieces: Iterable[Segment], data: Data, counts: RecordCounts) -> Iterator[np.ndarray | Noted]:
    """Yields arrays of rows."""
    flowing, whole = _Flowing(data.seq_len), _Whole(data.seq_len + 1, data.packing)
    for piece in pieces:
        if piece.divisible:
            if not data.packing and piece.words[0] & STARTS:
                yield from flowing.finish()
            yield from flowing.add(piece.words)
        else:
            kept = _fitted(piece, data, counts)
            if len(kept):
                yield from whole.add(kept, (piece.seen,))
    yield from flowing.full_rows()
    if data.keep_tail or not data.packing:
        yield from flowing.finish()
    counts.left_over_tokens = max(flowing.size - 1, 0)
    yield from whole.finish()


def _up_to_last_counted(words: np.ndarray) -> np.ndarray:
    """What follows the last counted token changes no loss, and would only take room."""
    counted = np.flatnonzero(words & COUNTED)
    return words[: counted[-1] + 1 if len(counted) else 0]


def _fitted(piece: Segment, data: Data, counts: RecordCounts) -> np.ndarray:
    words, width = _up_to_last_counted(piece.words), data.seq_len + 1
    counts.skipped += len(words) == 0
    counts.longest = max(counts.longest, len(words))
    if len(words) <= width:
        return words
    kept = _up_to_last_counted(words[:width]).copy() if data.overlong == "cut" else words[:0]
    kept = kept if len(kept) >= piece.seen.least else words[:0]
    _count_overlong(counts, len(words), len(kept), piece.place)
    return kept


def _count_overlong(counts: RecordCounts, length: int, kept: int, place: str) -> None:
    """Under data.overlong=refuse the record is left out too. The check then refuses, with these counts."""
    counts.truncated += 1
    counts.dropped += kept == 0
    counts.cut_tokens += length - kept
    counts.first_overlong = counts.first_overlong or place


def _padded(documents: list[np.ndarray], width: int) -> np.ndarray:
    """Joins documents into one row. Its padding is a document of its own, in which nothing counts."""
    words, row = np.concatenate(documents), np.full((1, width), PADDING, WORD)
    row[0, : len(words)] = words
    row[0, len(words) : len(words) + 1] |= STARTS
    return row


class _Flowing:
    """A row's last word is the next row's first, so that every token is predicted once."""

    def __init__(self, seq_len: int) -> None:
        self.seq_len, self.waiting, self.size = seq_len, list[np.ndarray](), 0

    def add(self, words: np.ndarray) -> Iterator[np.ndarray]:
        self.waiting.append(words)
        self.size += len(words)
        if self.size >= WINDOW_WORDS or len(self.waiting) >= WINDOW_DOCUMENTS:
            yield from self.full_rows()

    def full_rows(self) -> Iterator[np.ndarray]:
        if self.size > self.seq_len:
            words = np.concatenate(self.waiting)
            rows = np.lib.stride_tricks.sliding_window_view(words, self.seq_len + 1)[:: self.seq_len]
            self.waiting = [words[len(rows) * self.seq_len :]]
            self.size = len(self.waiting[0])
            yield rows

    def finish(self) -> Iterator[np.ndarray]:
        yield from self.full_rows()
        if self.size > 1:
            yield _padded(self.waiting, self.seq_len + 1)
        self.waiting, self.size = [], 0


class _Whole:
    def __init__(self, width: int, packing: bool, room: int | None = None) -> None:
        self.width, self.packing, self.size = width, packing, 0
        self.waiting: list[tuple[np.ndarray, tuple[Seen, ...]]] = []
        self.room = room or width

    def add(self, words: np.ndarray, seen: tuple[Seen, ...]) -> Iterator[np.ndarray | Noted]:
        self.waiting.append((words, seen))
        self.size += len(words)
        if not self.packing or self.size >= max(WINDOW_WORDS, 64 * self.width) or len(self.waiting) >= WINDOW_DOCUMENTS:
            yield from self.finish()

    def finish(self) -> Iterator[np.ndarray | Noted]:
        """Packs what is waiting. Longest first, each document goes to the fullest row that has room for it."""
        rows: list[list[tuple[np.ndarray, tuple[Seen, ...]]]] = []
        gaps: list[tuple[int, int]] = []  # (free words, row), sorted
        for words, seen in sorted(self.waiting, key=lambda entry: len(entry[0]), reverse=True):
            at = bisect_left(gaps, (len(words), 0))
            if at < len(gaps):
                free, row = gaps.pop(at)
            else:
                free, row = self.room, len(rows)
                rows.append([])
            rows[row].append((words, seen))
            insort(gaps, (free - len(words), row))
        self.waiting, self.size = [], 0
        for documents in rows:
            padded = _padded([words for words, _ in documents], self.width)
            each = [one for _, seen in documents for one in seen]
            yield Noted(padded, [{SEEN: each}]) if any(one.images for one in each) else padded
