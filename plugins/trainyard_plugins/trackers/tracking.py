"""Runs the tracker in a thread of its own, so that neither its errors nor its delays reach the training."""

import re
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from queue import SimpleQueue
from typing import Any

from trainyard.config.settings import flatten
from trainyard.plan import Plan
from trainyard.redaction import redact
from trainyard.registry import load_plugin
from trainyard.runs.folder import RunFolder
from trainyard.storage import read_json_if_intact, write_json
from trainyard_plugins.base.callback import Callback
from trainyard_plugins.trackers.protocol import Outcome, TrackedRun, Tracker

MOST_WAITING_STEPS = 100_000
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 5, 300  # between tries to start
ABORT_SECONDS = 3.0  # the other ranks are held up while a failed one waits


class Tracking(Callback):
    """Feeds the tracker. Use it on one rank only. With tracker=none it does nothing."""

    def __init__(self, plan: Plan, folder: RunFolder, first_step: int, notify: Callable[[str], None]) -> None:
        self.plan, self.folder, self.first_step, self.notify = plan, folder, first_step, notify
        self.settings, self.last_step = plan.config.tracker, first_step
        self.waiting: SimpleQueue[tuple[int, dict[str, float], list[dict[str, str]]] | Outcome] = SimpleQueue()
        self.stopped_early, self.has_ended = False, threading.Event()
        self.reported: set[str] = set()
        self.thread = threading.Thread(target=self._serve, name="tracker", daemon=True)
        if self.settings._target_ or self.settings.kind != "none":
            self.thread.start()

    def after_step(self, record: dict[str, Any]) -> None:
        self.last_step, self.stopped_early = record["step"], record.get("stopped_early", False)
        if not self.thread.is_alive():
            return
        if self.waiting.qsize() >= MOST_WAITING_STEPS:
            self._report("cannot keep up, and misses steps")
            return
        numbers = {name: float(value) for name, value in record.items() if isinstance(value, int | float)}
        del numbers["step"]
        self.waiting.put((self.last_step, numbers, record.get("samples", [])))

    def finish(self) -> None:
        has_finished = self.last_step >= self.plan.steps or self.stopped_early
        self._end("finished" if has_finished else "stopped", self.settings.timeout_seconds)

    def abort(self) -> None:
        """Ends the tracked run as failed. Call it in place of `finish` when an error ends the run."""
        self._end("failed", min(ABORT_SECONDS, self.settings.timeout_seconds))

    def _end(self, outcome: Outcome, seconds: float) -> None:
        if self.thread.is_alive():
            self.waiting.put(outcome)
            self.has_ended.set()
            self.thread.join(seconds)
        if self.thread.is_alive():
            self._report(f"did not finish within {seconds:g} s, and may lack the last steps")

    def _serve(self) -> None:
        tracker, pause, is_last_try = self._start(), FIRST_PAUSE_SECONDS, False
        while tracker is None and not is_last_try:  # the steps wait in the queue
            is_last_try = self.has_ended.wait(pause)
            tracker, pause = self._start(), min(2 * pause, LONGEST_PAUSE_SECONDS)
        if tracker is None:
            return
        message = self.waiting.get()
        while isinstance(message, tuple):
            with self._guarded("could not log a step"):
                step, numbers, samples = message
                tracker.log(step, numbers)
                if samples and hasattr(tracker, "log_samples"):
                    tracker.log_samples(step, samples)
                if self.waiting.empty() and hasattr(tracker, "flush"):
                    tracker.flush()
            message = self.waiting.get()
        with self._guarded("could not close"):
            tracker.close(message)

    def _start(self) -> Tracker | None:
        with self._guarded("could not start"):
            plugin = load_plugin("trackers", self.settings.kind, self.settings._target_)
            return plugin(self._tracked_run, **self._arguments())
        return None

    def _arguments(self) -> dict[str, Any]:
        config = self.plan.config
        if config.has_effect("tracker.uri"):
            return {"uri": self.settings.uri}
        return self.settings.args if config.has_effect("tracker.args") else {}

    @cached_property
    def _tracked_run(self) -> TrackedRun:
        plan, path = self.plan, self.folder.path / "tracker.json"
        # A run that starts again from step 0 may have another config, so it is another run.
        identity = (read_json_if_intact(path) or {}).get("id") if self.first_step else None
        if identity is None:
            identity = uuid.uuid4().hex[:16]
            write_json(path, {"id": identity})
        # The tracker's own keys are left out: its address and arguments are where credentials get written.
        values = {
            name: value
            for name, value in plan.stored_config().items()
            if plan.config.has_effect(name) and value not in (None, {}) and not name.startswith("tracker.")
        }
        derived = {f"parallel.{name}": size for name, size in vars(plan.parallel).items()}
        derived |= {f"batch.{name}": size for name, size in vars(plan.batch).items()}
        derived |= {"train.steps": plan.steps, "schedule.warmup_steps": plan.warmup_steps}
        return TrackedRun(
            id=identity,
            name=self.settings.name or (identity if "run.dir" in plan.references else self.folder.path.name),
            project=self.settings.project,
            folder=self.folder.path,
            first_step=self.first_step,
            config=values | {name: size for name, size in derived.items() if name not in plan.references},
        )

    @contextmanager
    def _guarded(self, what: str) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # some clients call sys.exit
            cause = self._without_secrets(str(error)).strip().partition("\n")[0][:300].rstrip(".")
            self._report(what, f" ({type(error).__name__}: {cause})")

    def _without_secrets(self, text: str) -> str:
        for name in self.plan.references:
            for _, value in flatten({"value": self.plan.config[name]}):
                if isinstance(value, str) and len(value) > 3:
                    text = text.replace(value, "***")
        return re.sub(r"://[^/\s]*@", "://***@", redact(text))

    def _report(self, what: str, cause: str = "") -> None:
        if what not in self.reported:
            self.reported.add(what)
            with suppress(OSError):
                self.notify(f"The tracker {what}{cause}. The run is not affected: metrics.jsonl has every step.")
