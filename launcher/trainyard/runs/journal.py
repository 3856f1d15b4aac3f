"""Files of JSON lines that one process appends to while others read: metrics and events.

A long run has millions of lines, so nothing here holds a whole file in memory.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any

BLOCK_BYTES = 1 << 16
LONGEST_LINE_BYTES = 1 << 20  # a longer one is damage, such as the zeros that a crash leaves

Record = dict[str, Any]


def _line(record: Mapping[str, Any]) -> str:
    strict = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value for name, value in record.items()
    }
    return json.dumps(strict, allow_nan=False) + "\n"


def _parse(line: bytes) -> Record | None:
    with suppress(ValueError):  # cut short by a kill
        record = json.loads(line)
        if isinstance(record, dict):
            return record
    return None


def append(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(_line(record))


class Tail:
    """Gives the whole lines that were added since the last call."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path, self.offset = path, offset

    def lines(self) -> list[bytes]:
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self.offset)
            whole, newline, _ = file.read().rpartition(b"\n")
            self.offset += len(whole) + len(newline)
            return whole.splitlines()
        return []

    def read(self) -> list[Record]:
        return [record for record in map(_parse, self.lines()) if record is not None]


def size_of(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _lines_backwards(file: IO[bytes], holding: bytes) -> Iterator[tuple[int, bytes]]:
    """Gives the whole lines that hold these bytes, last first, each with the offset of its end."""
    position, rest = file.seek(0, os.SEEK_END), b""
    while position:
        start = max(0, position - BLOCK_BYTES)
        file.seek(start)
        data = file.read(position - start) + rest
        position = start
        # The block's first line may begin in the block before it.
        cut = (data.find(b"\n") + 1 or len(data)) if start else 0
        rest, whole = data[: min(cut, LONGEST_LINE_BYTES)], data[cut : data.rfind(b"\n") + 1]
        if holding not in whole:
            continue
        end = start + cut + len(whole)
        for line in reversed(whole.split(b"\n")[:-1]):
            if holding in line:
                yield end, line
            end -= len(line) + 1


def _newest_first(path: Path, field: str) -> Iterator[tuple[int, Record]]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for end, line in _lines_backwards(file, json.dumps(field).encode()):
            record = _parse(line)
            if record and field in record:
                yield end, record


def last_with(path: Path, field: str) -> Record | None:
    """Returns the last record that has this field."""
    return next((record for _, record in _newest_first(path, field)), None)


def latest_records(path: Path, count: int) -> list[Record]:
    return [record for _, record in islice(_newest_first(path, "step"), count)][::-1]


def all_records(path: Path) -> Iterator[Record]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in iter(lambda: file.readline(LONGEST_LINE_BYTES), b""):
            record = _parse(line)
            if record and "step" in record:
                yield record


def _last_up_to(path: Path, step: int) -> tuple[int, Record]:
    if step > 0:
        for end, record in _newest_first(path, "step"):
            if record["step"] <= step:
                return end, record
    return 0, {}


def record_of(path: Path, step: int) -> Record | None:
    _, record = _last_up_to(path, step)
    return record if record.get("step") == step else None


def records_between(path: Path, first: int, last: int) -> list[Record]:
    """Returns the records of these steps and of those between them, in their order."""
    found = []
    for _, record in _newest_first(path, "step"):
        if record["step"] < first:
            break
        if record["step"] <= last:
            found.append(record)
    return found[::-1]


def end_of_step(path: Path, step: int) -> int:
    return _last_up_to(path, step)[0]


def drop_after(path: Path, step: int) -> None:
    """Drops the steps past the checkpoint, which will run again and must be there once."""
    end = end_of_step(path, step)
    with path.open("ab") as file:
        file.truncate(end)


def sample(path: Path, field: str, parts: int, most: int) -> Iterator[list[Record]]:
    """Cuts the file into equal parts, and gives of each its first records that have this field, up to `most`."""
    holding, size = json.dumps(field).encode(), size_of(path)
    with suppress(FileNotFoundError), path.open("rb") as file:
        for part in range(parts):
            position, end = size * part // parts, size * (part + 1) // parts
            file.seek(max(0, position - 1))
            if position:  # a line belongs to the part in which it begins
                position += len(file.readline(LONGEST_LINE_BYTES)) - 1
            records: list[Record] = []
            while position < end and len(records) < most:
                line = file.readline(LONGEST_LINE_BYTES)
                position += len(line) or size  # a resume may have cut the file back meanwhile
                record = _parse(line) if holding in line else None
                if record and field in record:
                    records.append(record)
            yield records
