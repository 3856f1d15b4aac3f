"""Finding and pruning checkpoints. A folder gets its final name only once it is whole."""

import math
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainyard.errors import Refused
from trainyard.host.objects import ObjectStore
from trainyard.storage import checksum_of, content_checksum, drafting, file_chunks, move_folder, read_json

REFERENCE = "reference.safetensors"  # in the run folder: the log-probabilities of the starting weights, for DPO
MANIFEST = "manifest.json"
BEST = "best"  # a link to the checkpoint with the lowest held-out loss
BEST_LOSS = "eval_loss"  # in its progress
MILESTONE = "milestone"  # in the progress of a checkpoint that is never pruned, whatever a later launch says
OPTIMIZER_PREFIX = "optimizer/"  # of state that has no element for each weight, which a checkpoint holds whole
LOCATION = "stored.json"  # beside the manifest, in place of the files, if those are in an object store
_DRAFT, _OLD = ".draft-", ".old-"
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


def store_of(checkpoint: Path) -> ObjectStore | None:
    """Returns the place of a checkpoint's files, if only its manifest is here."""
    if not (checkpoint / LOCATION).exists():
        return None
    try:
        return ObjectStore(read_json(checkpoint / LOCATION)["url"])
    except (OSError, ValueError, KeyError) as error:
        raise Damaged(f"{LOCATION} cannot be read") from error


def chunks_of(checkpoint: Path, file: str) -> Iterator[bytes]:
    store = store_of(checkpoint)
    return store.chunks(file) if store else file_chunks(checkpoint / file)


def file_sizes(checkpoint: Path) -> dict[str, int]:
    if store := store_of(checkpoint):
        return {name: found.size for name, found in store.list_below("").items()}
    return {path.name: path.stat().st_size for path in checkpoint.iterdir() if path.is_file()}


def verify_files(checkpoint: Path, files: Mapping[str, Any], most_bytes: float = math.inf) -> None:
    """`files` are entries of the manifest. If they hold more than `most_bytes`, they need only be there.

    So do those in a store that have a checksum for each block, which is verified when it is read.
    """
    sizes, is_stored = file_sizes(checkpoint), (checkpoint / LOCATION).exists()
    for file, entry in files.items():
        if file not in sizes or (is_stored and "blocks" in entry and entry["blocks"]["file"] not in sizes):
            raise Damaged(f"{file} is missing")
        if sizes[file] != entry.get("size", sizes[file]):
            raise Damaged(f"{file} has another size than was saved")
    if sum(sizes[file] for file in files) > most_bytes:
        return
    for file, entry in files.items():
        if not (is_stored and "blocks" in entry) and checksum_of(chunks_of(checkpoint, file)) != entry["checksum"]:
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


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"step-(\d+)", name)
    return int(match[1]) if match else None


def draft_of(checkpoint: Path) -> Path:
    return checkpoint.with_name(_DRAFT + checkpoint.name)


def _is_on_its_way(path: Path) -> bool:
    """Where folders cannot be renamed, a checkpoint comes and goes file by file, and a hidden twin has its manifest."""
    has_twin = draft_of(path).exists() or path.with_name(_OLD + path.name).exists()
    return has_twin and not (path / MANIFEST).exists()


def list_checkpoints(root: Path) -> list[Saved]:
    """Lists the checkpoints, oldest first."""
    steps = {path: step_of(path.name) for path in root.glob("step-*") if not _is_on_its_way(path)}
    return sorted(Saved(step, path) for path, step in steps.items() if step is not None)


def unnamed_checkpoints(root: Path) -> list[Saved]:
    """Lists those that were whole when a failure or a kill kept them from getting their names."""
    drafts = (manifest.parent for manifest in root.glob(f"{_DRAFT}step-*/{MANIFEST}"))
    return sorted(Saved(step_of(path.name.removeprefix(_DRAFT)) or 0, path) for path in drafts)


def newest_step(root: Path) -> int | None:
    return max((saved.step for saved in (*list_checkpoints(root), *unnamed_checkpoints(root))), default=None)


def tidy_up(root: Path) -> None:
    """Names the checkpoints that are whole, and removes what is left of others. Only the folder's owner may."""
    for saved in unnamed_checkpoints(root):
        move_folder(saved.path, checkpoint_path(root, saved.step), MANIFEST)
    for draft in root.glob(f"{_DRAFT}*"):
        shutil.rmtree(draft, ignore_errors=True)
    _remove_old(root)


def find_checkpoint(source: Path) -> Path:
    """Returns `source` itself if it is a checkpoint, or else the newest one of that run folder."""
    if (source / MANIFEST).is_file():
        return source
    if saved := list_checkpoints(source / "checkpoints"):
        return saved[-1].path
    raise Refused(f"{source} holds no checkpoint. Name a run folder that has one, or one of its checkpoints.")


def best_checkpoint(root: Path) -> Path | None:
    """Returns the one with the lowest held-out loss. Only a checkpoint that beat all before it records that loss."""
    for saved in reversed(list_checkpoints(root)):
        with suppress(Damaged):
            if BEST_LOSS in read_manifest(saved.path)["progress"]:
                return saved.path
    return None


def link_best(root: Path) -> None:
    """The link is for people, and some file systems have none."""
    if best := best_checkpoint(root):
        with suppress(OSError), drafting(root / BEST) as link:
            link.symlink_to(best.name)


def outdated(progress: Mapping[int, Mapping[str, Any]], keep: int) -> list[int]:
    """Returns the steps that are neither among the newest, nor the best, nor milestones."""
    best = max((step for step in progress if BEST_LOSS in progress[step]), default=None)
    return [step for step in sorted(progress)[:-keep] if step != best and MILESTONE not in progress[step]]


def progress_by_step(root: Path) -> dict[int, Mapping[str, Any]]:
    """That of a damaged checkpoint is empty."""
    found: dict[int, Mapping[str, Any]] = {}
    for saved in list_checkpoints(root):
        try:
            found[saved.step] = read_manifest(saved.path)["progress"]
        except Damaged as error:  # a disk that fails to answer for a moment is no reason to remove it
            is_unanswered = isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError)
            found[saved.step] = {MILESTONE: True} if is_unanswered else {}
    return found


def prune(root: Path, keep: int, spared: int | None = None) -> None:
    steps = outdated(progress_by_step(root), keep)
    remove_checkpoints(root, [step for step in steps if step != spared])


def remove_checkpoints(root: Path, steps: Collection[int]) -> None:
    for old in list_checkpoints(root):
        if old.step in steps:
            # The manifest leaves first: a kill halfway must not leave what looks like a checkpoint.
            twin = old.path.with_name(_OLD + old.path.name)
            twin.mkdir(exist_ok=True)
            with suppress(FileNotFoundError):
                (old.path / MANIFEST).replace(twin / MANIFEST)
    _remove_old(root)


def _remove_old(root: Path) -> None:
    for twin in root.glob(f"{_OLD}*"):
        rest = twin.with_name(twin.name.removeprefix(_OLD))
        if _is_on_its_way(rest):
            shutil.rmtree(rest, ignore_errors=True)
        if not (_is_on_its_way(rest) and rest.exists()):
            shutil.rmtree(twin, ignore_errors=True)
