"""The checkpoints that a run starts from. The first has what its run trained, and the others what that left frozen."""

import os
import shutil
from pathlib import Path

from trainyard.errors import Refused
from trainyard.plan.trainable import had_frozen_weights
from trainyard.runs.checkpoints import (
    MANIFEST,
    OPTIMIZER_PREFIX,
    Damaged,
    chunks_of,
    find_checkpoint,
    read_manifest,
    store_of,
    without_output_layer,
)
from trainyard.runs.folder import RunFolder
from trainyard.runs.store.fetching import local_path
from trainyard.storage import file_checksum, read_json_if_intact

MOST_LAYERS = 64


def kept_starts(run: Path) -> list[Path]:
    return sorted(RunFolder(run).basis.glob("start-*"))


def starting_layers(init_from: str | None, run: str | None) -> list[Path]:
    """Prefers those that the run has in its own folder. A store is mirrored there, where all nodes see it."""
    if not init_from:
        return []
    if run and (kept := kept_starts(Path(run))):
        return kept
    layers = [find_checkpoint(local_path(init_from, RunFolder(run).mirrors if run else None)).resolve()]
    held = _names(layers[0])
    below = _below(layers[0])
    for _ in range(MOST_LAYERS):
        if below is None:
            break
        if without_output_layer(dict.fromkeys(_names(below) - held, ())):
            layers.append(below)
            held |= _names(below)
        below = _below(below)
    return layers


def _names(checkpoint: Path) -> set[str]:
    try:
        return {name for name in read_manifest(checkpoint)["shapes"] if not name.startswith(OPTIMIZER_PREFIX)}
    except Damaged as error:
        raise Refused(f"{checkpoint} is damaged: {error}. Name an earlier checkpoint in train.init_from.") from error


def _below(checkpoint: Path) -> Path | None:
    """Returns the checkpoint that this one's run took its frozen weights from, if it did."""
    run = RunFolder(checkpoint.parent.parent)
    if run.basis.is_dir():
        is_kept = checkpoint.parent == run.basis
        return next((start for start in kept_starts(run.path) if not is_kept or start > checkpoint), None)
    plan = read_json_if_intact(run.plan) or {}
    config = plan.get("config", {})
    source = config.get("train.init_from")
    if not source or not had_frozen_weights(config):
        return None
    try:
        return find_checkpoint(Path(plan["working_dir"], Path(source).expanduser())).resolve()
    except Refused as error:
        raise Refused(f"{run.path} took its frozen weights from {source}, which is gone. Restore it.") from error


def link_starts(layers: list[Path], basis: Path) -> int:
    """A hard link takes no room, and outlives the pruning of the earlier run. Returns the number of layers."""
    for number, layer in enumerate(layers, 1):
        start = basis / f"start-{number:02d}"
        if store_of(layer):
            _download(layer, start)
        else:
            shutil.copytree(layer, start, copy_function=link_or_copy)
    return len(layers)


def _download(checkpoint: Path, target: Path) -> None:
    target.mkdir()
    for name, entry in read_manifest(checkpoint)["files"].items():
        with (target / Path(name).name).open("wb") as file:
            file.writelines(chunks_of(checkpoint, name))
        if file_checksum(Path(file.name)) != entry["checksum"]:
            raise Refused(f"{name} in train.init_from does not match its checksum. Name an earlier checkpoint.")
    shutil.copyfile(checkpoint / MANIFEST, target / MANIFEST)


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another file system, or another's files
        shutil.copyfile(source, target)
