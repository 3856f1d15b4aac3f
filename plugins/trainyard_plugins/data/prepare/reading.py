"""Reads the user's records as documents of tokens, which do not depend on data.seq_len."""

import pickle
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from trainyard.config.schema import Config
from trainyard.config.sections.data import Data
from trainyard.host.hub import tokenizer_name
from trainyard.plan.data import DataFacts, Lengths, RecordCounts
from trainyard_plugins.data.prepare.documents import documents_of
from trainyard_plugins.data.prepare.fields import by_roles
from trainyard_plugins.data.prepare.held_out import Share, are_enough, fingerprints, without_copies
from trainyard_plugins.data.prepare.packing import Pair, Segment, needed_length
from trainyard_plugins.data.prepare.progress import Advance, reading_progress
from trainyard_plugins.data.prepare.readers import read_records
from trainyard_plugins.data.prepare.readers.plain import Part
from trainyard_plugins.data.prepare.records import Record
from trainyard_plugins.data.rows import STARTS
from trainyard_plugins.data.tokenizers import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Source:
    documents: Iterable[Any]  # segments or pairs
    counts: RecordCounts
    is_held_out: bool
    held_out_rows: float = 0.0  # the share, where its records are too few to be held out whole


class Reading:
    def __init__(self, config: Config, facts: DataFacts) -> None:
        self.config, self.facts, data = config, facts, config.data
        self.tokenizer = load_tokenizer(tokenizer_name(config), data.added_tokens)
        self.documents, self.dataset = _documents(data, self.tokenizer), _dataset(data, facts)
        self._spool: IO[bytes] | None = None
        self._spooled: list[tuple[int, Source]] = []  # each with its number of documents

    def sources(self) -> Generator[Source, None, None]:
        """Yields each part of a mixture, and then the held-out data. Read each to its end before taking the next."""
        if self._spool is None:
            yield from self._from_files()
            return
        self._spool.seek(0)
        for count, source in self._spooled:
            yield replace(source, documents=(pickle.load(self._spool) for _ in range(count)))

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
        isolates = data.isolate_held_out and data.kind != "sample"
        names_held_out = data.names_held_out and data.kind != "sample"
        assert facts.cache_folder is not None
        with (
            reading_progress([*facts.files, *facts.held_out_files]) as advance,
            TemporaryFile(dir=facts.cache_folder.parent) as spool,
        ):
            share = Share(data.eval_fraction, spool)
            known = fingerprints(self._held_out(RecordCounts())) if names_held_out and isolates else None
            for files in facts.sources:
                counts, of_rows = RecordCounts(), data.eval_fraction
                records = self._training(files, counts, advance)
                if known:
                    records = without_copies(records, known, counts)
                if (
                    of_rows
                    and isolates
                    and (data.has_messages or are_enough(self._training(files, RecordCounts()), of_rows))
                ):
                    records, of_rows = share.others(records), 0.0
                yield Source(self.documents(records, counts), counts, False, of_rows)
            if names_held_out or share.waiting:
                counts = RecordCounts()
                records = self._held_out(counts, advance) if names_held_out else share.taken()
                yield Source(self.documents(records, counts), counts, True)

    def _training(
        self, files: Sequence[Path], counts: RecordCounts, advance: Advance | None = None
    ) -> Iterator[Record]:
        data = self.config.data
        limit = data.max_records if self.config.has_effect("data.max_records") else None
        return by_roles(_first(limit, self._records(files, data.split, advance)), data, counts)

    def _held_out(self, counts: RecordCounts, advance: Advance | None = None) -> Iterator[Record]:
        data = self.config.data
        return by_roles(self._records(self.facts.held_out_files, data.eval_split, advance), data, counts)

    def _records(self, files: Sequence[Path], split: str | None, advance: Advance | None) -> Iterator[Record]:
        if self.dataset and split:
            yield from self.dataset.records(split)
        for file in files:
            yield from read_records(file, self.config.data, advance or (lambda _: None))


def _starts_a_text(segment: Segment) -> bool:
    return bool(segment.words[0] & STARTS)


def _documents(data: Data, tokenizer: Tokenizer) -> Any:
    if data.kind != "preference":
        return documents_of(data, tokenizer)
    from trainyard_plugins.data.prepare.pairs import Pairs  # jinja2 is slow to import

    return Pairs(data, tokenizer)


def _dataset(data: Data, facts: DataFacts) -> Any:
    if not data.dataset or data.kind == "sample":
        return None
    from trainyard_plugins.data.prepare.named_dataset import NamedDataset  # datasets is an extra

    return NamedDataset(data, facts)


def _first(count: int | None, records: Iterator[Record]) -> Iterator[Record]:
    """A file of plain text or of bare tokens is one record, which comes in parts."""
    seen = 0
    for record in records:
        yield record
        seen += record.value.last if isinstance(record.value, Part) else 1
        if seen == count:
            return
