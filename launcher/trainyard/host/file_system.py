"""Tries what a run cannot do without. It does without renaming folders, links, modes and fsync."""

import os
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainyard.storage import NO_ROOM


def missing_ability(folder: Path) -> str | None:
    """Completes "its file system cannot ...". A disk that is only full is left to the estimate of space."""
    first, second = (folder / f".trial-{uuid.uuid4().hex}" for _ in range(2))

    def append() -> None:
        with second.open("a") as file:
            file.write("more")

    trials: dict[str, Callable[[], object]] = {
        "create a file": lambda: (first.write_text("new"), second.write_text("old")),
        "rename a file over another": lambda: first.replace(second),
        "append to a file": append,
        "shorten a file": lambda: os.truncate(second, 1),
        "remove a file": second.unlink,
    }
    for ability, trial in trials.items():
        try:
            trial()
        except OSError as error:
            for path in (first, second):
                with suppress(OSError):
                    path.unlink()
            return None if error.errno in NO_ROOM else f"{ability} ({error.strerror})"
    return None
