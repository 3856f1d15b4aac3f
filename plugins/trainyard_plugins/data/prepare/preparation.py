"""Streams the user's documents into the rows of a cache folder."""

import hashlib
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard.plan.data import CACHE_FORMAT, HELD_OUT_ROWS, SMALL_BYTES, SUMMARY, TRAIN_ROWS, RecordCounts
from trainyard.storage import content_checksum, file_checksum, write_json
from trainyard_plugins.data.prepare.packing import pack, pack_pairs
from trainyard_plugins.data.prepare.reading import Reading
from trainyard_plugins.data.rows import COUNTED, PADDING, WORD, checksums_file, row_checksum

# An epoch's shuffle takes eight bytes a sample on every rank.
MOST_MIXED_SAMPLES = 1 << 28


@dataclass
class RowCounts:
    rows: int = 0
    tokens: int = 0  # inputs that are not padding
    counted_tokens: int = 0


class _RowFile:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.file, self.checksums = (stack.enter_context(file.open("wb")) for file in (path, checksums_file(path)))
        self.counts, self.digest = RowCounts(), hashlib.sha256()

    def write(self, rows: np.ndarray) -> None:
        content = rows.tobytes()
        self.file.write(content)
        self.digest.update(content)
        checksums = [row_checksum(words, row) for row, words in enumerate(rows, self.counts.rows)]
        self.checksums.write(np.array(checksums, WORD).tobytes())
        self.counts.rows += len(rows)
        self.counts.tokens += int(np.count_nonzero((rows[:, :-1] & PADDING) == 0))
        self.counts.counted_tokens += int(np.count_nonzero(rows[:, 1:] & COUNTED))


def write_rows(data: Data, reading: Reading, folder: Path) -> None:
    if data.kind == "sample":
        data = replace(data, packing=True, keep_tail=False)
    pack_rows = pack_pairs if data.kind == "preference" else pack
    counts, source_rows = list[RecordCounts](), list[int]()
    with ExitStack() as stack:
        train, held_out = _RowFile(folder / TRAIN_ROWS, stack), _RowFile(folder / HELD_OUT_ROWS, stack)
        for source in stack.enter_context(closing(reading.sources())):
            counts.append(source.counts)
            if source.is_held_out:
                for rows in pack_rows(source.documents, replace(data, keep_tail=True), source.counts):
                    held_out.write(rows)
                continue
            before = train.counts.rows
            for rows in pack_rows(source.documents, data, source.counts):
                chosen = _held_out(train.counts.rows + held_out.counts.rows, len(rows), source.held_out_rows)
                train.write(rows[~chosen])
                held_out.write(rows[chosen])
            source_rows.append(train.counts.rows - before)

    shares = list(zip(source_rows, _samples(source_rows, data.weights, reading.facts.sources), strict=True))
    if any(rows != samples for rows, samples in shares):
        train.digest.update(repr(shares).encode())
    sizes = {file.name: file.stat().st_size for file in sorted(folder.iterdir())}
    summary = {
        "data": {
            "samples": sum(samples for _, samples in shares),
            "held_out_samples": held_out.counts.rows,
            "held_out_digest": held_out.digest.hexdigest() if held_out.counts.rows else None,
            "vocab": reading.tokenizer.vocab,
            "digest": train.digest.hexdigest(),
            "stop_tokens": reading.documents.stop_tokens() if data.has_messages else [],
            "pad_token": getattr(reading.documents, "pad_token", None),
            "revision": reading.facts.commit,
            "format": CACHE_FORMAT,
        },
        "sizes": sizes,
        "checksums": {name: file_checksum(folder / name) for name in sizes if sum(sizes.values()) <= SMALL_BYTES},
        "shares": shares,
        "counts": [asdict(source) for source in counts],
        "train": asdict(train.counts),
        "held_out": asdict(held_out.counts),
    }
    write_json(folder / SUMMARY, summary | {"checksum": content_checksum(summary)})


def _held_out(first: int, count: int, fraction: float) -> np.ndarray:
    """Picks evenly spaced rows, whatever the seed: runs that are compared must be judged on the same ones."""
    return np.diff(np.floor(np.arange(first, first + count + 1) * fraction + 0.5)) > 0


def _samples(rows: list[int], weights: Sequence[float], sources: Sequence[Sequence[Path]]) -> list[int]:
    """No row is lost: the source with the most rows for its weight is seen once an epoch, and the others repeat."""
    if len(rows) == 1:
        return rows
    if 0 in rows:
        raise Refused(
            f"{sources[rows.index(0)][0]} gives no sample, so it cannot have a share of the mixture. "
            "`trainyard data` on it alone says why."
        )
    scale = max(count / weight for count, weight in zip(rows, weights, strict=True))
    if scale * sum(weights) > max(MOST_MIXED_SAMPLES, 2 * sum(rows)):
        raise Refused(
            f"With these data.weights an epoch has {scale * sum(weights):.3g} samples, too many to shuffle. "
            "Raise the smallest weight, or name fewer of that source's files."
        )
    return [round(scale * weight) for weight in weights]
