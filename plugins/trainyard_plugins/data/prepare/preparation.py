"""Streams the user's documents into the rows of a cache folder."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard.plan.data import HELD_OUT_ROWS, TRAIN_ROWS, RecordCounts
from trainyard_plugins.data.notes import NoteWriter
from trainyard_plugins.data.prepare.image_notes import ImageNotes
from trainyard_plugins.data.prepare.packing import Noted, pack, pack_pairs, pack_prompts
from trainyard_plugins.data.prepare.reading import Reading
from trainyard_plugins.data.prepare.summary import RowCounts, held_out_sources, refuse_empty_source, write_summary
from trainyard_plugins.data.rows import COUNTED, PADDING, WORD, checksums_file, row_checksum

# An epoch's shuffle takes eight bytes a sample on every rank.
MOST_MIXED_SAMPLES = 1 << 28
_PACKERS: dict[str, Callable[..., Iterable[Any]]] = {"preference": pack_pairs, "prompts": pack_prompts}


class _RowFile:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.file, self.checksums = (stack.enter_context(file.open("wb")) for file in (path, checksums_file(path)))
        self.counts, self.digest = RowCounts(), hashlib.sha256()
        self.path, self.stack = path, stack
        self.notes: NoteWriter | None = None  # most data has none

    def write(self, rows: np.ndarray, notes: Sequence[dict[str, Any]]) -> bytes:
        """Returns what a digest takes of them."""
        content = rows.tobytes()
        self.file.write(content)
        if notes and not self.notes:
            self.notes = NoteWriter(self.path, self.stack, self.counts.rows)
        if self.notes:
            content += b"".join(map(self.notes.write, notes or [{}] * len(rows)))
        self.digest.update(content)
        checksums = [row_checksum(words, row) for row, words in enumerate(rows, self.counts.rows)]
        self.checksums.write(np.array(checksums, WORD).tobytes())
        self.counts.rows += len(rows)
        self.counts.tokens += int(np.count_nonzero((rows[:, :-1] & PADDING) == 0))
        self.counts.counted_tokens += int(np.count_nonzero(rows[:, 1:] & COUNTED))
        return content


class RowWriter(Reading):
    def write(self, data: Data, folder: Path) -> None:
        if data.kind == "sample":
            data = replace(data, packing=True, keep_tail=False)
        pack_rows = _PACKERS.get(data.kind, pack)
        counts, sources, runs = list[RecordCounts](), list[tuple[int, str]](), list[tuple[int, int]]()
        with ExitStack() as stack:
            train, held_out = _RowFile(folder / TRAIN_ROWS, stack), _RowFile(folder / HELD_OUT_ROWS, stack)
            images = ImageNotes(folder, self.images, stack)
            for source in stack.enter_context(closing(self.sources())):
                counts.append(source.counts)
                before, held_before, digest = train.counts.rows, held_out.counts.rows, hashlib.sha256()
                packed = replace(data, keep_tail=True) if source.is_held_out else data
                for made in pack_rows(source.documents, packed, source.counts):
                    rows, notes = made if isinstance(made, Noted) else (made, [])
                    notes = list(map(images.stored, notes))
                    share = 1 if source.is_held_out else source.held_out_rows
                    chosen = _held_out(train.counts.rows + held_out.counts.rows, len(rows), share)
                    digest.update(train.write(rows[~chosen], [*compress(notes, ~chosen)]))
                    held_out.write(rows[chosen], [*compress(notes, chosen)])
                if not source.is_held_out:
                    sources.append((train.counts.rows - before, digest.hexdigest()))
                runs.append((held_out.counts.rows - held_before, source.number))

        source_rows = [rows for rows, _ in sources]
        refuse_empty_source(source_rows, data)
        shares = list(
            zip(source_rows, source_rows if data.in_place else _repeated(source_rows, data.weights), strict=True)
        )
        if any(rows != samples for rows, samples in shares):
            train.digest.update(repr(shares).encode())
        prepared = {
            "samples": sum(samples for _, samples in shares),
            "sources": sources,
            "held_out_samples": held_out.counts.rows,
            "held_out_digest": held_out.digest.hexdigest() if held_out.counts.rows else None,
            "vocab": self.tokenizer.vocab,
            "digest": train.digest.hexdigest(),
            "stop_tokens": self.documents.stop_tokens() if data.has_messages else [],
            "pad_token": getattr(self.documents, "pad_token", None),
            "revision": self.facts.commit,
            **images.counts(train.counts.rows + held_out.counts.rows),
            "columns": list(getattr(self.documents, "columns", ())),
        }
        summary = {
            "shares": shares,
            "held_out_sources": held_out_sources(runs, data, self.facts),
            "counts": [asdict(source) for source in counts],
            "train": asdict(train.counts),
            "held_out": asdict(held_out.counts),
        }
        write_summary(folder, prepared, summary, sorted(file.name for file in folder.iterdir()))


def _held_out(first: int, count: int, fraction: float) -> np.ndarray:
    """Picks evenly spaced rows, whatever the seed: runs that are compared must be judged on the same ones."""
    return np.diff(np.floor(np.arange(first, first + count + 1) * fraction + 0.5)) > 0


def _repeated(rows: list[int], weights: Sequence[float]) -> list[int]:
    """No row is lost: the source with the most rows for its weight is seen once an epoch, and the others repeat."""
    if len(rows) == 1:
        return rows
    scale = max(count / weight for count, weight in zip(rows, weights, strict=True))
    if scale * sum(weights) > max(MOST_MIXED_SAMPLES, 2 * sum(rows)):
        raise Refused(
            f"With these data.weights an epoch has {scale * sum(weights):.3g} samples, too many to shuffle as one "
            "list. Set data.in_place=true."
        )
    return [round(scale * weight) for weight in weights]
