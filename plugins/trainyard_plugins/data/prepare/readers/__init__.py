"""Reads a file as a stream of records, whatever its format, compression and encoding."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from xopen import xopen

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard.plan.data_files import file_format
from trainyard_plugins.data.prepare.progress import Advance
from trainyard_plugins.data.prepare.readers.arrays import read_bin, read_npy
from trainyard_plugins.data.prepare.readers.decoding import as_text, undecodable
from trainyard_plugins.data.prepare.readers.delimited import read_delimited
from trainyard_plugins.data.prepare.readers.json_values import read_json_values
from trainyard_plugins.data.prepare.readers.parquet import read_parquet
from trainyard_plugins.data.prepare.readers.plain import read_plain
from trainyard_plugins.data.prepare.records import MOST_CHARACTERS, MOST_CHAT_CHARACTERS, Record, useful_fields


def read_records(file: Path, data: Data, advance: Advance) -> Iterator[Record]:
    try:
        reported, size = 0, file.stat().st_size
        if size == 0:
            return
        # Opened with no name, so that xopen goes by the content: browsers unpack a download and keep its .gz.
        with os.fdopen(os.open(file, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as stream:
            for number, record in enumerate(_records(file, stream, data)):
                yield record
                if number % 64 == 0 or not isinstance(record.value, dict):
                    position = max(raw.tell(), reported)
                    advance(position - reported)
                    reported = position
        advance(size - reported)
    except Refused:
        raise
    except Exception as error:  # each decompressor has an error class of its own
        raise Refused(f"{file} is damaged or cannot be read: {error}. Copy or download it again.") from error


def _records(file: Path, stream: BinaryIO, data: Data) -> Iterator[Record]:
    form = file_format(file)
    if form == "parquet":
        yield from read_parquet(file, stream, data)
    elif form == "arrow":
        from trainyard_plugins.data.prepare.readers.arrow import read_arrow  # datasets is an extra

        yield from read_arrow(file, data)
    elif form == "npy":
        yield from read_npy(file, stream)
    elif form == "bin":
        yield from read_bin(file, stream, data.token_dtype)
    else:
        with as_text(file, stream, None if data.kind == "sample" else data.encoding) as text:
            try:
                if form in ("csv", "tsv"):
                    yield from read_delimited(file, text, data)
                elif form == "text" and data.kind in ("sample", "text"):
                    yield from read_plain(file, text)
                else:
                    most = MOST_CHAT_CHARACTERS if data.has_messages else MOST_CHARACTERS
                    yield from read_json_values(file, text, useful_fields(data), form != "json", most)
            except UnicodeError as error:
                raise undecodable(file, stream, text.encoding) from error
