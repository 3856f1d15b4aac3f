"""The file that says what a cache folder holds. For streams it is all that depends on the length of a sequence."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard.plan.data import CACHE_FORMAT, SMALL_BYTES, SUMMARY, DataFacts, Lengths, RecordCounts
from trainyard.storage import content_checksum, file_checksum, write_json
from trainyard_plugins.data.streams import Piece, rows_in

MOST_LENGTHS = 2048  # of documents, as a sample for the estimate of attention's time


@dataclass
class RowCounts:
    rows: int = 0
    tokens: int = 0  # inputs that are not padding
    counted_tokens: int = 0


def write_summary(folder: Path, prepared: dict[str, Any], rest: dict[str, Any], files: Iterable[str]) -> None:
    """`files` are those that must be whole, by their paths from `folder`."""
    sizes = {name: (folder / name).stat().st_size for name in files}
    checksums = {name: file_checksum(folder / name) for name in sizes} if sum(sizes.values()) <= SMALL_BYTES else {}
    summary = {"data": prepared | {"format": CACHE_FORMAT}, "sizes": sizes, "checksums": checksums, **rest}
    write_json(folder / SUMMARY, summary | {"checksum": content_checksum(summary)})


def refuse_empty_source(rows: list[int], data: Data) -> None:
    if len(rows) > 1 and 0 in rows:
        raise Refused(
            f"{data.entries[rows.index(0)]} gives no sample, so it cannot have a share of the mixture. "
            "`trainyard data` on it alone says why."
        )


def held_out_sources(runs: Sequence[tuple[int, int]], data: Data, facts: DataFacts) -> list[tuple[int, int]]:
    """Returns the runs of held-out rows, each with its source, if each source has held-out data of its own."""
    are_own = data.in_place and data.source_count > 1 and len(facts.held_out_groups) in (0, data.source_count)
    return [run for run in runs if run[0]] if are_own else []


def digest_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@dataclass
class Tokens:
    """One source's, or those that are held out of it."""

    pieces: list[Piece] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)  # of each piece
    documents: int = 0
    counts: RecordCounts = field(default_factory=RecordCounts)

    @property
    def size(self) -> int:
        return sum(piece.tokens for piece in self.pieces)

    def add(self, piece: Piece, digest: str, documents: int) -> None:
        if piece.tokens:
            self.pieces.append(piece)
            self.digests.append(digest)
            self.documents += documents


@dataclass(kw_only=True)
class Streams:
    facts: DataFacts
    vocab: int
    train: list[Tokens]
    held_out: list[Tokens]
    lengths: list[int]  # of some documents
    longest: int
    files: list[str] = field(default_factory=list)  # in the cache
    stamps: dict[str, str] = field(default_factory=dict)
    end_token: int | None = None
    seen_at: float | None = None

    def measure(self, spool: IO[bytes]) -> Lengths:
        return Lengths(sum(source.size for source in self.train), [], self.longest)

    def write(self, data: Data, folder: Path) -> None:
        length = data.seq_len
        rows = [rows_in(source.size, length, data.keep_tail) for source in self.train]
        held_rows = [rows_in(source.size, length, keep_tail=True) for source in self.held_out]
        refuse_empty_source(rows, data)
        digests = [digest_of(source.digests, self.end_token) for source in self.train]
        counts = [
            replace(source.counts, left_over_tokens=max(0, source.size - 1 - count * length))
            for source, count in zip(self.train, rows, strict=True)
        ]
        prepared = {
            "samples": sum(rows),
            "sources": list(zip(rows, digests, strict=True)),
            "held_out_samples": sum(held_rows),
            "held_out_digest": digest_of([some.digests for some in self.held_out]) if any(held_rows) else None,
            "vocab": self.vocab,
            "digest": digest_of(digests),
            "revision": self.facts.commit,
            "stamps": self.stamps,
        }
        streams = {
            "train": [(count, source.pieces) for count, source in zip(rows, self.train, strict=True)],
            "held_out": [(count, source.pieces) for count, source in zip(held_rows, self.held_out, strict=True)],
            "end_token": self.end_token,
            "seen_at": self.seen_at,
        }
        summary = {
            "streams": streams,
            "shares": list(zip(rows, rows, strict=True)),
            "held_out_sources": held_out_sources([run[::-1] for run in enumerate(held_rows)], data, self.facts),
            "counts": [asdict(one) for one in (*counts, *(some.counts for some in self.held_out if data.holds_out))],
            "train": asdict(_row_counts(self.train, rows, length)),
            "held_out": asdict(_row_counts(self.held_out, held_rows, length)),
            "document_lengths": self.lengths[:: len(self.lengths) // MOST_LENGTHS + 1],
        }
        write_summary(folder, prepared, summary, self.files)


def _row_counts(sources: Sequence[Tokens], rows: Sequence[int], seq_len: int) -> RowCounts:
    """A document's first token is not predicted."""
    counts = RowCounts(sum(rows))
    for source, count in zip(sources, rows, strict=True):
        counts.tokens += min(source.size, count * seq_len)
        counts.counted_tokens += max(0, min(source.size, count * seq_len + 1) - source.documents)
    return counts
