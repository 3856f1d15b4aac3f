from dataclasses import asdict
from typing import Any

from trainyard.runs.folder import RunFolder
from trainyard.runs.pauses import Divergence
from trainyard_plugins.base.callback import Callback
from trainyard_plugins.training.trainer import Trainer


class Pausing(Callback):
    """Stops a point of a pruned sweep at its rung, or once it has diverged. All ranks have the same loss."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self.trainer, self.folder, self.has_paused = trainer, folder, False
        self.divergence = self._recall(trainer.steps_done)

    def _recall(self, steps_done: int) -> Divergence:
        mesh, began_after = self.trainer.mesh, self.trainer.plan.course.first_step
        state = asdict(Divergence.after(self.folder, steps_done, began_after)) if mesh.world.rank == 0 else None
        return Divergence(**mesh.host.gather(state)[0])

    def after_step(self, record: dict[str, Any]) -> None:
        if self.divergence.add(record):
            record["diverged"] = True
        if not self.trainer.stop_agreed and (record.get("diverged") or record["step"] == self.trainer.plan.pause_step):
            self.trainer.stop_agreed = self.has_paused = True

    def rewind(self, steps_done: int) -> None:
        if self.has_paused:  # at a step that the rollback has taken back
            self.trainer.stop_agreed = self.has_paused = False
        self.divergence = self._recall(steps_done)
