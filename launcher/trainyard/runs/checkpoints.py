"""Finding and pruning checkpoints. A folder gets its final name only once it is whole."""

import math
import re
import shutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainyard.errors import Refused
from trainyard.storage import content_checksum, drafting, file_checksum, read_json

REFERENCE = "reference.safetensors"  # in the run folder: the log-probabilities of the starting weights, for DPO
MANIFEST = "manifest.json"
BEST = "best"  # a link to the checkpoint with the lowest held-out loss
MILESTONE = "milestone"  # in the progress of a checkpoint that is never pruned, whatever a later launch says
OPTIMIZER_PREFIX = "optimizer/"  # of state that has no element for each weight, which a checkpoint holds whole
Shapes = Mapping[str, Sequence[int]]


@dataclass(frozen=True, order=True)
class Saved:
    step: int
    path: Path


class Damaged(Exception):
    """The message says what is wrong with the checkpoint."""


def read_manifest(checkpoint: Path) -> dict[str, Any]:
    try:
        manifest = read_json(checkpoint / MANIFEST)
    except (OSError, ValueError) as error:
        raise Damaged(f"{MANIFEST} cannot be read") from error
    if manifest.pop("checksum", None) != content_checksum(manifest):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    return manifest


def verify_files(checkpoint: Path, files: Mapping[str, Any], most_bytes: float = math.inf) -> None:
    """`files` are entries of the manifest. If they hold more than `most_bytes`, they need only be there."""
    for file in files:
        if not (checkpoint / file).is_file():
            raise Damaged(f"{file} is missing")
    if sum((checkpoint / file).stat().st_size for file in files) > most_bytes:
        return
    for file, entry in files.items():
        if file_checksum(checkpoint / file) != entry["checksum"]:
            raise Damaged(f"{file} does not match its checksum")


def first_mismatch(saved: Shapes, needed: Collection[str], known: Shapes) -> str | None:
    """Says how a checkpoint's tensors differ from a model's, which has `known` and must find `needed` in it."""
    for name in needed:
        if name not in saved:
            return f"it has no {name}"
    for name in sorted(saved):
        if name not in known and not name.startswith(OPTIMIZER_PREFIX):
            return f"this model has no {name}"
        if name in known and list(saved[name]) != list(known[name]):
            return f"{name} is {list(saved[name])} there, and {list(known[name])} here"
    return None


def without_output_layer(saved: Shapes) -> Shapes:
    """Leaves out what a reward model passes over in the checkpoint of a language model."""
    return {name: shape for name, shape in saved.items() if not name.startswith(("lm_head.", "embed_out."))}


def checkpoint_path(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


def list_checkpoints(root: Path) -> list[Saved]:
    """Lists the checkpoints, oldest first."""
    matches = ((re.fullmatch(r"step-(\d+)", path.name), path) for path in root.glob("step-*"))
    return sorted(Saved(int(match[1]), path) for match, path in matches if match)


def find_checkpoint(source: Path) -> Path:
    """Returns `source` itself if it is a checkpoint, or else the newest one of that run folder."""
    if (source / MANIFEST).is_file():
        return source
    if saved := list_checkpoints(source / "checkpoints"):
        return saved[-1].path
    raise Refused(f"{source} holds no checkpoint. Name a run folder that has one, or one of its checkpoints.")


def mark_best(checkpoint: Path) -> None:
    with drafting(checkpoint.with_name(BEST)) as link:
        link.symlink_to(checkpoint.name)


def prune(root: Path, keep: int) -> None:
    best = (root / BEST).resolve().name
    for old in list_checkpoints(root)[:-keep]:
        if old.path.name == best or _is_milestone(old.path):
            continue
        # Renamed first: a kill halfway must not leave what looks like a checkpoint.
        old.path.rename(old.path.with_name(f".old-{old.path.name}"))
    remove_leftovers(root, ".old-*")


def _is_milestone(checkpoint: Path) -> bool:
    try:
        return MILESTONE in read_manifest(checkpoint)["progress"]
    except Damaged as error:  # a disk that fails to answer for a moment is no reason to remove it
        return isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError)


def remove_leftovers(root: Path, pattern: str) -> None:
    for path in root.glob(pattern):
        shutil.rmtree(path, ignore_errors=True)
