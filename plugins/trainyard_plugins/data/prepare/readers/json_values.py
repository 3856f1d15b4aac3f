"""JSON lines, a JSON array, or objects one after another: a value at a time, each with its line."""

import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from trainyard.errors import Refused
from trainyard_plugins.data.prepare.records import Record, plain_name

BLOCK_CHARACTERS = 1 << 20
_LOOKAHEAD = 4096
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # marks are left inside by joining files, and Ctrl-Z by old editors
_NAME = re.compile(r'"([^"]*)"\s*:')
_SCALAR_FIELD = r'\s*"[^"]*"\s*:\s*(?:"[^"]*"|[\w.+-]+)\s*'
_LIST_FIELD = r'\s*"(?:data|records|rows|items|examples|instances|train)"\s*:\s*(?=\[\s*\{)'
_WRAPPER = re.compile(rf"\{{(?:{_SCALAR_FIELD},)*{_LIST_FIELD}", re.IGNORECASE)
_WRAPPER_END = re.compile(rf"(?:,{_SCALAR_FIELD})*\}}")
_TOKEN_LIST = re.compile(r"\[\s*\d")
_MESSAGE_LIST = re.compile(r'\[\s*\{[^{}]*?"(role|from)"\s*:', re.IGNORECASE)
_DECODER = json.JSONDecoder()


def read_json_values(
    file: Path, text: TextIO, fields: Collection[str], one_a_line: bool, most: int
) -> Iterator[Record]:
    """An object that has none of `fields` may wrap the list of records, as in {"data": [...]}.

    A record may have `most` characters.
    """
    cursor = _Cursor(file, text, most)
    wrapper = None if one_a_line or cursor.peek() != "{" else cursor.match(_WRAPPER)
    if wrapper and not any(plain_name(name) in fields for name in _NAME.findall(wrapper[0])):
        cursor.move_to(wrapper.end())
        yield from _elements(cursor)
        end = cursor.match(_WRAPPER_END) if cursor.peek() else None
        if not end:
            raise cursor.refusal("more follows the list of records. Save that list alone, or as JSON lines.")
        cursor.move_to(end.end())
    while start := cursor.peek():
        if start == "[" and not (cursor.match(_TOKEN_LIST) or (one_a_line and cursor.match(_MESSAGE_LIST))):
            yield from _elements(cursor)
        else:
            yield cursor.value()
            while cursor.takes_line_end():  # as between most records
                yield cursor.value()
        cursor.take(",")


def _elements(cursor: "_Cursor") -> Iterator[Record]:
    cursor.take("[")
    while not cursor.take("]"):
        if not cursor.peek():
            raise cursor.refusal("the file ends inside its list, so it was cut short. Copy it again, or add the ].")
        yield cursor.value()
        if not cursor.take(",") and cursor.peek() not in ("]", ""):
            raise cursor.refusal("this is not valid JSON: a comma is missing before this record. Add it.")


class _Cursor:
    """A window on the text, for the standard decoder, which reads one value from a string."""

    def __init__(self, file: Path, text: TextIO, most: int) -> None:
        self.file, self.text, self.most = file, text, most
        self.window, self.at, self.line = "", 0, 1

    def _read_more(self) -> bool:
        held = len(self.window) - self.at
        if block := self.text.read(max(BLOCK_CHARACTERS, min(held, self.most - held))):
            self.window, self.at = self.window[self.at :] + block, 0
        return bool(block)

    def move_to(self, position: int) -> None:
        self.line += self.window.count("\n", self.at, position)
        self.at = position

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        return pattern.match(self.window, self.at, self.at + _LOOKAHEAD)

    def peek(self) -> str:
        """The next character that is not a space; nothing at the end."""
        while True:
            if len(self.window) - self.at < _LOOKAHEAD:
                self._read_more()
            space = self.match(_SPACE)
            if not space or space.end() == self.at:
                return self.window[self.at : self.at + 1]
            self.move_to(space.end())

    def takes_line_end(self) -> bool:
        """Does so only if an object starts the next line."""
        found = self.window.startswith("\n{", self.at)
        self.at, self.line = self.at + found, self.line + found
        return found

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def value(self) -> Record:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.window, self.at)
            except json.JSONDecodeError as error:
                may_go_on = error.pos > len(self.window) - 16 or error.msg.startswith("Unterminated")
                if may_go_on and len(self.window) - self.at >= self.most:
                    raise self.refusal(
                        f"this record has more than {self.most:,} characters. Split it or, if it is one long text, "
                        "save it as a .txt file, which may have any size."
                    ) from None
                if not (may_go_on and self._read_more()):
                    raise self._invalid(error) from None
            except (RecursionError, ValueError):
                raise self.refusal("this record is nested too deeply, or holds a huge number. Remove it.") from None
            else:
                record = Record(value, self.file, self.line)
                self.move_to(end)
                return record

    def _invalid(self, error: json.JSONDecodeError) -> Refused:
        line = self.line + self.window.count("\n", self.at, error.pos)
        where = f"column {error.colno}" if line == self.line else f"line {line}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        return self.refusal(f"this record is not valid JSON: {cause} at {where}. Mend or remove it.")

    def refusal(self, cause: str) -> Refused:
        return Refused(f"{self.file}:{self.line}: {cause}")
