"""Starts a run's agents, shows their progress, passes on a request to stop, and says how it ended."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from trainyard.clusters import Cluster
from trainyard.resolver.plan import Plan
from trainyard.runs.checkpoints import list_checkpoints
from trainyard.runs.display import Display
from trainyard.runs.failures import clear_failures, real_failure
from trainyard.runs.folder import RunFolder, RunResult, State
from trainyard.runs.journal import Tail
from trainyard.runs.lock import FolderLock

POLL_SECONDS = 0.05
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def on_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda received, _: handler(received))
        for number in (STOP_SIGNALS if in_main_thread else ())
    }
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def supervise(plan: Plan, folder: RunFolder, cluster: Cluster, lock: FolderLock, stream: TextIO) -> RunResult:
    received: list[int] = []
    folder.stop_request.unlink(missing_ok=True)
    clear_failures(folder)
    folder.write_status("running")
    with (
        on_stop_signals(received.append),
        Display(folder, plan.steps, stream) as display,
        cluster.start(plan, folder) as job,
    ):
        while (exit_code := job.poll()) is None and received.count(signal.SIGINT) < 2:
            if lock.lost:
                return RunResult(dir=folder.path, state="failed", error="Another launch took over.", exit_code=1)
            if received and not folder.stop_request.exists():
                folder.stop_request.touch()
                display.say("Saving a checkpoint after this step. Ctrl-C twice stops without one.")
            display.refresh()
            time.sleep(POLL_SECONDS)
    return _conclude(plan, folder, exit_code, received)


def _conclude(plan: Plan, folder: RunFolder, exit_code: int | None, received: list[int]) -> RunResult:
    saved = max((checkpoint.step for checkpoint in list_checkpoints(folder.checkpoints)), default=0)
    failure = real_failure(folder)
    state: State
    error = None
    if exit_code == 0 and saved >= plan.steps:
        state, code = "finished", 0
    elif not exit_code or (received and not failure):
        state, code = "stopped", 128 + (received[0] if received else signal.SIGTERM)
    else:
        state, code = "failed", failure.exit_code if failure else 1
        error = failure.message if failure else f"The agent exited with code {exit_code}. See {folder.agent_log(0)}"
    with suppress(OSError):  # on a full disk the user still has to hear why the run ended
        folder.write_status(state, error)
    losses = {record["step"]: record["loss"] for record in Tail(folder.metrics).read()}
    return RunResult(dir=folder.path, state=state, step=saved, loss=losses.get(saved), error=error, exit_code=code)
