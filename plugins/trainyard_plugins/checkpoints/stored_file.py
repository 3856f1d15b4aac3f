"""Reads a part of a tensor from a checkpoint's file in an object store, and fetches little more than that part."""

import json
import math
import zlib
from typing import Any

import torch
from torch import Tensor

from trainyard.errors import Refused
from trainyard.host.objects import PART_BYTES, ObjectStore
from trainyard_plugins.base.boxes import Box

_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "I64": torch.int64, "I32": torch.int32,
    "I16": torch.int16, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool,
}  # fmt: skip


class StoredFile:
    def __init__(self, store: ObjectStore, name: str, entry: dict[str, Any]) -> None:
        """A folder that was copied into the store has no checksums of blocks, and was verified whole."""
        self.store, self.name, self.size = store, name, entry.get("size", math.inf)
        blocks = entry.get("blocks")
        self.block = blocks["bytes"] if blocks else 1
        self.checksums = b"".join(store.chunks(blocks["file"])) if blocks else None
        self._last: tuple[int, bytes] = (0, b"")  # a block, in which the next tensor often begins
        length = int.from_bytes(self._bytes(0, 8), "little")
        self.header, self.data_start = json.loads(bytes(self._bytes(8, 8 + length))), 8 + length

    def read(self, key: str, stored: Box, wanted: Box) -> Tensor:
        dtype, (begin, _) = _DTYPES[self.header[key]["dtype"]], self.header[key]["data_offsets"]
        strides = [math.prod(stored.shape[dim + 1 :]) for dim in range(len(stored.shape))]
        spans = list(zip(wanted.slices(stored), strides, strict=True))
        first = sum(span.start * stride for span, stride in spans)
        last = sum((span.stop - 1) * stride for span, stride in spans)
        start = self.data_start + begin + first * dtype.itemsize
        content = self._bytes(start, start + (last + 1 - first) * dtype.itemsize)
        return torch.frombuffer(content, dtype=dtype).as_strided(wanted.shape, strides).contiguous()

    def _bytes(self, start: int, stop: int) -> bytearray:
        low, high = start - start % self.block, min(self.size, stop + -stop % self.block)
        content = bytearray(self._last[1] if self._last[0] == low else b"")
        spans = [(at, min(high, at + PART_BYTES)) for at in range(low + len(content), high, PART_BYTES)]
        for (at, _), part in zip(spans, self.store.ranges(self.name, spans) if spans else [], strict=True):
            self._verify(at, memoryview(part))
            content += part
        last = (high - 1) // self.block * self.block
        self._last = last, bytes(content[last - low :])
        return content[start - low : stop - low]

    def _verify(self, at: int, part: memoryview) -> None:
        if self.checksums is None:
            return
        blocks = (part[start : start + self.block] for start in range(0, len(part), self.block))
        found = b"".join(zlib.crc32(block).to_bytes(4, "little") for block in blocks)
        if not self.checksums.startswith(found, 4 * (at // self.block)):
            raise Refused(
                f"{self.store.url} is damaged: {self.name} does not match its checksum. Restore it or, to go on from "
                "the checkpoint before, remove that folder from the store."
            )
