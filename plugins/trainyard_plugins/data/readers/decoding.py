"""From the bytes on disk to text with \\n line ends. The content decides how, not the name."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from trainyard.errors import Refused

_HEAD_BYTES = 4096
_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_MARKS = {  # UTF-32's marks first: one of them starts with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"\x28\xb5\x2f\xfd": "zstd", b"%PDF-": "a PDF"}


def _head(stream: BinaryIO) -> bytes:
    head = stream.read(_HEAD_BYTES)
    stream.seek(0)
    return head


def decompressed(raw: BinaryIO) -> BinaryIO:
    head = _head(raw)
    return next((opened(raw) for magic, opened in _COMPRESSIONS.items() if re.match(magic, head)), raw)


def _encoding(file: Path, head: bytes, stated: str | None) -> str:
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), stated):
        return marked
    # With no mark, UTF-16 shows in the zero high byte of its spaces, line ends and Latin letters.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 20, 10 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    what = next((name for magic, name in _NOT_TEXT.items() if head.startswith(magic)), "binary")
    if what != "binary" or even + odd > len(head) // 100:
        raise Refused(
            f"{file} is {what}, not text. Unpack it or save it as text, JSONL or CSV, "
            "or leave it out with a glob such as data.path='FOLDER/*.txt'."
        )
    return "utf-8"


def as_text(file: Path, stream: BinaryIO, encoding: str | None) -> io.TextIOWrapper:
    return io.TextIOWrapper(stream, _encoding(file, _head(stream), encoding))


def undecodable(file: Path, stated: str | None) -> Refused:
    """Reads the file again to find the line, which a buffered decoder does not know."""
    with file.open("rb") as raw:
        stream = decompressed(raw)
        encoding, line = _encoding(file, _head(stream), stated), 1
        decoder = codecs.getincrementaldecoder(encoding)()
        try:
            while block := stream.read(1 << 16):
                line += decoder.decode(block).count("\n")
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(error.encoding, "ignore").count("\n")
    return Refused(
        f"{file}:{line}: this is not {encoding.removesuffix('-sig').upper()} text. "
        "Save the file as UTF-8, or name its encoding, as in data.encoding=cp1252."
    )
