from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from trainyard.runs.checkpoints import checkpoint_path, prune
from trainyard.runs.folder import RunFolder
from trainyard_plugins.checkpoints.writer import Snapshot, write_checkpoint
from trainyard_plugins.loop import Callback
from trainyard_plugins.trainer import Trainer


class Saving(Callback):
    """Training waits for a copy of the state to the host, and goes on while a thread writes it."""

    def __init__(self, trainer: Trainer, folder: RunFolder) -> None:
        self.trainer, self.root, self.settings = trainer, folder.checkpoints, trainer.plan.config.checkpoint
        self.saved_step = trainer.steps_done
        self.writer = ThreadPoolExecutor(1, "checkpoint")
        self.pending: Future[None] | None = None

    def after_step(self, record: dict[str, Any]) -> None:
        step, every = record["step"], self.settings.every
        is_last = step == self.trainer.plan.steps or self.trainer.stop_agreed
        if every and step % every == 0 and not is_last:
            self._wait()
            self.saved_step = step
            self.pending = self.writer.submit(self._write, self.trainer.snapshot(copy=True))
        elif self.pending and self.pending.done():
            self._wait()

    def finish(self) -> None:
        self._wait()
        if self.saved_step != self.trainer.steps_done:
            self._write(self.trainer.snapshot())

    def _wait(self) -> None:
        """Raises what the thread raised."""
        pending, self.pending = self.pending, None
        if pending:
            pending.result()

    def _write(self, snapshot: Snapshot) -> None:
        host = self.trainer.mesh.host
        write_checkpoint(checkpoint_path(self.root, snapshot.progress["step"]), snapshot, host)
        if host.rank == 0:
            prune(self.root, self.settings.keep)
