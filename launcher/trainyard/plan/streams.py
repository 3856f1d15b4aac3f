"""Data whose sequences are cut from streams of tokens: shards where they lie, and text that is tokenised once."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from trainyard.errors import Refused
from trainyard.host.objects import ObjectStore
from trainyard.plan.data_files import file_stamps
from trainyard.plan.token_files import index_path, is_flat_array
from trainyard.storage import is_url

TEXTS = "texts"  # the folder of the cache that has a folder for each unit
UNIT_BYTES = 256 << 20  # of files, from which on another unit begins. Changing it changes what is held out
SHARD_ENDINGS = (".bin", ".npy")


class Stamped(NamedTuple):
    name: str  # a path or a URL
    size: int
    stamp: str  # changes when it is written to


class Shard(NamedTuple):
    tokens: Stamped
    idx: Stamped | None


class Unit(NamedTuple):
    """Neighbouring files of text, or a data set, that one process tokenises."""

    name: str
    source: int  # or the number of its group of held-out files
    files: tuple[Path, ...]
    is_held_out: bool


def stamped(path: Path) -> Stamped:
    stat = path.stat()  # the change time cannot be set back
    return Stamped(str(path), stat.st_size, f"{stat.st_ctime_ns} {stat.st_mtime_ns}")


def are_shards(files: Sequence[Path]) -> bool:
    return all(file.suffix == ".bin" or (file.suffix == ".npy" and is_flat_array(file)) for file in files)


def local_shards(files: Sequence[Path]) -> list[Shard]:
    indices = {file: index_path(file) for file in files if file.suffix == ".bin" and index_path(file).is_file()}
    return [Shard(stamped(file), stamped(indices[file]) if file in indices else None) for file in files]


def stored_shards(url: str) -> list[Shard]:
    """`url` names an object, a folder, a pattern, or Megatron's two files by their stem."""
    bucket, _, pattern = url.partition("://")[2].partition("/")
    root, pattern = f"{url.partition('://')[0]}://{bucket}", pattern.rstrip("/").removesuffix(".idx")
    store, before_magic = ObjectStore(root, in_haste=True), re.split(r"[*?\[]", pattern)[0]
    listed = store.list_below(pattern) if before_magic == pattern else {}
    if not listed:
        folder = before_magic.rpartition("/")[0]
        listed = store.list_below(folder) if before_magic != pattern else store.list_top(folder)
    objects = {name: Stamped(f"{root}/{name}", found.size, found.tag) for name, found in sorted(listed.items())}
    shards = [
        Shard(found, objects.get(f"{name.removesuffix('.bin')}.idx"))
        for name, found in objects.items()
        if name.endswith(SHARD_ENDINGS) and not PurePosixPath(name).name.startswith(".") and _is_named(name, pattern)
    ]
    if not shards:
        raise Refused(f"{url} names no .bin or .npy object. Only shards of tokens are read from a store.")
    return shards


def _is_named(name: str, pattern: str) -> bool:
    """As on a disk, only ** reaches into folders, and a folder that is named is read whole."""
    parts, wanted = name.split("/"), pattern.split("/") if pattern else []
    if "**" in wanted:
        return fnmatchcase(name, pattern) or fnmatchcase(name, pattern.replace("**/", ""))
    return name == f"{pattern}.bin" or (len(parts) >= len(wanted) and all(map(fnmatchcase, parts, wanted)))


def has_urls(entries: Sequence[str]) -> bool:
    return any(map(is_url, entries))


def text_units(
    files: Sequence[Path],
    source: int,
    is_held_out: bool,
    may_divide: bool,
    keys: object,
) -> Iterator[Unit]:
    """`keys` are all that the tokens depend on, besides the files."""
    groups: list[list[Path]] = [[]]
    size = 0
    for file in files:
        if may_divide and size >= UNIT_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += file.stat().st_size
    for group in groups:
        name = hashlib.sha256(ascii((is_held_out, keys, file_stamps(group))).encode()).hexdigest()[:24]
        yield Unit(name, source, tuple(group), is_held_out)
