"""One attempt at a run, inside a batch job.

The queue owns the restarts. The job never starts its agents twice: it requeues itself.
"""

from typing import TextIO

from trainyard.clusters.scheduler import Allocation
from trainyard.errors import Refused, TrainyardError
from trainyard.launch.falling_back import fall_back
from trainyard.launch.supervisor import announce, attempt, restart_notice
from trainyard.plan import Plan
from trainyard.runs.folder import RunFolder, State
from trainyard.runs.lock import FolderLock
from trainyard.runs.pauses import has_paused

HANDOVER_SECONDS = 120  # whoever submitted the job may hold the folder a moment longer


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
