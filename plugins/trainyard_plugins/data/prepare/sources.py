"""The records of each source, and the held-out ones."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from trainyard.config.schema import Config
from trainyard.plan.data import DataFacts, RecordCounts
from trainyard_plugins.data.prepare.fields import by_roles
from trainyard_plugins.data.prepare.held_out import Share, are_enough, fingerprints, without_copies
from trainyard_plugins.data.prepare.progress import Advance
from trainyard_plugins.data.prepare.prompt_fields import with_prompts
from trainyard_plugins.data.prepare.readers import read_records
from trainyard_plugins.data.prepare.readers.plain import Part
from trainyard_plugins.data.prepare.records import Record


class SourceRecords:
    def __init__(self, config: Config, facts: DataFacts) -> None:
        self.config, self.data, self.facts = config, config.data, facts
        self.isolates = self.data.isolate_held_out and self.data.kind != "sample"
        self._by_roles = with_prompts if self.data.has_prompts else by_roles

    def training(
        self, source: int, files: Sequence[Path], counts: RecordCounts, share: Share, advance: Advance
    ) -> tuple[Iterator[Record], float]:
        """Returns the records and, if they are too few for `share` to take any, the fraction still to hold out."""
        records, fraction = self._all(source, files, counts, advance), self.data.eval_fraction
        if self._held_out_prints:
            records = without_copies(records, self._held_out_prints, counts)
        if not (fraction and self.isolates):
            return records, fraction
        if self.data.has_messages or are_enough(self._all(source, files, RecordCounts()), fraction):
            return share.others(records), 0.0
        return records, fraction

    def held_out(
        self, group: int, files: Sequence[Path], counts: RecordCounts, advance: Advance | None = None
    ) -> Iterator[Record]:
        return self._by_roles(
            self._records(group, files, self.data.of_source(group).eval_split, advance), self.data, counts
        )

    @cached_property
    def _held_out_prints(self) -> set[int]:
        groups = enumerate(self.facts.held_out_groups if self.isolates else ())
        return fingerprints(record for group, files in groups for record in self.held_out(group, files, RecordCounts()))

    def _all(
        self, source: int, files: Sequence[Path], counts: RecordCounts, advance: Advance | None = None
    ) -> Iterator[Record]:
        limit = self.data.max_records if self.config.has_effect("data.max_records") else None
        records = self._records(source, files, self.data.of_source(source).split, advance)
        return self._by_roles(_first(limit, records), self.data, counts)

    def _records(self, source: int, files: Sequence[Path], split: Any, advance: Advance | None) -> Iterator[Record]:
        if self.data.dataset and split and self.data.kind != "sample":
            from trainyard_plugins.data.prepare.named_dataset import NamedDataset  # datasets is an extra

            yield from NamedDataset(self.data.of_source(source), self.facts, self.facts.commit_of(source)).records(
                split
            )
        for file in files:
            yield from read_records(file, self.data, advance or (lambda _: None))


def _first(count: int | None, records: Iterator[Record]) -> Iterator[Record]:
    """A file of plain text or of bare tokens is one record, which comes in parts."""
    seen = 0
    for record in records:
        yield record
        seen += record.value.last if isinstance(record.value, Part) else 1
        if seen == count:
            return
