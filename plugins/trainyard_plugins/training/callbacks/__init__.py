"""What happens around the steps: metrics, warnings and checkpoints."""

from collections.abc import Callable

from trainyard.errors import Refused
from trainyard.registry import call_plugin, registered
from trainyard.runs.folder import RunFolder
from trainyard.runs.store.writing import StoreWriter
from trainyard_plugins.base.callback import Callback
from trainyard_plugins.checkpoints.retention import Retention
from trainyard_plugins.trackers import Tracking
from trainyard_plugins.training.callbacks.environment import EnvironmentFile
from trainyard_plugins.training.callbacks.evaluation import Evaluation
from trainyard_plugins.training.callbacks.health import Health
from trainyard_plugins.training.callbacks.metrics import MetricsFile
from trainyard_plugins.training.callbacks.pausing import Pausing
from trainyard_plugins.training.callbacks.profiling import Profiling
from trainyard_plugins.training.callbacks.saving import Saving
from trainyard_plugins.training.callbacks.sending import Sending
from trainyard_plugins.training.callbacks.slowness import Slowness
from trainyard_plugins.training.callbacks.spikes import Spikes
from trainyard_plugins.training.callbacks.stragglers import Stragglers
from trainyard_plugins.training.callbacks.usage import Usage
from trainyard_plugins.training.trainer import Trainer


def run_callbacks(
    trainer: Trainer, folder: RunFolder, store: StoreWriter | None, notify: Callable[[str], None]
) -> list[Callback]:
    """In their order, a step's line is on disk before its checkpoint is, and before an error ends the run."""
    callbacks: list[Callback] = [Profiling(trainer, folder), Evaluation(trainer)]
    callbacks += map(load_callback, trainer.plan.config.train.callbacks)
    if trainer.plan.pause_step:
        callbacks.append(Pausing(trainer, folder))
    if trainer.mesh.world.rank == 0:
        callbacks.append(EnvironmentFile(trainer, folder))
        callbacks += [Usage(trainer.plan, trainer.mesh.device), MetricsFile(folder, trainer.steps_done)]
        callbacks.append(Slowness(trainer.plan, folder))
        callbacks.append(Tracking(trainer.plan, folder, trainer.steps_done, notify))
    if trainer.mesh.data.size > 1:
        callbacks.append(Stragglers(trainer, notify))
    retention = Retention(folder.checkpoints, trainer.plan.config.checkpoint.keep)
    saving = Saving(trainer, retention)
    callbacks += [Health(trainer, notify), Spikes(trainer, saving, folder, notify), saving]
    if trainer.plan.config.checkpoint.store:
        callbacks.append(Sending(trainer, store, retention, notify))
    return callbacks


def load_callback(name: str) -> Callback:
    """`name` is an entry point's, or an import path."""
    is_path = name not in registered("callbacks") and ("." in name or ":" in name)
    callback = call_plugin("callbacks", name, name if is_path else None)
    if not isinstance(callback, Callback):
        raise Refused(f"{name} in train.callbacks must be a subclass of trainyard_plugins.base.callback.Callback.")
    return callback
