"""Tokenises one unit of text into a folder of the cache. After a kill it reads again, and goes on tokenising."""

import hashlib
import math
import os
import pickle
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from trainyard.config.schema import Config
from trainyard.errors import TrainyardError
from trainyard.host.hub import tokenizer_name
from trainyard.plan.data import SUMMARY, DataFacts, RecordCounts, is_undamaged
from trainyard.plan.streams import TEXTS, Unit
from trainyard.runs.lock import FolderLock
from trainyard.storage import CHUNK_BYTES, file_chunks, flush_to_disk, read_json_if_intact, write_json
from trainyard.timers import timer
from trainyard_plugins.data.prepare.cache import writing_to
from trainyard_plugins.data.prepare.documents import text_batches, text_words
from trainyard_plugins.data.prepare.held_out import Share
from trainyard_plugins.data.prepare.progress import Advance
from trainyard_plugins.data.prepare.readers.plain import Part
from trainyard_plugins.data.prepare.records import Record
from trainyard_plugins.data.prepare.sources import SourceRecords
from trainyard_plugins.data.prepare.special_tokens import SpecialTokens
from trainyard_plugins.data.prepare.summary import write_summary
from trainyard_plugins.data.rows import STARTS, WORD, checksums_file
from trainyard_plugins.data.streams import BLOCK_WORDS, block_checksums
from trainyard_plugins.data.tokenizers import Tokenizer, load_tokenizer

OWN, HELD_OUT = "tokens.bin", "held_out.bin"
SAVE_SECONDS = timer("TOKENS_SAVE", 5)
BATCHES_AHEAD = 2  # that the tokenizer's threads work on while the next is read
SAMPLED_LENGTHS = 256


def unit_folder(facts: DataFacts, unit: Unit) -> Path:
    assert facts.cache_folder is not None
    return facts.cache_folder.parent / TEXTS / unit.name


def read_unit(folder: Path) -> dict[str, Any] | None:
    summary = read_json_if_intact(folder / SUMMARY)
    try:
        return summary if summary and is_undamaged(folder, summary) else None
    except (OSError, KeyError, TypeError):
        return None


class UnitTokeniser:
    def __init__(self, config: Config, facts: DataFacts) -> None:
        self.config, self.facts, self.records = config, facts, SourceRecords(config, facts)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(tokenizer_name(self.config), self.config.data.added_tokens)

    @cached_property
    def special(self) -> SpecialTokens:
        return SpecialTokens(self.tokenizer)

    def fill(self, unit: Unit, advance: Advance) -> None:
        folder, data = unit_folder(self.facts, unit), self.config.data
        lock = FolderLock(folder.parent / ".locks" / unit.name, patience_seconds=math.inf)
        with writing_to(folder.parent), lock, TemporaryFile(dir=folder.parent) as spool:
            if read_unit(folder):
                return
            folder.mkdir(exist_ok=True)
            (folder / SUMMARY).unlink(missing_ok=True)
            counts, held_counts, share = RecordCounts(), RecordCounts(), Share(data.eval_fraction, spool)
            if unit.is_held_out:
                records, fraction, limit = self.records.held_out(unit.source, unit.files, counts, advance), 0.0, None
            else:
                records, fraction = self.records.training(unit.source, unit.files, counts, share, advance)
                limit = data.of_source(unit.source).max_tokens
            self._write(folder / OWN, records, counts, limit)
            self._write(folder / HELD_OUT, share.taken(), held_counts)
            summary = {
                "counts": {OWN: asdict(counts), HELD_OUT: asdict(held_counts)},
                "files": {name: _describe(folder / name) for name in (OWN, HELD_OUT)},
                "held_out_end": fraction,  # the share of its tokens, where its records are too few to be held out whole
            }
            names = [name for file in (OWN, HELD_OUT) for name in (file, checksums_file(Path(file)).name)]
            write_summary(folder, {"vocab": self.tokenizer.vocab}, summary, names)
            for progress in folder.glob("*.progress"):
                progress.unlink()

    def _write(self, path: Path, records: Iterable[Record], counts: RecordCounts, most_tokens: Any = None) -> None:
        marker, saved_at = path.with_suffix(".progress"), time.monotonic()
        progress = read_json_if_intact(marker) or {"batches": 0, "bytes": 0}
        with path.open("ab") as file:
            done, size = (progress["batches"], progress["bytes"]) if progress["bytes"] <= file.tell() else (0, 0)
            file.truncate(size)
            batches = text_batches(self.special, records, counts)
            deque(islice(batches, done), maxlen=0)
            for content in self._tokenised(batches, BATCHES_AHEAD if most_tokens is None else 0):
                file.write(content)
                done, size = done + 1, size + len(content)
                if most_tokens is not None and size >= most_tokens * WORD.itemsize:
                    counts.has_more = True
                    break
                if time.monotonic() - saved_at >= SAVE_SECONDS:
                    file.flush()
                    flush_to_disk(path)
                    write_json(marker, {"batches": done, "bytes": size})
                    saved_at = time.monotonic()
        flush_to_disk(path)

    def _tokenised(self, batches: Iterator[list[Part]], ahead: int) -> Iterator[bytes]:
        def content_of(batch: list[Part]) -> bytes:
            return b"".join(words.tobytes() for words in text_words(self.tokenizer, self.special, batch))

        waiting: deque[Future[bytes]] = deque()
        with ThreadPoolExecutor(max(1, ahead)) as pool:
            for batch in batches:
                waiting.append(pool.submit(content_of, batch))
                if len(waiting) > ahead:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)


def _describe(path: Path) -> dict[str, Any]:
    """Writes the file's checksums too."""
    digest, size, documents, last_start, longest, lengths = hashlib.sha256(), 0, 0, 0, 0, list[int]()
    with checksums_file(path).open("wb") as checksums:
        for number, chunk in enumerate(file_chunks(path)):
            checksums.write(block_checksums(chunk, number * CHUNK_BYTES // (BLOCK_WORDS * WORD.itemsize)).tobytes())
            digest.update(chunk)
            starts = np.flatnonzero(np.frombuffer(chunk, WORD) & STARTS) + size
            ended = np.diff(starts, prepend=last_start)
            lengths += ended[ended > 0][: SAMPLED_LENGTHS - len(lengths)].tolist()
            size, documents = size + len(chunk) // WORD.itemsize, documents + len(starts)
            longest, last_start = max(longest, int(ended.max(initial=0))), int(starts.max(initial=last_start))
    flush_to_disk(checksums_file(path))
    found = {"tokens": size, "documents": documents, "longest": max(longest, size - last_start)}
    return found | {"digest": digest.hexdigest(), "lengths": [*lengths, size - last_start]}


def serve() -> None:
    """Tokenises the units that its parent sends, through a pipe of their own, and ends with that parent."""
    parent, answers = os.getppid(), os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    tokeniser = UnitTokeniser(*pickle.load(sys.stdin.buffer))
    while unit := pickle.load(sys.stdin.buffer):
        try:
            tokeniser.fill(unit, lambda _: None)
            pickle.dump(None, answers)
        except TrainyardError as error:
            pickle.dump(str(error), answers)


if __name__ == "__main__":
    serve()
