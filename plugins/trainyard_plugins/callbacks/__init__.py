"""What happens around the steps: metrics, warnings and checkpoints."""

from collections.abc import Callable

from trainyard.runs.folder import RunFolder
from trainyard_plugins.callbacks.health import Health
from trainyard_plugins.callbacks.metrics import MetricsFile
from trainyard_plugins.callbacks.saving import Saving
from trainyard_plugins.loop import Callback
from trainyard_plugins.trainer import Trainer


def run_callbacks(trainer: Trainer, folder: RunFolder, notify: Callable[[str], None]) -> list[Callback]:
    """In this order: a step's line is on disk before its checkpoint is, and before an error ends the run."""
    reporting = [MetricsFile(folder, trainer.steps_done)] if trainer.mesh.world.rank == 0 else []
    return [*reporting, Health(trainer, notify), Saving(trainer, folder)]
