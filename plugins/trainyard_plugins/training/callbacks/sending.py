"""Sends checkpoints to checkpoint.store while training goes on."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from trainyard.errors import RunFailed
from trainyard.host.objects import ObjectStore, StoreError
from trainyard.plan import Plan
from trainyard.runs.checkpoints import BEST_LOSS, MILESTONE, Damaged, checkpoint_path, progress_by_step
from trainyard.runs.folder import RunFolder
from trainyard.runs.store.contents import checkpoint_name
from trainyard.runs.store.fetching import bring_up_to_date
from trainyard.runs.store.lease import BEAT_SECONDS, Lease
from trainyard.runs.store.writing import Entries, StoreWriter, send_share
from trainyard.timers import timer
from trainyard_plugins.base.callback import Callback, RunContext
from trainyard_plugins.base.heartbeat import beat
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.checkpoints.retention import Retention
from trainyard_plugins.training.trainer import Trainer

PATIENCE_SECONDS = timer("STORE_PATIENCE", 600)  # with an outage, at the run's start and end, and between warnings
BETWEEN_SAVES = timedelta(days=365)  # the longest that a rank waits to be told what to send


@contextmanager
def owning_the_store(plan: Plan, folder: RunFolder, say: Callable[[str], None]) -> Iterator[StoreWriter]:
    """Takes the store's lease, and fetches what the store has gained on the folder. For the first rank."""
    url = plan.config.checkpoint.store or ""
    store, deadline = ObjectStore(url), time.monotonic() + PATIENCE_SECONDS
    while True:  # a queued job may start during an outage
        try:
            store.list_top()
            break
        except StoreError:
            if time.monotonic() > deadline:
                raise
            time.sleep(BEAT_SECONDS)
    with Lease(url, folder, say) as lease:
        yield StoreWriter(store, lease, folder, bring_up_to_date(folder, store, plan.run_id))


class Sending(Callback):
    """Each rank has a thread for it. The first rank's, which has the `writer`, tells the others what to send.

    Training never waits for it. While it is busy or the store is away, checkpoints that become outdated are left out.
    """

    def __init__(
        self, trainer: Trainer, writer: StoreWriter | None, retention: Retention, notify: Callable[[str], None]
    ) -> None:
        self.trainer, self.writer, self.retention, self.notify = trainer, writer, retention, notify
        self.store, host = ObjectStore(trainer.plan.config.checkpoint.store or ""), trainer.mesh.host
        self.ranks = Axis(host.rank, host.size, dist.new_group(backend="gloo", timeout=BETWEEN_SAVES))
        self.thread = threading.Thread(target=self._work, name="store", daemon=True)
        self.error: Exception | None = None
        self.ended_at: float | None = None
        self.is_stopping = self.sent_newest = False
        self.warned_at: float | None = None
        self.damaged: set[int] = set()

    def start(self, run: RunContext) -> None:
        if self.writer:
            self.writer.resume_after(run.steps_done)
        self.thread.start()

    def after_step(self, record: dict[str, Any]) -> None:
        if self.writer:
            self.writer.lease.raise_if_lost()
        if self.error:
            raise self.error

    def finish(self) -> None:
        trainer = self.trainer
        self.is_stopping = trainer.steps_done < trainer.plan.steps and not trainer.is_out_of_patience
        self.ended_at = time.monotonic()
        self.retention.has_news.set()
        while self.thread.is_alive():
            beat("sending a checkpoint to the store")  # each request has a time limit of its own
            self.thread.join(1)
        if self.error:
            raise self.error

    def _work(self) -> None:
        try:
            if self.writer:
                self._lead(self.writer)
            while self._send(None) is not None and not self.writer:
                pass
        except Exception as error:
            self.error = error

    def _send(self, order: tuple[Path, str, str] | None) -> Entries | None:
        """A collective, on the first rank's order. Returns the files to that rank, and None once there is no order."""
        order = self.ranks.gather(order)[0]
        if order is None:
            return None
        checkpoint, name, launch = order
        try:
            report: Any = send_share(self.store, checkpoint, name, launch, self.ranks.rank, self.ranks.size)
        except (StoreError, Damaged, OSError) as error:
            report = (isinstance(error, Damaged), getattr(error, "cause", str(error)))
        reports = self.ranks.gather(report, to_first=True)
        for is_damage, cause in (report for report in reports if isinstance(report, tuple)):
            raise Damaged(cause) if is_damage else StoreError(self.store.url, cause)
        return {name: entry for files in reports for name, entry in files.items()}

    def _lead(self, writer: StoreWriter) -> None:
        while True:
            self.retention.has_news.clear()
            has_ended, step = self.ended_at is not None, self._next_step(writer)
            if step is None:
                if has_ended:
                    return
                self.retention.has_news.wait()
                continue
            try:
                self._send_checkpoint(writer, step)
            except Damaged as error:
                self.damaged.add(step)
                message = f"Step {step} is not sent to {self.store.url}, as it is damaged in the run's folder: {error}."
                if has_ended and step == self.trainer.steps_done:
                    raise RunFailed(f"{message} Run the same command again.") from error
                self.notify(message)
            except (StoreError, OSError) as error:
                if not self._tries_again(step, getattr(error, "cause", str(error)), has_ended):
                    return

    def _next_step(self, writer: StoreWriter) -> int | None:
        """Takes the newest. Every other time it takes a milestone or the best, which a slow store would never get."""
        with self.retention.turn:
            if self.retention.in_use is not None:
                self.retention.in_use = None
                self.retention.prune()
            local = progress_by_step(self.retention.root)
            missing = [step for step in writer.missing(local, self.retention.keep) if step not in self.damaged]
            if self.is_stopping:  # a scheduler is about to kill the job, and the next launch sends the rest
                missing = [step for step in missing if step == max(local)]
            elif self.sent_newest and self.ended_at is None:
                missing.sort(key=lambda step: not {MILESTONE, BEST_LOSS} & local[step].keys())
            self.retention.in_use = missing[0] if missing else None
            self.sent_newest = bool(missing) and missing[0] == max(local)
            return self.retention.in_use

    def _send_checkpoint(self, writer: StoreWriter, step: int) -> None:
        writer.lease.confirm()
        for start, name in writer.missing_starts().items():
            writer.commit_start(start, name, self._send((start, name, writer.lease.name)) or {})
        path = checkpoint_path(self.retention.root, step)
        writer.commit(path, step, self._send((path, checkpoint_name(step), writer.lease.name)) or {})
        if self.warned_at is not None:
            self.warned_at = None
            self.notify(f"{self.store.url} answers again, and has step {step}.")
        writer.prune(self.retention.keep)

    def _tries_again(self, step: int, cause: str, began_after_end: bool) -> bool:
        """A try from before the run's end is never the last, as its newest checkpoint has not had one."""
        now = time.monotonic()
        failure = f"Step {step} could not be sent to {self.store.url}: {cause}. It is kept in {self.retention.root}"
        patience = PATIENCE_SECONDS / (10 if self.is_stopping else 1)
        if began_after_end and self.ended_at is not None and now - self.ended_at > patience:
            message = f"{failure}, and the same command again sends it."
            if not self.is_stopping:
                raise RunFailed(message)
            self.notify(message)
            return False
        if self.warned_at is None or now - self.warned_at > PATIENCE_SECONDS:
            self.warned_at = now
            self.notify(f"{failure}, and the run keeps trying.")
        time.sleep(BEAT_SECONDS)
        return True
