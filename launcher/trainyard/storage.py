"""Files that are whole or absent, and that say which format they have."""

import errno
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainyard.errors import Refused

NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
# How a file system says that it does not do something. gcsfuse gives EMFILE for a folder of too many files.
UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EPERM, errno.EXDEV, errno.EMFILE)
# A process that dies of a full disk frees a little, so a disk counts as full well above its last byte.
LEAST_ROOM_BYTES = 1 << 18
CHUNK_BYTES = 1 << 22


def cache_root() -> Path:
    if chosen := os.environ.get("TRAINYARD_CACHE"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trainyard"


def memo_path(kind: str, question: object) -> Path:
    return cache_root() / kind / f"{hashlib.sha256(ascii(question).encode()).hexdigest()[:32]}.json"


def remember(memo: Path, answer: dict[str, Any]) -> None:
    """A memo only saves work, so a cache that cannot be written is no error."""
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        write_json(memo, answer)


def is_url(name: str | Path) -> bool:
    """Also knows one whose two slashes a Path has made one."""
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", str(name)))


@contextmanager
def if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with if_supported():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def share_like_its_folder(path: Path) -> None:
    """safetensors leaves a file to its owner alone."""
    with suppress(PermissionError), if_supported():
        path.chmod(path.parent.stat().st_mode & 0o666)


def move_folder(source: Path, target: Path, last: str = "") -> None:
    """Where a folder cannot be renamed, or is half moved, its files move one by one, ending with `last`."""
    if not target.exists():
        with if_supported():
            source.rename(target)
            return
    target.mkdir(exist_ok=True)
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name == last):
        if entry.is_dir():
            move_folder(entry, target / entry.name, last)
        else:
            entry.replace(target / entry.name)
    source.rmdir()


def lack_of_room(directory: Path) -> str | None:
    """Returns the system's words if the disk or a quota is full. It tries a write, as free space shows no quota."""
    try:
        with tempfile.TemporaryFile(dir=directory) as probe:
            probe.write(os.urandom(LEAST_ROOM_BYTES))  # zeros would take no room on a disk that compresses
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        return error.strerror if error.errno in NO_ROOM else None
    return None


@contextmanager
def drafting(path: Path, last: str = "") -> Iterator[Path]:
    """Gives a hidden name beside `path`. The file, link or folder that the block makes there then takes its place.

    `last` is the file by which readers know that such a folder is whole.
    """
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        yield draft
        if draft.is_dir() and not draft.is_symlink():
            for file in filter(Path.is_file, draft.iterdir()):
                flush_to_disk(file)
            shutil.rmtree(path, ignore_errors=True)
            move_folder(draft, path, last)
            return
        if not draft.is_symlink():
            with suppress(OSError):  # others may share the file
                shutil.copymode(path, draft)
            flush_to_disk(draft)
        draft.replace(path)
    finally:
        _remove(draft)


def remove_drafts(path: Path) -> None:
    """Removes those that a kill has left. Call it only under a lock on `path`."""
    for draft in path.parent.glob(f".{path.name}.{'?' * 32}"):
        _remove(draft)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def write_atomically(path: Path, text: str) -> None:
    with drafting(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="surrogateescape")


def as_stored(value: Any) -> Any:
    """Returns a key's value as JSON gives it back."""
    return list(value) if isinstance(value, tuple) else value


def write_json(path: Path, content: dict[str, Any], version: int = 1) -> None:
    write_atomically(path, json_text(content, version))


def write_json_through(spare: Path, path: Path, content: dict[str, Any], version: int = 1) -> None:
    """Writes a file on a full disk, into the blocks of a spare one that was made while there was room."""
    with spare.open("r+", encoding="utf-8") as file:
        file.write(json_text(content, version))
        file.truncate()
    spare.replace(path)


def json_text(content: dict[str, Any], version: int) -> str:
    return json.dumps({"version": version, **content}, indent=1) + "\n"


def read_json(path: Path, version: int = 1) -> dict[str, Any]:
    """Reads a stored file. Raises OSError or ValueError if it is missing or damaged, and Refused if it is newer."""
    content = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(content, dict) or not isinstance(content.get("version"), int):
        raise ValueError(f"{path.name} has no format version")
    found = content.pop("version")
    if found > version:
        raise Refused(
            f"{path} has format version {found}, and this Trainyard reads up to {version}. "
            "Upgrade Trainyard to open it."
        )
    return content


def read_json_if_intact(path: Path, version: int = 1) -> dict[str, Any] | None:
    try:
        return read_json(path, version)
    except (OSError, ValueError):
        return None


def file_chunks(path: Path, most_bytes: int = sys.maxsize) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(min(CHUNK_BYTES, most_bytes - file.tell())):
            yield chunk


def checksum_of(chunks: Iterable[bytes]) -> int:
    checksum = 0
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def file_checksum(path: Path) -> int:
    return checksum_of(file_chunks(path))


def content_checksum(content: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())
