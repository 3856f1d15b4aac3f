"""Brings a stored run here, all but its tensors. Each checkpoint gets its manifest, and a note of where the rest is."""

import hashlib
import json
import math
import re
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from trainyard.errors import Refused
from trainyard.host.objects import ObjectStore, StoreError
from trainyard.runs.checkpoints import LOCATION, MANIFEST, checkpoint_path, link_best, newest_step
from trainyard.runs.folder import RunFolder
from trainyard.runs.lock import FolderLock
from trainyard.runs.store.contents import BASIS, HISTORY, PLAN, SETTINGS, Contents, checkpoint_name, is_of_a_start
from trainyard.storage import cache_root, drafting, is_url, remove_drafts, write_json

KEPT_SECONDS = 86400  # an outdated mirror, which another command may still be reading


def local_path(name: str, parent: Path | None = None) -> Path:
    """Returns the folder that a user named or, for the URL of a run or of one of its checkpoints, its mirror."""
    if not is_url(name):
        return RunFolder(name).path
    url, *inside = re.split(r"/(checkpoints/step-\d+)/*$", name)
    store = ObjectStore(url, in_haste=True)
    contents = Contents.of(store)
    if not contents.steps or (inside and inside[0] not in contents.manifests):
        steps = f" It has the steps {', '.join(map(str, contents.steps))}." if contents.steps else ""
        raise Refused(f"{name} holds no checkpoint.{steps} Name a run's checkpoint.store, or a checkpoint below it.")
    return mirror(store.url, contents, parent).joinpath(*inside)


def run_url(url: str) -> str:
    """Returns the URL of a run, from its own or from that of one of its checkpoints."""
    return url.partition("/checkpoints/step-")[0].rstrip("/")


def mirror(url: str, contents: Contents, parent: Path | None = None) -> Path:
    """Returns a run folder to read, in the cache or in `parent`. Each state of the store has its own."""
    small = [name for name in contents.objects if name in SETTINGS or name.endswith(".json")]
    state = [(name, contents.objects[name]) for name in sorted(small) if "/" in name or name in SETTINGS]
    folder = (parent or cache_root() / "stores") / _digest(url) / _digest(state)
    try:
        with FolderLock(folder.parent / ".lock", math.inf):
            if not (folder / PLAN).exists():
                with drafting(folder, last=PLAN) as draft:
                    draft.mkdir()
                    _fetch(ObjectStore(url), contents, RunFolder(draft), SETTINGS)
            for other in folder.parent.iterdir():
                if other.name not in (folder.name, ".lock") and time.time() - other.stat().st_mtime > KEPT_SECONDS:
                    shutil.rmtree(other, ignore_errors=True)
    except OSError as error:
        raise Refused(f"{url} cannot be mirrored in {folder}: {error.strerror}. Set TRAINYARD_CACHE.") from error
    return folder


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def bring_up_to_date(folder: RunFolder, store: ObjectStore, run_id: str | None) -> Contents:
    """Fetches what the store has gained on the folder. Only the folder's owner may."""
    contents = Contents.of(store)
    if not contents.steps:
        return contents
    if _stored_id(store) not in (None, run_id):
        raise Refused(f"Another run has saved to {store.url} since the check. Name another checkpoint.store.")
    own = newest_step(folder.checkpoints)
    if own is None or own < contents.steps[-1]:
        _fetch(store, contents, folder, HISTORY)
    return contents


def _stored_id(store: ObjectStore) -> str | None:
    try:
        return json.loads(b"".join(store.chunks(PLAN))).get("run_id")
    except (ValueError, AttributeError) as error:
        raise StoreError(store.url, f"its {PLAN} is damaged", "Restore it from the run's folder.") from error


def _fetch(store: ObjectStore, contents: Contents, folder: RunFolder, files: Iterable[str]) -> None:
    """The checkpoints come last, as they say that the rest is here."""
    basis = [name for name in contents.objects if name.startswith(f"{BASIS}/") and not is_of_a_start(name)]
    if basis and (newest_step(folder.checkpoints) is None or not folder.basis.is_dir()):
        remove_drafts(folder.basis)
        with drafting(folder.basis) as draft:
            for name in basis:
                _download(store, name, draft / name.removeprefix(f"{BASIS}/"))
            for start in filter(is_of_a_start, contents.manifests):
                _point_to(store, start, draft / start.removeprefix(f"{BASIS}/"))
    for name in contents.objects.keys() & set(files):
        _download(store, name, folder.path / name)
    for step in reversed(contents.steps):
        if not checkpoint_path(folder.checkpoints, step).exists():
            _point_to(store, checkpoint_name(step), checkpoint_path(folder.checkpoints, step))
    link_best(folder.checkpoints)


def _download(store: ObjectStore, name: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with drafting(path) as draft, draft.open("wb") as file:
        file.writelines(store.chunks(name))


def _point_to(store: ObjectStore, name: str, checkpoint: Path) -> None:
    manifest = store.read(f"{name}/{MANIFEST}")
    if manifest:  # or its run has just pruned it
        checkpoint.parent.mkdir(parents=True, exist_ok=True)
        with drafting(checkpoint, last=MANIFEST) as draft:
            draft.mkdir()
            write_json(draft / LOCATION, {"url": f"{store.url}/{name}"})
            (draft / MANIFEST).write_bytes(manifest[0])
