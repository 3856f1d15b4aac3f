"""Digests of whole files. Each is computed once for as long as the file is not touched."""

import hashlib
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from trainyard.storage import memo_path, read_json_if_intact, remember

LEAST_REMEMBERED_BYTES, ANNOUNCED_BYTES = 32 << 20, 1 << 30


def digests(files: Mapping[str, Path]) -> dict[str, str]:
    with ThreadPoolExecutor() as pool:
        return dict(zip(files, pool.map(_digest, files.values()), strict=True))


def _digest(file: Path) -> str:
    stat = file.stat()
    # The change time cannot be set back, so an edit that keeps size and date is still seen.
    memo = memo_path("digests", (str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    if known := (read_json_if_intact(memo) or {}).get("sha256"):
        return known
    if stat.st_size >= ANNOUNCED_BYTES:
        print(f"Reading {file.name} once, for its digest.", file=sys.stderr, flush=True)
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    if stat.st_size >= LEAST_REMEMBERED_BYTES:
        remember(memo, {"sha256": digest})
    return digest
