import shlex
from collections.abc import Callable
from typing import Any

from trainyard.config.overrides import run_dir_override
from trainyard.errors import RunFailed
from trainyard.runs import journal
from trainyard.runs.folder import RunFolder
from trainyard.runs.skips import batch_number, write_skips
from trainyard_plugins.base.callback import Callback, RunContext
from trainyard_plugins.base.heartbeat import long_work
from trainyard_plugins.checkpoints.resume import newest_intact
from trainyard_plugins.training.callbacks.saving import Saving
from trainyard_plugins.training.loop import RolledBack
from trainyard_plugins.training.trainer import Trainer

MOST_NAMED = 8


class Spikes(Callback):
    """Does what train.on_spike says. All ranks have the same metrics, so they decide alike."""

    def __init__(self, trainer: Trainer, saving: Saving, folder: RunFolder, notify: Callable[[str], None]) -> None:
        self.trainer, self.saving, self.folder, self.notify = trainer, saving, folder, notify
        self.settings = trainer.plan.config.train

    def start(self, run: RunContext) -> None:
        if self.settings.on_spike == "rollback":
            self.saving.ensure_one()

    def after_step(self, record: dict[str, Any]) -> None:
        spikes = self.trainer.spikes.add(record)
        if not spikes:
            return
        step, source = record["step"], self.trainer.source
        samples = source.samples_of(step - 1)
        listed = ", ".join(map(str, samples[:MOST_NAMED])) + (", ..." if len(samples) > MOST_NAMED else "")
        found = f"Step {step} is a spike: {', and '.join(spikes)}. Its samples are {listed}"
        shows = shlex.join(["trainyard", "data", f"--step={step}", run_dir_override(self.folder.path)])
        found += f"; `{shows}` shows them." if self.trainer.plan.data else "."
        if self.trainer.mesh.world.rank == 0:
            journal.append(self.folder.spikes, {"step": step, "found": ", and ".join(spikes), "samples": listed})
        if self.settings.on_spike == "warn":
            self.notify(found)
            return
        self.saving.wait()
        if self.settings.on_spike == "stop":
            raise RunFailed(f"{found} Resume with train.on_spike=rollback to skip them, or with warn to learn them.")
        if len(source.skipped) >= self.settings.max_rollbacks:
            raise RunFailed(
                f"{found} The run has used its {self.settings.max_rollbacks} rollback(s). Resume with a higher "
                "train.max_rollbacks or, if any samples cause spikes, start a new run with a lower optimizer.lr."
            )
        self._roll_back(step, found)

    def _roll_back(self, step: int, found: str) -> None:
        trainer = self.trainer
        trainer.source.skip([batch_number(step - 1, trainer.source.skipped)])
        if trainer.mesh.world.rank == 0:
            write_skips(self.folder, trainer.plan, trainer.source.skipped)
        with long_work("rolling back"):
            checkpoint = newest_intact(self.folder.checkpoints, trainer.mesh.host, self.notify)
            if checkpoint is None:
                raise RunFailed(f"{found} There is no checkpoint left in {self.folder.checkpoints} to go back to.")
            trainer.go_back(checkpoint)
        self.notify(f"{found} The run goes back to step {trainer.steps_done}, and will skip them.")
        raise RolledBack
