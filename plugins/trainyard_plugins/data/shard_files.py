"""Reads parts of a file or an object, and notices if it changes. Nothing is mapped: file systems limit that."""

import os
import threading
from collections import OrderedDict
from functools import cache
from pathlib import Path

import numpy as np

from trainyard.errors import Refused, RunFailed
from trainyard.host.objects import ObjectStore
from trainyard.plan.streams import Stamped
from trainyard.storage import is_url

MOST_OPEN = 128
BLOCK_NUMBERS = 1024
_open: OrderedDict[str, int] = OrderedDict()
_turn = threading.Lock()


@cache
def _store(root: str) -> ObjectStore:
    return ObjectStore(root)


def _descriptor(name: str) -> int:
    if name not in _open:
        if len(_open) >= MOST_OPEN:
            os.close(_open.popitem(last=False)[1])
        _open[name] = os.open(name, os.O_RDONLY)
    _open.move_to_end(name)
    return _open[name]


def close_files() -> None:
    with _turn:
        while _open:
            os.close(_open.popitem()[1])


class ShardFile:
    def __init__(self, file: Stamped, seen_at: float | None = None) -> None:
        """A file that was written after `seen_at` has changed. Each node may have a copy of its own from before."""
        self.name, self.size, self.stamp = file
        self.is_far, self.seen_at = is_url(self.name), seen_at

    def read(self, start: int, size: int) -> bytes:
        size = min(size, self.size - start)
        if size <= 0:
            return b""
        content = self._from_store(start, size) if self.is_far else self._from_disk(start, size)
        if content is None or len(content) != size:
            raise RunFailed(
                f"{self.name} has changed since the run was checked. Put it back, and run the same command again."
            )
        return content

    def _from_store(self, start: int, size: int) -> bytes | None:
        scheme, _, bucket, name = self.name.split("/", 3)
        return _store(f"{scheme}//{bucket}").part(name, start, size, self.stamp)

    def _from_disk(self, start: int, size: int) -> bytes | None:
        try:
            with _turn:
                content, now = os.pread(_descriptor(self.name), size, start), Path(self.name).stat()
        except OSError as error:
            raise Refused(f"{self.name} cannot be read: {error.strerror}. Every node must see the shards.") from error
        is_newer = self.seen_at and now.st_mtime > self.seen_at and not self.stamp.endswith(f" {now.st_mtime_ns}")
        return None if is_newer or now.st_size != self.size else content


class Ascending:
    """An array of numbers in a file, in ascending order. A search reads a few small blocks of it."""

    def __init__(self, file: ShardFile, offset: int, count: int, largest: int) -> None:
        self.file, self.offset, self.count, self.largest = file, offset, count, largest

    def block(self, first: int) -> np.ndarray:
        return np.frombuffer(self.file.read(self.offset + 8 * first, 8 * min(BLOCK_NUMBERS, self.count - first)), "<i8")

    def between(self, low: int, high: int) -> tuple[int, np.ndarray]:
        """Returns the place of the first number from `low` on, and the numbers from there that are below `high`."""
        first, numbers = self._find(low)
        parts, end = [numbers], first + len(numbers)
        while end < self.count and (not len(parts[-1]) or parts[-1][-1] < high):
            parts.append(self.block(end))
            end += len(parts[-1])
        found = np.concatenate(parts)
        return first, found[: found.searchsorted(high)]

    def _find(self, wanted: int) -> tuple[int, np.ndarray]:
        """Guesses where it lies, as lengths even out. After two bad guesses it halves the range every other time."""
        low, high, least, most, tries = 0, self.count, 0, max(self.largest, wanted + 1), 0
        while True:
            share = 0.5 if tries > 2 and tries % 2 else (wanted - least) / max(1, most - least)
            first = max(low, min(low + int(share * (high - low)) - BLOCK_NUMBERS // 2, high - BLOCK_NUMBERS))
            numbers, tries = self.block(first), tries + 1
            at = int(numbers.searchsorted(wanted))
            if at == 0 and first > low:
                high, most = first, int(numbers[0])
            elif at == len(numbers) and first + at < high:
                low, least = first + at, int(numbers[-1])
            else:
                return first + at, numbers[at:]
