"""Finds runs and sweeps."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from trainyard.errors import Refused
from trainyard.runs.folder import SWEEP_FILE, RunFolder

_NEVER_HOLD_RUNS = ("node_modules", "site-packages", "__pycache__")


def find_jobs(top: str, with_points: bool = False) -> tuple[list[RunFolder], list[Path]]:
    """Returns the runs and the sweeps. A sweep's points count as runs if asked for, or if it is `top` itself."""
    root, runs, sweeps = RunFolder(top).path, [], []
    if not os.path.isdir(root):  # noqa: PTH112 - which raises for no name
        raise Refused(f"There is no folder {top}. Name the one that holds your runs.")
    for folder, inner, files in os.walk(root):
        if SWEEP_FILE in files and "points" in inner:
            sweeps.append(Path(folder))
            inner[:] = ["points"] if with_points or Path(folder) == root else []
        elif "plan.json" in files and ("config.yaml" in files or "logs" in inner or "checkpoints" in inner):
            runs.append(RunFolder(folder))
            inner[:] = sorted({*inner} - {"logs", "checkpoints", "basis", ".lock", ".stores"})
        else:
            inner[:] = sorted(name for name in inner if not name.startswith(".") and name not in _NEVER_HOLD_RUNS)
    return runs, sweeps


def _files_below(folder: str | Path) -> Iterator[os.stat_result]:
    with suppress(OSError), os.scandir(folder) as entries:  # a live run removes files meanwhile
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from _files_below(entry.path)
            else:
                yield entry.stat(follow_symlinks=False)


def bytes_in(folder: Path, freed_only: bool = False) -> int:
    """A file that has a hard link elsewhere frees nothing."""
    return sum(file.st_size for file in _files_below(folder) if not freed_only or file.st_nlink == 1)
