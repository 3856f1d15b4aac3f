"""Chooses the checkpoint that a run goes on from."""

from collections.abc import Callable
from pathlib import Path

from trainyard.errors import Refused
from trainyard.runs.checkpoints import Damaged, list_checkpoints, tidy_up
from trainyard.runs.folder import unique_name
from trainyard.storage import move_folder
from trainyard_plugins.base.mesh import ALONE, Axis
from trainyard_plugins.checkpoints.reader import Checkpoint


def open_verified(path: Path, host: Axis) -> Checkpoint:
    """Opens a checkpoint, as a collective. Raises Damaged on all ranks if any finds a fault."""
    damage = None
    try:
        checkpoint = Checkpoint(path)
        checkpoint.verify(host.rank, host.size)
    except Damaged as error:
        damage = str(error)
    if damage := next(filter(None, host.gather(damage)), None):
        raise Damaged(damage)
    return checkpoint


def open_named(path: Path, host: Axis = ALONE, fix: str = "Name another checkpoint.") -> Checkpoint:
    try:
        return open_verified(path, host)
    except Damaged as error:
        raise Refused(f"{path} is damaged: {error}. {fix}") from error


def newest_intact(root: Path, host: Axis, notify: Callable[[str], None]) -> Checkpoint | None:
    """Opens the newest intact checkpoint, as a collective.

    Damaged ones are set aside, not deleted, and only if an earlier one is intact.
    """
    damaged: dict[Path, str] = {}
    if host.rank == 0:
        tidy_up(root)
    for step, found in reversed(host.gather([(saved.step, saved.path) for saved in list_checkpoints(root)])[0]):
        try:
            checkpoint = open_verified(found, host)
        except Damaged as error:
            damaged[found] = f"{found} is damaged: {error}."
            continue
        if host.rank == 0:
            for path, message in damaged.items():
                move_folder(path, path.with_name(f"damaged-{path.name}-{unique_name()}"))
                notify(f"{message} It was set aside, and the run goes on from step {step}.")
        return checkpoint
    if damaged:
        raise Refused(f"{' '.join(damaged.values())} No whole checkpoint is left. Restore one, or change run.dir.")
    return None
