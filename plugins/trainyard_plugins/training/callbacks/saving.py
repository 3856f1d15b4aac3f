import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from trainyard.runs.checkpoints import (
    BEST_LOSS,
    MILESTONE,
    best_checkpoint,
    checkpoint_path,
    list_checkpoints,
    read_manifest,
)
from trainyard_plugins.base.callback import Callback
from trainyard_plugins.base.heartbeat import long_work
from trainyard_plugins.checkpoints.retention import Retention
from trainyard_plugins.checkpoints.writer import Snapshot, try_a_save, write_checkpoint
from trainyard_plugins.training.trainer import Trainer


class Saving(Callback):
    """Training waits for a copy of the state to the host, and goes on while a thread writes it."""

    def __init__(self, trainer: Trainer, retention: Retention) -> None:
        self.trainer, self.retention = trainer, retention
        self.root, self.settings = retention.root, trainer.plan.config.checkpoint
        if trainer.plan.keeps_result and trainer.steps_done < trainer.plan.steps:
            try_a_save(self.root, trainer.mesh.host)
        self.saved_step = trainer.steps_done
        self.writer = ThreadPoolExecutor(1, "checkpoint")
        self.pending: Future[None] | None = None
        self.best_loss = trainer.mesh.host.gather(self._saved_best() if trainer.mesh.host.rank == 0 else 0.0)[0]
        self.best_step: int | None = None
        self.saved_at = time.monotonic()

    def _saved_best(self) -> float:
        best = best_checkpoint(self.root)
        progress = read_manifest(best)["progress"] if best else {}
        return progress[BEST_LOSS] if best and self.trainer.has_held_out_of(progress) else math.inf

    def after_step(self, record: dict[str, Any]) -> None:
        step, is_due = record["step"], self.trainer.is_due(self.settings.every, self.settings.per_epoch)
        is_due = is_due or self._is_milestone(step) or self._is_time(record["step_seconds"])
        if record.get("eval_loss", math.inf) < self.best_loss:
            self.best_loss, self.best_step = record["eval_loss"], step
        is_last = step == self.trainer.plan.steps or self.trainer.stop_agreed
        if (step == self.best_step or is_due) and not is_last:
            self.wait()
            with long_work("copying its state for a checkpoint"):
                self.pending = self.writer.submit(self._write, self._snapshot(copy=True))
        elif self.pending and self.pending.done():
            self.wait()

    def _is_milestone(self, step: int) -> bool:
        return bool(step and self.settings.keep_every) and step % self.settings.keep_every == 0

    def _is_time(self, step_seconds: float) -> bool:
        """Says whether one more step would end too late. A collective, as each rank's clock is its own."""
        if not self.settings.minutes:
            return False
        is_late = time.monotonic() - self.saved_at + step_seconds >= 60 * self.settings.minutes
        return self.trainer.on_any_rank(is_late)

    def ensure_one(self) -> None:
        """Saves the starting weights, if there is no checkpoint yet."""
        if not self.trainer.mesh.host.gather(len(list_checkpoints(self.root)))[0]:
            self._write_now()

    def rewind(self, steps_done: int) -> None:
        self.saved_step = steps_done

    def finish(self) -> None:
        self.wait()
        if self.saved_step != self.trainer.steps_done and self.trainer.plan.keeps_result:
            self._write_now()

    def _write_now(self) -> None:
        with long_work("saving a checkpoint"):
            self._write(self._snapshot(copy=False))

    def _snapshot(self, copy: bool) -> Snapshot:
        snapshot, self.saved_step = self.trainer.snapshot(copy), self.trainer.steps_done
        self.saved_at = time.monotonic()
        if self._is_milestone(self.saved_step):
            snapshot.progress[MILESTONE] = True
        if self.saved_step == self.best_step:
            snapshot.progress[BEST_LOSS] = self.best_loss
        return snapshot

    def wait(self) -> None:
        """Raises what the thread raised."""
        pending, self.pending = self.pending, None
        if pending:
            with long_work("saving a checkpoint"):
                pending.result()

    def _write(self, snapshot: Snapshot) -> None:
        host, path = self.trainer.mesh.host, checkpoint_path(self.root, snapshot.progress["step"])
        write_checkpoint(path, snapshot, host)
        if host.rank == 0:
            self.retention.after_save(BEST_LOSS in snapshot.progress)
