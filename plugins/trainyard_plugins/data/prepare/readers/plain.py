"""A text file is one document, of any size."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from trainyard_plugins.data.prepare.records import Record

PASSAGE_CHARACTERS = 1 << 15


class Part(NamedTuple):
    """Holds a part of a document that is too long to hold at once."""

    content: Any
    first: bool
    last: bool


def read_plain(file: Path, text: TextIO) -> Iterator[Record]:
    for passage in passages(text):
        yield Record(passage, file, 1)


def passages(text: TextIO) -> Iterator[Part]:
    waiting, first = text.read(PASSAGE_CHARACTERS), True
    while block := text.read(PASSAGE_CHARACTERS):
        cut = _word_boundary(waiting)
        yield Part(waiting[:cut], first, False)
        waiting, first = waiting[cut:] + block, False
    yield Part(waiting, first, True)


def _word_boundary(text: str) -> int:
    """Finds the last place where tokenizers split anyway: before a space between words, or else at a line's start."""
    for separator, offset in ((" ", 0), ("\n", 1)):
        earliest = len(text) // 2 + 1
        at = text.rfind(separator, earliest, len(text) - 1)
        while at > 0:
            if not text[at - 1].isspace() and text[at + 1].isalpha():
                return at + offset
            at = text.rfind(separator, earliest, at)
    return len(text)
