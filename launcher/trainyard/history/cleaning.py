"""Finds the checkpoints and cached tokens that nothing rests on, and removes them."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainyard.errors import Refused
from trainyard.history.differences import Stored, stored_plan
from trainyard.history.finding import bytes_in, find_jobs
from trainyard.plan.data import CACHE_FORMAT, SUMMARY
from trainyard.plan.streams import TEXTS
from trainyard.runs import checkpoints
from trainyard.runs.cache_users import USERS, users_of
from trainyard.runs.folder import UNDER_WAY, RunFolder
from trainyard.runs.lock import FolderLock
from trainyard.storage import cache_root, is_url, read_json_if_intact

_ENTRY_NAME = re.compile("[0-9a-f]{24}")


@dataclass(frozen=True)
class Spare:
    kind: str  # checkpoint or cache
    path: Path
    bytes: int


def find_spare(top: str) -> list[Spare]:
    runs = find_jobs(top, with_points=True)[0]
    roots = {cache_root() / "data", *(entry.parent for run in runs if (entry := _entry_of(stored_plan(run))))}
    entries = [entry for root in sorted(roots) for entry in _entries(root)]
    # Through the cache, runs elsewhere are known too.
    known = {run.path: run for run in (*runs, *(user for entry in entries for user in users_of(entry)))}
    plans = {path: stored_plan(run) for path, run in known.items()}
    sources = {source for plan in plans.values() for source in _sources(plan)}
    spare = [path for run in runs if plans[run.path] for path in _old_checkpoints(run, sources)]
    used = {entry.resolve() for entry in map(_entry_of, plans.values()) if entry}
    unused = [entry for entry in entries if entry.resolve() not in used and _may_go(entry, plans)]
    unused += [unit for root in sorted(roots) for unit in _unused_texts(root, unused)]
    kinds = (("checkpoint", spare), ("cache", unused))
    return [Spare(kind, path, bytes_in(path, freed_only=True)) for kind, paths in kinds for path in paths]


def _entry_of(plan: Stored) -> Path | None:
    return Path(plan["data"]["folder"]) if plan.get("data") else None


def _sources(plan: Stored) -> Iterator[Path]:
    """Yields the checkpoints that a run began from, or for a run's name that run's folder."""
    named = (plan.get("config", {}).get("train.init_from"), (plan.get("parent") or {}).get("checkpoint"))
    for name in named:
        if name and not is_url(name):
            yield Path(plan["working_dir"], os.path.expanduser(name)).resolve()  # noqa: PTH111


def _old_checkpoints(run: RunFolder, sources: set[Path]) -> list[Path]:
    """The newest whole one stays, and so do the best, milestones, and any that another run began from."""
    saved, is_busy = checkpoints.list_checkpoints(run.checkpoints), FolderLock(run.lock).owner(wait=False)
    if len(saved) < 2 or is_busy or (run.job.exists() and run.read_status().get("state") in UNDER_WAY):
        return []
    if run.path.resolve() in sources:  # which of them the other run took is not recorded
        return []
    old = checkpoints.outdated(checkpoints.progress_by_step(run.checkpoints), keep=1)
    paths = [one.path for one in saved if one.step in old and one.path.resolve() not in sources]
    return paths if paths and _is_whole(saved[-1].path, most_bytes=0) else []


def _is_whole(checkpoint: Path, most_bytes: float) -> bool:
    try:
        checkpoints.verify_files(checkpoint, checkpoints.read_manifest(checkpoint)["files"], most_bytes)
    except (checkpoints.Damaged, Refused, OSError):
        return False
    return True


def _entries(root: Path) -> list[Path]:
    return sorted(path for path in root.glob("*/") if _ENTRY_NAME.fullmatch(path.name) and not path.is_symlink())


def _is_free(entry: Path) -> bool:
    return entry.stat().st_uid == os.getuid() and not FolderLock(entry.parent / ".locks" / entry.name).owner(wait=False)


def _may_go(entry: Path, plans: dict[Path, Stored]) -> bool:
    """Tokens of an earlier format cannot be made again, and their runs left no note."""
    summary = read_json_if_intact(entry / SUMMARY) or {}
    is_hidden = any(not plans[user.path] and not _is_gone(user) for user in users_of(entry))
    return summary.get("data", {}).get("format") == CACHE_FORMAT and not is_hidden and _is_free(entry)


def _is_gone(run: RunFolder) -> bool:
    try:
        run.plan.stat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _unused_texts(root: Path, going: Sequence[Path]) -> list[Path]:
    """While data is being prepared, finished texts have no entry that names them yet."""
    if any(FolderLock(lock).owner(wait=False) for folder in (root, root / TEXTS) for lock in folder.glob(".locks/*")):
        return []
    summaries = (read_json_if_intact(entry / SUMMARY) or {} for entry in _entries(root) if entry not in going)
    needed = {Path(name).parent.name for summary in summaries for name in summary.get("sizes", ())}
    return [unit for unit in _entries(root / TEXTS) if unit.name not in needed and _is_free(unit)]


def remove(spare: Sequence[Spare]) -> list[str]:
    """Returns why some had to stay."""
    reasons = []
    for root in dict.fromkeys(one.path.parent for one in spare if one.kind == "checkpoint"):
        steps = [checkpoints.step_of(one.path.name) or 0 for one in spare if one.path.parent == root]
        try:
            with FolderLock(RunFolder(root.parent).lock):
                newest = checkpoints.list_checkpoints(root)[-1].path
                if not _is_whole(newest, most_bytes=float("inf")):
                    raise Refused(f"{newest} is damaged, so the checkpoints before it stay.")
                checkpoints.remove_checkpoints(root, steps)
        except (Refused, OSError) as error:
            reasons.append(str(error))
    for entry in (one.path for one in spare if one.kind == "cache"):
        try:
            with FolderLock(entry.parent / ".locks" / entry.name):
                (entry / SUMMARY).unlink(missing_ok=True)  # first, so that what is left counts as unprepared
                shutil.rmtree(entry)
            with suppress(OSError):
                shutil.rmtree(entry.parent / USERS / entry.name)
        except (Refused, OSError) as error:
            reasons.append(str(error))
    return reasons
