"""A cache folder is whole or absent, whoever else is filling it and whoever was killed doing so."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainyard.errors import Refused
from trainyard.plan.data import SUMMARY, read_prepared
from trainyard.runs.lock import FolderLock
from trainyard.storage import drafting, remove_drafts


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
    lock = FolderLock(folder.parent / ".locks" / folder.name, patience_seconds=math.inf)
    with writing_to(folder.parent):
        if lock.owner(wait=False):
            print("Waiting for another launch that is preparing the same data.", file=sys.stderr, flush=True)
        with lock:
            remove_drafts(folder)
            if not read_prepared(folder):
                with drafting(folder, last=SUMMARY) as draft:
                    draft.mkdir()
                    fill(draft)
