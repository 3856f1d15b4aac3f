"""Keeps held-out records out of training."""

import math
import pickle
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from trainyard.plan.data import Notice, RecordCounts
from trainyard_plugins.data.prepare.readers.plain import Part
from trainyard_plugins.data.prepare.records import Record


def numbered(records: Iterable[Record]) -> Iterator[tuple[int, Record]]:
    """Counts from 0. The parts of a long text, or of an array, have one number."""
    number = -1
    for record in records:
        number += record.value.first if isinstance(record.value, Part) else 1
        yield number, record


def are_enough(records: Iterable[Record], fraction: float) -> bool:
    return any((number + 1) * fraction >= 1 for number, _ in numbered(records))


class Share:
    """Takes evenly spaced records, whatever the seed. They wait in `spool`, a private file."""

    def __init__(self, fraction: float, spool: IO[bytes]) -> None:
        self.fraction, self.spool, self.seen, self.waiting = fraction, spool, 0, 0

    def others(self, records: Iterable[Record]) -> Iterator[Record]:
        before = self.seen
        for number, record in numbered(records):
            self.seen = before + number + 1
            if math.floor(self.seen * self.fraction + 0.5) > math.floor((self.seen - 1) * self.fraction + 0.5):
                pickle.dump(record, self.spool, pickle.HIGHEST_PROTOCOL)
                self.waiting += 1
            else:
                yield record

    def taken(self) -> Iterator[Record]:
        self.spool.seek(0)
        return (pickle.load(self.spool) for _ in range(self.waiting))


def fingerprints(records: Iterable[Record]) -> set[int]:
    return {found for found in map(_fingerprint, records) if found is not None}


def without_copies(records: Iterable[Record], held_out: set[int], counts: RecordCounts) -> Iterator[Record]:
    """If nothing else is there, the user evaluates on the training data, and a rule says so."""
    copies: list[Record] | None = []
    for record in records:
        if _fingerprint(record) not in held_out:
            copies = None
            yield record
            continue
        counts.note(Notice.HELD_OUT_COPY, "", record.place)
        if copies is not None:
            copies.append(record)
    if copies:
        del counts.notices[Notice.HELD_OUT_COPY]
        counts.note(Notice.ALL_HELD_OUT, "", copies[0].place)
        yield from copies


def _fingerprint(record: Record) -> int | None:
    """A part of a longer record has none. The fields have the names of their roles, and the unused ones are gone."""
    value = record.value
    if isinstance(value, Part):
        if not (value.first and value.last):
            return None
        value = value.content
    if isinstance(value, dict):
        filled = {role: held for role, held in sorted(value.items()) if held is not None and held != ""}
        value = filled.get("text") or filled
    if isinstance(value, np.ndarray):
        return hash(value.astype(np.int64).tobytes())
    return hash(value if isinstance(value, str) else repr(value))
