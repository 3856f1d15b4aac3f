"""One attempt at a run, inside a batch job.

The queue owns the restarts. The job never starts its agents twice: it requeues itself.
"""

import signal
from typing import TextIO

from trainyard.clusters.scheduler import Allocation
from trainyard.errors import Refused, TrainyardError
from trainyard.launch.falling_back import fall_back
from trainyard.launch.supervisor import announce, attempt, restart_notice, saved_step
from trainyard.plan import Plan
from trainyard.runs.checkpoints import REFERENCE
from trainyard.runs.folder import RunFolder, State
from trainyard.runs.journal import size_of
from trainyard.runs.lock import FolderLock
from trainyard.runs.pauses import has_paused
from trainyard.storage import read_json_if_intact, write_json

HANDOVER_SECONDS = 120  # whoever submitted the job may hold the folder a moment longer
MOST_STALLS = 3


def run_in_job(scheduler: Allocation, folder: RunFolder, signals: list[int], stream: TextIO) -> State:
    """Makes one attempt, and returns the state that the run is left in."""
    with FolderLock(folder.lock, HANDOVER_SECONDS) as lock:
        status = folder.read_status()
        if status.get("state") not in ("queued", "running"):  # the job was requeued after its run had ended
            return status.get("state", "failed")
        restarts = status.get("restarts", 0)
        if folder.cancel_request.exists():
            return folder.write_status("stopped", restarts=restarts)
        try:
            plan = Plan.load(folder.plan)
            if status["state"] == "running":
                cause = "The job ended without a checkpoint: it lost a node, or was killed."
                if restarts >= plan.config.cluster.max_restarts:
                    return folder.write_status("failed", f"{cause} cluster.max_restarts is used up.", restarts)
                restarts += 1
                announce(folder, restart_notice(plan, cause, restarts), stream)
            before = _progress(folder)
            result, lost = attempt(plan, folder, scheduler, lock, stream, signals, restarts)
        except TrainyardError as error:
            return folder.write_status("failed", str(error), restarts, error.exit_code)
        if lock.lost:
            return "failed"
        if folder.cancel_request.exists() and result.state != "finished":
            return folder.write_status("stopped", restarts=restarts)
        if result.state == "stopped":
            if has_paused(plan, folder, result.step):
                return folder.write_status("stopped", restarts=restarts)
            if _count_stall(folder, before, signals) >= MOST_STALLS:
                cause = (
                    f"{scheduler.name} stopped the job {MOST_STALLS} times in a row before it got on, so it is not "
                    f"queued again. It is saved at step {result.step}. If it met a time limit, raise cluster.time or "
                    "lower cluster.save_ahead_seconds. The same command again resumes it."
                )
                return folder.write_status("failed", cause, restarts)
            announce(folder, f"{scheduler.name} stopped the job. It is saved at step {result.step}.", stream)
        elif result.state == "failed" and (fallen_back := fall_back(plan, folder)):
            announce(folder, fallen_back[1], stream)
        elif lost and result.exit_code != Refused.exit_code and restarts < plan.config.cluster.max_restarts:
            restarts += 1
            announce(folder, restart_notice(plan, result.error or "", restarts), stream)
        else:
            return folder.write_status(result.state, result.error, restarts, result.exit_code)
        folder.write_status("queued", restarts=restarts)
    try:
        scheduler.requeue()
    except Refused as error:
        return folder.write_status("failed", f"The job could not requeue. {error} Run the command again.", restarts)
    return "queued"


def _progress(folder: RunFolder) -> tuple[int, int]:
    """DPO's pass over its reference may take several jobs before step 1."""
    return saved_step(folder), size_of(folder.path / REFERENCE)


def _count_stall(folder: RunFolder, before: tuple[int, int], signals: list[int]) -> int:
    """Counts the attempts in a row that got nowhere. One that is warned of its time limit at once still ends a step."""
    step, reference = _progress(folder)
    has_got_on = reference > before[1] or step - before[0] > (1 if signal.SIGUSR1 in signals else 0)
    count = 0 if has_got_on else (read_json_if_intact(folder.stalls) or {}).get("count", 0) + 1
    write_json(folder.stalls, {"count": count})
    return count
