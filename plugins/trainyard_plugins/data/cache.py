"""A cache folder is whole or absent, whoever else is filling it and whoever was killed doing so."""

import fcntl
import shutil
import socket
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from trainyard.errors import Refused
from trainyard.plan.data import read_prepared
from trainyard.storage import flush_to_disk


@contextmanager
def writing_to(cache: Path) -> Iterator[None]:
    try:
        cache.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise Refused(
            f"Tokens cannot be written to {cache}: {error.strerror}. Free space, or change data.cache_dir."
        ) from error


def fill_once(folder: Path, fill: Callable[[Path], None]) -> None:
    with writing_to(folder.parent), folder.with_name(f".{folder.name}.lock").open("a") as lock:
        # Some shared file systems lock within one host only, so other hosts' drafts may be alive.
        prefix = f".{folder.name}.{socket.gethostname()}+"
        if _take(lock):
            for abandoned in folder.parent.glob(f"{prefix}*"):
                shutil.rmtree(abandoned, ignore_errors=True)
        if not read_prepared(folder):
            _fill_and_publish(folder.with_name(prefix + uuid.uuid4().hex), folder, fill)


def _take(lock: IO[str]) -> bool:
    """Takes the lock, and says whether it could. It only saves work, so a file system may lack locks."""
    with suppress(OSError):
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another launch that is preparing the same data.", file=sys.stderr, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        return True
    return False


def _fill_and_publish(draft: Path, folder: Path, fill: Callable[[Path], None]) -> None:
    try:
        draft.mkdir()
        fill(draft)
        for file in draft.iterdir():
            flush_to_disk(file)
        if folder.exists() and not read_prepared(folder):
            shutil.rmtree(folder, ignore_errors=True)
        try:
            draft.rename(folder)
        except OSError:
            if not read_prepared(folder):  # else another launch was first, with the same rows
                raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
