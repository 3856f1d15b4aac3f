"""What a row of the cache has beside its tokens, as a line of JSON: a prompt's columns, or where its images are."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

OFFSET = np.dtype("<u8")
WHERE = "where"  # in a note: what may change while the data stays the same, as the place of its record


def notes_file(rows: Path) -> Path:
    return rows.with_suffix(".notes")


def _ends_file(rows: Path) -> Path:
    return rows.with_suffix(".ends")


class NoteWriter:
    """Has an entry for each row. Give it the rows that came before the first note."""

    def __init__(self, rows: Path, stack: ExitStack, rows_before: int) -> None:
        self.lines, self.ends = (stack.enter_context(file(rows).open("wb")) for file in (notes_file, _ends_file))
        for _ in range(rows_before):
            self.write({})

    def write(self, note: dict[str, Any]) -> bytes:
        """Returns what the data's digest takes of it."""
        self.lines.write(json.dumps(note, default=str).encode() + b"\n")
        self.ends.write(np.array(self.lines.tell(), OFFSET).tobytes())
        return json.dumps(note | {WHERE: None}, default=str).encode() if note else b""


def read_note(rows: Path, number: int) -> dict[str, Any]:
    if not notes_file(rows).exists():
        return {}
    start = np.fromfile(_ends_file(rows), OFFSET, 1, offset=(number - 1) * OFFSET.itemsize)[0] if number else 0
    with notes_file(rows).open("rb") as lines:
        lines.seek(int(start))
        return json.loads(lines.readline())
