"""What a .bin file of tokens says of itself, in a header or in an index beside it."""

import re
import struct
from pathlib import Path
from typing import NamedTuple

from trainyard.errors import Refused

HEAD_BYTES = 34
NPY_MARK = b"\x93NUMPY"
_INDEX_MARK = b"MMIDIDX\0\0"
_TYPE_CODES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}  # Megatron's, and LitGPT's
_SHARD_MARKS = {20240520: ("uint16", 50256), 20240801: ("uint32", 128000)}  # llm.c's, for GPT-2 and for Llama 3


class Header(NamedTuple):
    dtype: str
    size: int  # in bytes
    tokens: int
    end_token: int | None = None


class Index(NamedTuple):
    """After HEAD_BYTES it has each sequence's length, each one's offset, and the first sequence of each document."""

    path: Path | str
    dtype: str
    sequences: int
    documents: int  # one more than there are


def read_header(start: bytes) -> Header | None:
    if len(start) < 24:
        return None
    mark, _, tokens = struct.unpack_from("<3i", start)
    if mark in _SHARD_MARKS:
        dtype, end_token = _SHARD_MARKS[mark]
        return Header(dtype, 1024, tokens, end_token)
    name, _, code, tokens = struct.unpack_from("<7sQBQ", start)
    return Header(_TYPE_CODES[code], 24, tokens) if name == b"LITPKDS" and code in _TYPE_CODES else None


def index_path(tokens: Path) -> Path:
    return tokens.with_name(f"{tokens.name.rpartition('.bin')[0] or tokens.stem}.idx")


def read_index(tokens: Path) -> Index | None:
    if not (path := index_path(tokens)).is_file():
        return None
    with path.open("rb") as file:
        return index_from(file.read(HEAD_BYTES), path.stat().st_size, path)


def index_from(start: bytes, size: int, path: Path | str) -> Index:
    mark, version, code, sequences, documents = struct.unpack("<9sQBQQ", start.ljust(HEAD_BYTES))
    is_whole = size >= HEAD_BYTES + 12 * sequences + 8 * documents
    if (mark, version) != (_INDEX_MARK, 1) or code not in _TYPE_CODES or not is_whole:
        raise Refused(f"{path} is damaged, or is not Megatron's index of tokens. Copy it again, or move it away.")
    return Index(path, _TYPE_CODES[code], sequences, documents)


def is_flat_array(npy: Path) -> bool:
    """Reads the header without numpy, which takes as long to import as a check. OLMo's files have none."""
    with npy.open("rb") as file:
        start = file.read(256)
    return not start.startswith(NPY_MARK) or bool(re.search(rb"'shape': *\(\d+,\)", start))


def stated_dtype(tokens: Path) -> str | None:
    if index := read_index(tokens):
        return index.dtype
    with tokens.open("rb") as file:
        header = read_header(file.read(HEAD_BYTES))
    return header.dtype if header else None
