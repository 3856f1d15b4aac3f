"""Starts a run's agents, shows their progress, passes on a request to stop, and says how it ended."""

import signal
import time
from contextlib import suppress
from typing import TextIO

from trainyard.clusters import Cluster
from trainyard.errors import Refused, TrainyardError
from trainyard.launch.display import Display
from trainyard.launch.falling_back import fall_back
from trainyard.plan import Plan
from trainyard.redaction import redact
from trainyard.runs import journal
from trainyard.runs.checkpoints import list_checkpoints
from trainyard.runs.completion import has_finished
from trainyard.runs.failures import Blame, clear_failures, real_failure
from trainyard.runs.folder import RunFolder, RunResult, State
from trainyard.runs.journal import record_of
from trainyard.runs.lock import FolderLock
from trainyard.runs.pauses import has_diverged
from trainyard.runs.signals import stopped_exit_code

POLL_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 60
CANCEL_NOW = "now"  # in the cancel request: do not wait for a checkpoint


def supervise(
    plan: Plan, folder: RunFolder, cluster: Cluster, lock: FolderLock, stream: TextIO, signals: list[int]
) -> RunResult:
    """Runs to the end, with restarts. `signals` is where the caller collects those that it receives."""
    restarts = 0
    while True:
        try:
            result, lost = attempt(plan, folder, cluster, lock, stream, signals, restarts)
        except TrainyardError as error:
            folder.write_status("failed", str(error), restarts, error.exit_code)
            raise
        may_go_on = result.state == "failed" and not (lock.lost or _asked_to_stop(folder, signals))
        fallen_back = fall_back(plan, folder) if may_go_on else None
        if fallen_back:
            plan, notice = fallen_back
            announce(folder, notice, stream)
            continue
        # A host that cannot be reached at first is a mistake. Later, it may be on its way back.
        worth_a_restart = lost and (restarts or result.exit_code != Refused.exit_code)
        if not worth_a_restart or restarts >= plan.config.cluster.max_restarts:
            break
        resume_at = time.monotonic() + min(5 * restarts**2, LONGEST_PAUSE_SECONDS)
        if not _asked_to_stop(folder, signals):
            print(restart_notice(plan, result.error or "", restarts + 1), file=stream, flush=True)
        while time.monotonic() < resume_at and not _asked_to_stop(folder, signals):
            time.sleep(POLL_SECONDS)
        if _asked_to_stop(folder, signals):
            break
        restarts += 1
    if not lock.lost:
        with suppress(OSError):  # on a full disk the user still has to hear why the run ended
            folder.write_status(result.state, result.error, restarts, result.exit_code)
    return result


def announce(folder: RunFolder, message: str, stream: TextIO) -> None:
    """Says it here, and to whoever follows the run."""
    print(redact(message), file=stream, flush=True)
    with suppress(OSError):  # on a full disk the run still has to go on, or say why not
        journal.append(folder.events, {"message": message})


def restart_notice(plan: Plan, cause: str, number: int) -> str:
    return f"warning: {cause}\nRestart {number} of {plan.config.cluster.max_restarts}, from the last checkpoint."


def attempt(
    plan: Plan, folder: RunFolder, cluster: Cluster, lock: FolderLock, stream: TextIO, signals: list[int], restarts: int
) -> tuple[RunResult, bool]:
    """Starts the agents once. Returns the result, and whether a rank or node was lost, which a restart can mend."""
    try:
        folder.write_status("running", restarts=restarts)
        return _attempt(plan, folder, cluster, lock, stream, signals)
    except OSError:
        full_disk = folder.full_disk_error()
        if full_disk is None:
            raise
        error = redact(full_disk)
        return RunResult(dir=folder.path, state="failed", step=saved_step(folder), error=error, exit_code=1), False


def _attempt(
    plan: Plan, folder: RunFolder, cluster: Cluster, lock: FolderLock, stream: TextIO, signals: list[int]
) -> tuple[RunResult, bool]:
    folder.stop_request.unlink(missing_ok=True)
    clear_failures(folder)
    stopping = False
    with Display(folder, plan.steps, stream) as display, cluster.start(plan, folder) as job:
        while True:
            exit_code = job.poll()
            if exit_code is not None or _asked_to_stop_now(folder, signals):
                break
            if lock.lost:
                return RunResult(dir=folder.path, state="failed", error="Another launch took over.", exit_code=1), False
            if not stopping and _asked_to_stop(folder, signals):
                stopping = True
                folder.stop_request.touch()
                hint = " Ctrl-C again stops without one." if signal.SIGINT in signals else ""
                display.say(f"Saving a checkpoint after this step.{hint}")
            display.refresh()
            time.sleep(POLL_SECONDS)
    return _conclude(plan, folder, exit_code, signals)


def _asked_to_stop(folder: RunFolder, signals: list[int]) -> bool:
    return bool(signals) or folder.cancel_request.exists()


def _asked_to_stop_now(folder: RunFolder, signals: list[int]) -> bool:
    with suppress(OSError):
        if folder.cancel_request.read_text() == CANCEL_NOW:
            return True
    return signals.count(signal.SIGINT) > 1


def saved_step(folder: RunFolder) -> int:
    return max((checkpoint.step for checkpoint in list_checkpoints(folder.checkpoints)), default=0)


def loss_at(folder: RunFolder, step: int) -> float | None:
    return (record_of(folder.metrics, step) or {}).get("loss")


def _conclude(plan: Plan, folder: RunFolder, exit_code: int | None, signals: list[int]) -> tuple[RunResult, bool]:
    saved, failure = saved_step(folder), real_failure(folder)
    state: State
    error, lost = None, False
    if exit_code == 0 and has_finished(folder, plan):
        state, code = "finished", 0
    elif has_diverged(plan, folder):  # also if its weights could not be saved, as they are not finite
        state, code = "stopped", 0
    elif not exit_code or (signals and not failure and not folder.full_disk_error()):
        state, code = "stopped", stopped_exit_code(signals)
    else:
        state, code = "failed", failure.exit_code if failure else 1
        error = failure.message if failure else f"The agent exited with code {exit_code}. See {folder.agent_log(0)}"
        lost = failure is None or failure.blame != Blame.RAISED
        if full_disk := folder.full_disk_error():
            # A rank could then leave no note, and looks as if it had died. A restart would end in the same way.
            error, lost = full_disk if lost else f"{full_disk}\n{error}", False
        error = redact(error)
    loss = loss_at(folder, saved)
    return RunResult(dir=folder.path, state=state, step=saved, loss=loss, error=error, exit_code=code), lost
