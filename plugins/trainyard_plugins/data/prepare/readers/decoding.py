"""Turns a stream of bytes into text with \\n line ends."""

import codecs
import io
import json
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from trainyard.errors import Refused

_HEAD_BYTES = 4096
_MARKED = ("utf-8-sig", "utf-16", "utf-32")
_LEAVE_OUT = "leave it out with a glob such as data.path='FOLDER/*.txt'"


def as_text(file: Path, stream: BinaryIO, stated: str | None) -> io.TextIOWrapper:
    """A byte-order mark overrules the stated encoding, so that one folder may hold both kinds of file."""
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    found = json.detect_encoding(head)  # tells the Unicode forms apart, in any text, and never guesses another
    encoding = stated if stated and found not in _MARKED else found
    # These would decode without an error, and be learned.
    if head.decode(encoding, "ignore").count("\0") > len(head) // 100 or head.startswith(b"%PDF-"):
        raise Refused(
            f"{file} is not text: it may be a PDF, a zip archive or a spreadsheet. "
            f"Unpack it, save it as UTF-8 text, JSONL or CSV, or {_LEAVE_OUT}."
        )
    return io.TextIOWrapper(stream, encoding)


def undecodable(file: Path, stream: BinaryIO, encoding: str) -> Refused:
    """Reads the stream again to find the line, which a buffered decoder does not know."""
    stream.seek(0)
    line = 1
    with suppress(UnicodeError):
        for piece in codecs.iterdecode(iter(lambda: stream.readline(1 << 16), b""), encoding):
            line += piece.count("\n")
    return Refused(
        f"{file}:{line}: this is not {encoding.removesuffix('-sig').upper()} text. Save the file as UTF-8, "
        f"name its encoding, as in data.encoding=cp1252, or {_LEAVE_OUT}."
    )
