"""Reads tokens from a .npy or .bin file. A flat array is one document, unless an index divides it."""

from collections.abc import Iterator
from itertools import count, pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np

from trainyard.errors import Refused
from trainyard.plan.token_files import HEAD_BYTES, Index, read_header, read_index
from trainyard_plugins.data.prepare.readers.plain import Part
from trainyard_plugins.data.prepare.records import Record

BLOCK_TOKENS = 1 << 18


def read_npy(file: Path, stream: BinaryIO) -> Iterator[Record]:
    shape, dtype = npy_header(file, stream)
    if len(shape) == 1:
        yield from _flat(file, stream, dtype, shape[0])
        return
    for number in range(1, shape[0] + 1):
        yield Record(_exactly(file, stream, dtype, shape[1]), file, number, " row ")
    _require_end(file, stream)


def read_bin(file: Path, stream: BinaryIO, named_dtype: str | None) -> Iterator[Record]:
    if index := read_index(file):
        yield from _indexed(file, stream, index)
        return
    start = stream.read(24)
    if header := read_header(start):
        stream.read(header.size - len(start))
        yield from _flat(file, stream, _little_endian(header.dtype), header.tokens)
    elif named_dtype:
        yield from _flat(file, stream, _little_endian(named_dtype), None, start)
    else:
        raise Refused(f"{file} does not say how wide its tokens are. Set data.token_dtype=uint16 or uint32.")


def _little_endian(name: str) -> np.dtype:
    return np.dtype(name).newbyteorder("<")


def _flat(file: Path, stream: BinaryIO, dtype: np.dtype, stated: int | None, start: bytes = b"") -> Iterator[Record]:
    tokens_read = 0
    for number in count(1):
        block, start = start + stream.read(BLOCK_TOKENS * dtype.itemsize - len(start)), b""
        if not block or len(block) % dtype.itemsize:
            break
        tokens = np.frombuffer(block, dtype)
        yield Record(Part(tokens, number == 1, False), file, tokens_read + 1, " from token ")
        tokens_read += len(tokens)
    if stated is None and block:
        raise Refused(f"{file} ends part-way through its tokens. Copy it again, or check data.token_dtype.")
    if stated is not None and (block or tokens_read != stated):
        raise Refused(f"{file} ends part-way through its tokens, or goes on: its header has {stated:,}. Copy it again.")


def _indexed(file: Path, stream: BinaryIO, index: Index) -> Iterator[Record]:
    dtype, content = _little_endian(index.dtype), np.memmap(index.path, np.uint8, "r")
    lengths = np.frombuffer(content, "<i4", index.sequences, HEAD_BYTES)
    starts = np.frombuffer(content, "<i8", index.documents, HEAD_BYTES + 12 * index.sequences)
    for number, (first, end) in enumerate(pairwise(starts), 1):
        size = int(lengths[first:end].sum())
        for done in range(0, size, BLOCK_TOKENS):
            tokens = _exactly(file, stream, dtype, min(BLOCK_TOKENS, size - done))
            yield Record(Part(tokens, done == 0, done + len(tokens) == size), file, number, " document ")
    _require_end(file, stream)


def _exactly(file: Path, stream: BinaryIO, dtype: np.dtype, tokens: int) -> np.ndarray:
    block = stream.read(tokens * dtype.itemsize)
    if len(block) < tokens * dtype.itemsize:
        raise Refused(f"{file} ends part-way through its tokens. Copy it again.")
    return np.frombuffer(block, dtype)


def _require_end(file: Path, stream: BinaryIO) -> None:
    if stream.read(1):
        raise Refused(f"{file} has more tokens than its header or its .idx file says. Copy it again.")


def npy_header(file: Path | str, stream: BinaryIO) -> tuple[tuple[int, ...], np.dtype]:
    npy = np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read(stream)
    except ValueError as error:
        raise Refused(f"{file} is not a .npy file: {error}. Save it with numpy.save.") from error
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
        order = " in Fortran order" if by_column else ""
        raise Refused(
            f"{file} holds {dtype} of shape {shape}{order}. Save whole numbers in C order, flat or one record a row."
        )
    return shape, dtype
