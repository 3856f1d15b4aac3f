"""Each rank writes its own boxes. Rank 0 then adds the manifest, and gives the folder its name."""

import errno
import os
import shutil
import socket
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file
from torch import Tensor

from trainyard.errors import Refused, RunFailed
from trainyard.runs.checkpoints import MANIFEST, draft_of
from trainyard.storage import (
    content_checksum,
    file_checksum,
    flush_to_disk,
    move_folder,
    share_like_its_folder,
    write_json,
)
from trainyard_plugins.base.boxes import Box
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.checkpoints.reader import BUFFER, stored_key
from trainyard_plugins.state.slices import WEIGHT, OwnedSlice


@dataclass
class Snapshot:
    """One rank's part of a checkpoint, on the host."""

    progress: dict[str, Any]
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    boxes: list[tuple[str, tuple[int, ...], tuple[int, ...]]] = field(default_factory=list)


def take_snapshot(
    progress: dict[str, Any], slices: Iterable[OwnedSlice], buffers: dict[str, Tensor], copy: bool
) -> Snapshot:
    """Collects this rank's part of a checkpoint. With `copy`, training may go on while it is written."""
    snapshot = Snapshot(progress)

    def add(kind: str, name: str, full_shape: tuple[int, ...], box: Box, values: Tensor, is_a_copy: bool) -> None:
        snapshot.arrays[stored_key(kind, name, box)] = values.detach().to("cpu", copy=copy and not is_a_copy).numpy()
        if kind in (WEIGHT, BUFFER):
            snapshot.shapes[name] = full_shape
            snapshot.boxes.append((name, box.offset, box.shape))

    for owned in slices:
        if not owned.is_chosen_copy:
            continue
        for kind in (WEIGHT, *owned.state):
            for box, values in owned.boxes(kind):
                add(kind, owned.placement.name, owned.placement.full_shape, box, values, kind in owned.codecs)
    for name, buffer in buffers.items():
        values = buffer.float() if buffer.is_floating_point() else buffer
        add(BUFFER, name, tuple(buffer.shape), Box.whole(buffer.shape), values.contiguous(), False)
    return snapshot


def write_checkpoint(target: Path, snapshot: Snapshot, host: Axis) -> None:
    """Writes a checkpoint, as a collective.

    Either `target` is intact afterwards, or all ranks raise. Nothing that is whole is ever removed.
    """
    draft = draft_of(target)
    broken = next(filter(None, host.gather(_not_finite(snapshot))), None)
    if broken:
        raise RunFailed(
            f"At step {snapshot.progress['step']}, {broken} is not finite, so it was not saved. Earlier checkpoints "
            "are intact. Look for a setting of the optimizer that is too large or too small, such as lr or eps, and "
            "start a new run with it changed."
        )
    reports = host.gather(_write_own_file(draft / f"rank-{host.rank:05d}.safetensors", snapshot))
    problem = next((report for report in reports if isinstance(report, str)), None)
    if host.rank == 0:
        problem = problem or _commit(draft, target, snapshot.progress, reports)
        is_whole = (draft / MANIFEST).exists() or (target / MANIFEST).exists()
        if problem and not is_whole:
            shutil.rmtree(draft, ignore_errors=True)
        problem = problem and _explained(target, problem, is_whole)
    if problem := host.gather(problem)[0]:
        raise RunFailed(problem)


def _explained(target: Path, cause: str, is_whole: bool) -> str:
    if is_whole:
        return (
            f"The checkpoint {target} is whole, but the file system then failed: {cause}. It is kept, and the same "
            "command again goes on from it."
        )
    is_full = any(os.strerror(number) in cause for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return (
        f"The checkpoint {target} could not be written: {cause}. Earlier checkpoints are intact. "
        f"{'Free some space' if is_full else 'See to that file system'}, then run the same command again."
    )


def try_a_save(root: Path, host: Axis) -> None:
    """Writes and removes a checkpoint's file on every rank, as a collective. Each node mounts the folder for itself."""
    trial = draft_of(root / f"trial-{host.rank}")
    report = _write_own_file(trial / "trial.safetensors", Snapshot({}, {"trial": np.zeros(1)}))
    shutil.rmtree(trial, ignore_errors=True)
    own = f"Node {socket.gethostname()} cannot save to {root}: {report}." if isinstance(report, str) else None
    if problem := next(filter(None, host.gather(own)), None):
        raise Refused(f"{problem} Name a folder on another disk in run.dir. checkpoint.store saves to a bucket too.")


def _not_finite(snapshot: Snapshot) -> str | None:
    """Names such a tensor. A buffer may hold infinities on purpose, as masks do."""
    for key, values in snapshot.arrays.items():
        kind, _, name = key.rpartition("@")[0].partition("/")
        if kind != BUFFER and values.size and not np.isfinite([values.min(), values.max()]).all():
            return name if kind == WEIGHT else f"the optimizer's {kind} of {name}"
    return None


def _write_own_file(path: Path, snapshot: Snapshot) -> dict[str, Any] | str:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file(snapshot.arrays, path)
        share_like_its_folder(path)
        flush_to_disk(path)
        return {"file": path.name, "checksum": file_checksum(path), "boxes": snapshot.boxes, "shapes": snapshot.shapes}
    except (OSError, SafetensorError) as error:
        return str(error)


def _commit(draft: Path, target: Path, progress: dict[str, Any], reports: list[dict[str, Any]]) -> str | None:
    manifest = {
        "progress": progress,
        "shapes": {name: shape for report in reports for name, shape in report["shapes"].items()},
        "files": {report["file"]: {"checksum": report["checksum"], "boxes": report["boxes"]} for report in reports},
    }
    try:
        write_json(draft / MANIFEST, {**manifest, "checksum": content_checksum(manifest)})
        flush_to_disk(draft)
        move_folder(draft, target, MANIFEST)
        flush_to_disk(target.parent)
    except OSError as error:
        return str(error)
    return None
