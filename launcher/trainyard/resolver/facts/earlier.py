"""What the run folder holds already."""

import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard.host.file_system import missing_ability
from trainyard.migrations import migrated_plan, sweep_has_fixed_defaults
from trainyard.plan.data import RunsOwnData, earlier_format_name
from trainyard.runs.checkpoints import (
    Damaged,
    list_checkpoints,
    newest_step,
    read_manifest,
    unnamed_checkpoints,
    verify_files,
)
from trainyard.runs.folder import DEFAULT_PARENT, SWEEP_FILE, RunFolder
from trainyard.runs.skips import batch_number
from trainyard.storage import as_stored, is_url, read_json, read_json_if_intact

VERIFIED_BYTES = 64 << 20  # the ranks share the reading of a larger checkpoint
_FOR_A_BUCKET = "If it is a bucket, name its URL in checkpoint.store."


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    problem: str | None = None
    holds_run: bool = False  # one that has the problem
    free_bytes: int = 0
    device: int | None = None  # of its disk
    saved_step: int = 0  # of the newest checkpoint; 0 if there is nothing to resume
    learning: dict[str, Any] = field(default_factory=dict)  # of the earlier Plan
    earlier_cache_name: str | None = None  # of its tokens, if an earlier version's rules prepared them
    plan: dict[str, Any] = field(default_factory=dict)  # as stored
    folder: str | None = None  # that has the newest checkpoint: the run's own, or a mirror of its store
    next_batch: int = 0  # the number of the global batch after `saved_step`
    updates: int = 0
    branch: dict[str, Any] | None = None  # for one that is still to begin. The other fields then describe its parent
    branch_problem: str | None = None
    store_problem: str | None = None
    run_id: str | None = None
    has_fixed_defaults: bool = False  # the run, or the sweep that it belongs to, began before unset keys were chosen

    def own_data(self, data: Data) -> RunsOwnData:
        """A branch that has moved since changes nothing for the run."""
        stored, prepared = self.plan.get("config", {}), self.plan.get("data") or {}
        is_same = (stored.get("data.dataset"), stored.get("data.revision")) == tuple(
            map(as_stored, (data.dataset, data.revision))
        )
        return RunsOwnData(self.earlier_cache_name, prepared.get("revision") if is_same else None)


def gather_run(directory: str | None) -> RunFacts:
    if directory and is_url(directory):  # which has a rule of its own
        return RunFacts()
    try:
        folder = RunFolder(directory or DEFAULT_PARENT)
        existing = next(path for path in (folder.path, *folder.path.parents) if os.path.lexists(path))
        if not existing.exists():
            return RunFacts(problem=f"{existing} is a link to {existing.readlink()}, which does not exist.")
        if not existing.is_dir():
            return RunFacts(problem=f"{existing} is a file, not a folder.")
        if not os.access(existing, os.W_OK):
            return RunFacts(problem=f"You may not write to {existing}.")
        if missing := missing_ability(existing):
            return RunFacts(problem=f"The file system of {existing} cannot {missing}, as a run must. {_FOR_A_BUCKET}")
        free_bytes = shutil.disk_usage(existing).free
        foreign = folder.foreign_files() if directory else []
        if foreign:
            return RunFacts(problem=f"{folder.path} is not a run folder, and its {foreign[0]} would be overwritten.")
        step = None if directory is None else newest_step(folder.checkpoints)
        if step is None:
            in_fixed_sweep = directory is not None and _is_of_sweep_with_fixed_defaults(folder.path)
            return RunFacts(free_bytes=free_bytes, device=existing.stat().st_dev, has_fixed_defaults=in_fixed_sweep)
        unnamed = unnamed_checkpoints(folder.checkpoints)
        manifest = read_manifest(unnamed[-1].path) if unnamed else _newest_intact(folder.checkpoints)
        return replace(facts_of(folder, manifest), free_bytes=free_bytes, saved_step=step, folder=directory)
    except (OSError, RuntimeError, ValueError, KeyError, Damaged) as error:
        return RunFacts(problem=f"The run folder cannot be read: {str(error)[:300]}.", holds_run=True)
    except Refused as error:
        return RunFacts(problem=str(error), holds_run=True)


def facts_of(folder: RunFolder, manifest: dict[str, Any]) -> RunFacts:
    """Describes a run as of one of its checkpoints."""
    stored, progress = read_json(folder.plan), manifest["progress"]
    plan, step = migrated_plan(stored), progress["step"]
    return RunFacts(
        saved_step=step,
        next_batch=batch_number(step - 1, progress.get("skipped_batches", ())) + 1 if step else 0,
        updates=progress.get("updates", step),
        folder=str(folder.path),
        run_id=plan.get("run_id"),
        learning=plan["learning"],
        earlier_cache_name=earlier_format_name(plan),
        plan=plan,
        has_fixed_defaults="chosen" not in stored,
    )


def _is_of_sweep_with_fixed_defaults(path: Path) -> bool:
    """Its points that are still to begin must learn as the others did. `path` is the sweep's folder or a point's."""
    records = (read_json_if_intact(folder / SWEEP_FILE) or {} for folder in (path, path.parent.parent))
    return any(map(sweep_has_fixed_defaults, records))


def verified_manifest(checkpoint: Path) -> dict[str, Any]:
    try:
        manifest = read_manifest(checkpoint)
        verify_files(checkpoint, manifest["files"], VERIFIED_BYTES)
    except Damaged as error:
        raise Damaged(f"{checkpoint} is damaged: {error}.") from error
    return manifest


def _newest_intact(root: Path) -> dict[str, Any]:
    damage = []
    for saved in reversed(list_checkpoints(root)):
        try:
            return verified_manifest(saved.path)
        except Damaged as error:
            damage.append(str(error))
    raise Refused(f"{' '.join(damage)} No whole checkpoint is left. Restore one, if you can.")
