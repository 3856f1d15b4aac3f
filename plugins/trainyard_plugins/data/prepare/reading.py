"""Reads the user's records as documents of tokens, which do not depend on data.seq_len."""

import pickle
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from tempfile import TemporaryFile
from typing import IO, Any

from trainyard.config.schema import Config
from trainyard.config.sections.data import Data
from trainyard.host.hub import tokenizer_name
from trainyard.plan.data import DataFacts, Lengths, RecordCounts
from trainyard_plugins.data.prepare.documents import documents_of
from trainyard_plugins.data.prepare.held_out import Share
from trainyard_plugins.data.prepare.image_sources import ImageSources
from trainyard_plugins.data.prepare.packing import Pair, Prompt, Segment, needed_length
from trainyard_plugins.data.prepare.progress import reading_progress
from trainyard_plugins.data.prepare.sources import SourceRecords
from trainyard_plugins.data.rows import STARTS
from trainyard_plugins.data.tokenizers import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class Source:
    documents: Iterable[Any]  # segments, pairs or prompts
    counts: RecordCounts
    number: int
    is_held_out: bool
    held_out_rows: float = 0.0  # the share, where its records are too few to be held out whole


class Reading:
    def __init__(self, config: Config, facts: DataFacts) -> None:
        self.config, self.facts, data = config, facts, config.data
        self.tokenizer = load_tokenizer(tokenizer_name(config), data.added_tokens)
        assert facts.cache_folder is not None
        self.images = ImageSources(facts.cache_folder.parent, data.image_folder)
        self.documents = _documents(data, self.tokenizer, self.images)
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
                if isinstance(document, Pair | Prompt) or not document.divisible:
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
        return Lengths(tokens, sorted(whole - {0}), longest_text, self.images.are_used)

    def _from_files(self) -> Iterator[Source]:
        data, facts, records = self.config.data, self.facts, SourceRecords(self.config, self.facts)
        assert facts.cache_folder is not None
        with reading_progress([*facts.files, *facts.held_out_files]) as advance, ExitStack() as stack:
            shares: list[Share] = []
            for number, files in enumerate(facts.sources):
                if data.in_place or not shares:
                    spool = stack.enter_context(TemporaryFile(dir=facts.cache_folder.parent))
                    shares.append(Share(data.eval_fraction, spool))
                counts = RecordCounts()
                training, of_rows = records.training(number, files, counts, shares[-1], advance)
                yield Source(self.documents(training, counts), counts, number, False, of_rows)
            for number, files in enumerate(facts.held_out_groups):
                counts = RecordCounts()
                yield Source(
                    self.documents(records.held_out(number, files, counts, advance), counts), counts, number, True
                )
            for number, share in enumerate(shares):
                if share.waiting:
                    counts = RecordCounts()
                    yield Source(self.documents(share.taken(), counts), counts, number, True)


def _starts_a_text(segment: Segment) -> bool:
    return bool(segment.words[0] & STARTS)


def _documents(data: Data, tokenizer: Tokenizer, images: ImageSources) -> Any:
    if data.has_prompts:
        from trainyard_plugins.data.prepare.prompts import Prompts  # jinja2 is slow to import

        return Prompts(data, tokenizer)
    if data.kind != "preference":
        return documents_of(data, tokenizer, images)
    from trainyard_plugins.data.prepare.pairs import Pairs  # jinja2 is slow to import

    return Pairs(data, tokenizer, images)
