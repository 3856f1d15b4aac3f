"""Which runs use an entry of the token cache. They may lie anywhere, so each leaves a note beside the entry."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from trainyard.runs.folder import RunFolder
from trainyard.storage import read_json_if_intact, write_json

USERS = ".users"


def note_user(entry: Path, run: RunFolder) -> None:
    with suppress(OSError):  # another's cache, which this user cannot clean either
        notes = entry.parent / USERS / entry.name
        notes.mkdir(parents=True, exist_ok=True)
        write_json(notes / f"{hashlib.sha256(os.fsencode(run.path)).hexdigest()[:16]}.json", {"run": str(run.path)})


def users_of(entry: Path) -> list[RunFolder]:
    notes = map(read_json_if_intact, (entry.parent / USERS / entry.name).glob("*.json"))
    return [RunFolder(note["run"]) for note in notes if note]
