"""The completions that each step has sampled, with their rewards."""

import gzip
import json
from pathlib import Path
from typing import Any

from trainyard.errors import Refused
from trainyard.runs.folder import RunFolder
from trainyard.storage import drafting

VERSION = 1


def _path(folder: RunFolder, step: int) -> Path:
    return folder.completions / f"step-{step}.json.gz"


def write_completions(folder: RunFolder, step: int, groups: list[dict[str, Any]]) -> None:
    folder.completions.mkdir(exist_ok=True)
    with drafting(_path(folder, step)) as draft:
        draft.write_bytes(gzip.compress(json.dumps({"version": VERSION, "groups": groups}).encode(), compresslevel=3))


def read_completions(folder: RunFolder, step: int, updates: int) -> list[dict[str, Any]] | None:
    """Returns None for a step that has not run here. `updates` steps in a row learn from the same completions."""
    path = next(filter(Path.is_file, (_path(folder, step - back) for back in range(updates))), None)
    if path is None:
        return None
    try:
        stored = json.loads(gzip.decompress(path.read_bytes()))
    except (OSError, EOFError, ValueError) as error:
        raise Refused(f"{path} is damaged: {error}. Restore it from a copy of the run.") from error
    if stored["version"] > VERSION:
        raise Refused(f"{path} was written by a newer Trainyard. Upgrade this one.")
    return stored["groups"]
