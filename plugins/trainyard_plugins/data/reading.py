"""Reads the user's records as documents of tokens, which do not depend on data.seq_len."""

import pickle
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from trainyard.config.schema import Config
from trainyard.config.sections.data import Data
from trainyard.host.hub import tokenizer_name
from trainyard.plan.data import DataFacts, Lengths, RecordCounts
from trainyard_plugins.data.documents import documents_of
from trainyard_plugins.data.packing import Pair, Segment, needed_length
from trainyard_plugins.data.progress import reading_progress
from trainyard_plugins.data.readers import read_records
from trainyard_plugins.data.readers.plain import Part
from trainyard_plugins.data.records import Record
from trainyard_plugins.data.rows import STARTS
from trainyard_plugins.data.tokenizers import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Source:
    documents: Iterable[Any]  # segments or pairs
    counts: RecordCounts
    is_held_out: bool


class Reading:
    def __init__(self, config: Config, facts: DataFacts) -> None:
        self.config, self.facts, data = config, facts, config.data
        self.tokenizer = load_tokenizer(tokenizer_name(config), data.added_tokens)
        self.documents, self.dataset = _documents(data, self.tokenizer), _dataset(data)
        self._spool: IO[bytes] | None = None
        self._spooled: list[tuple[int, Source]] = []  # each with its number of documents

    def sources(self) -> Generator[Source, None, None]:
        """Yields each part of a mixture, and then the held-out data. Read each to its end before taking the next."""
        if self._spool is None:
            yield from self._from_files()
            return
        self._spool.seek(0)
        for count, source in self._spooled:
            yield Source((pickle.load(self._spool) for _ in range(count)), source.counts, source.is_held_out)

    def measure(self, spool: IO[bytes]) -> Lengths:
        """Reads everything. The tokens wait in `spool`, a private file, so that nothing is tokenised twice."""
        tokens, whole, longest_text, text = 0, set[int](), 0, 0
        for source in self._from_files():
            count = 0
            for document in source.documents:
                pickle.dump(document, spool, pickle.HIGHEST_PROTOCOL)
                count += 1
                if isinstance(document, Pair) or not document.divisible:
                    length = needed_length(document)
                    whole.add(length)
                else:
                    length = len(document.words)
                    text = length if _starts_a_text(document) else text + length
                    longest_text = max(longest_text, text)
                if not source.is_held_out:
                    tokens += length
            self._spooled.append((count, source))
        self._spool = spool
        return Lengths(tokens, sorted(whole - {0}), longest_text)

    def _from_files(self) -> Iterator[Source]:
        data, facts = self.config.data, self.facts
        limit = data.max_records if self.config.has_effect("data.max_records") else None
        with reading_progress([*facts.files, *facts.held_out_files]) as advance:

            def records_of(files: Sequence[Path], split: str | None) -> Iterator[Record]:
                if self.dataset and split:
                    yield from self.dataset.records(split)
                for file in files:
                    yield from read_records(file, data, advance)

            for files in facts.sources:
                counts = RecordCounts()
                yield Source(self.documents(_first(limit, records_of(files, data.split)), counts), counts, False)
            if data.names_held_out and data.kind != "sample":
                counts = RecordCounts()
                yield Source(self.documents(records_of(facts.held_out_files, data.eval_split), counts), counts, True)


def _starts_a_text(segment: Segment) -> bool:
    return bool(segment.words[0] & STARTS)


def _documents(data: Data, tokenizer: Tokenizer) -> Any:
    if data.kind != "preference":
        return documents_of(data, tokenizer)
    from trainyard_plugins.data.pairs import Pairs  # jinja2 is slow to import

    return Pairs(data, tokenizer)


def _dataset(data: Data) -> Any:
    if not data.dataset or data.kind == "sample":
        return None
    from trainyard_plugins.data.readers.hub import NamedDataset  # datasets is an extra

    return NamedDataset(data)


def _first(count: int | None, records: Iterator[Record]) -> Iterator[Record]:
    """A file of plain text or of bare tokens is one record, which comes in parts."""
    seen = 0
    for record in records:
        yield record
        seen += record.value.last if isinstance(record.value, Part) else 1
        if seen == count:
            return
