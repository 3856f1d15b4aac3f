"""What a batch script runs on its first node: one attempt at a run, or at one point of a sweep.

Slurm's queue owns the restarts. The job never starts its agents twice: it requeues itself.
"""

import os
import sys
from contextlib import suppress
from typing import TextIO

from trainyard.clusters import slurm_queue
from trainyard.clusters.slurm import SlurmCluster
from trainyard.errors import Refused, TrainyardError
from trainyard.resolver.plan import Plan
from trainyard.runs import journal
from trainyard.runs.folder import RunFolder, State
from trainyard.runs.lock import FolderLock
from trainyard.runs.signals import on_stop_signals
from trainyard.runs.supervisor import attempt, restart_notice

POINTS_VARIABLE = "TRAINYARD_POINTS"
HANDOVER_SECONDS = 120  # whoever submitted the job may hold the folder a moment longer


def run_in_job(folder: RunFolder, signals: list[int], stream: TextIO) -> State:
    """The state that the run is left in."""
    with FolderLock(folder.lock, HANDOVER_SECONDS) as lock:
        status = folder.read_status()
        if status.get("state") not in ("queued", "running"):  # Slurm requeued a job whose run had ended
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
                _announce(folder, restart_notice(plan, cause, restarts), stream)
            folder.write_status("running", restarts=restarts)
            result, lost = attempt(plan, folder, SlurmCluster(), lock, stream, signals)
        except TrainyardError as error:
            return folder.write_status("failed", str(error), restarts, error.exit_code)
        if lock.lost:
            return "failed"
        if folder.cancel_request.exists() and result.state != "finished":
            return folder.write_status("stopped", restarts=restarts)
        if result.state == "stopped":
            _announce(folder, f"Slurm stopped the job. It is saved at step {result.step}.", stream)
        elif lost and result.exit_code != Refused.exit_code and restarts < plan.config.cluster.max_restarts:
            restarts += 1
            _announce(folder, restart_notice(plan, result.error or "", restarts), stream)
        else:
            return folder.write_status(result.state, result.error, restarts, result.exit_code)
        folder.write_status("queued", restarts=restarts)
    return _requeue(folder, restarts)


def _announce(folder: RunFolder, message: str, stream: TextIO) -> None:
    print(message, file=stream, flush=True)
    journal.append(folder.events, {"message": message})


def _requeue(folder: RunFolder, restarts: int) -> State:
    """scancel sends SIGTERM as pre-emption does. Only a job that Slurm is not ending may requeue itself."""
    job = slurm_queue.own_job()
    try:
        entry = slurm_queue.look_up([job]).get(job)
        if entry and (entry.state in ("RUNNING", "PREEMPTED", "TIMEOUT") or entry.reason == "TimeLimit"):
            slurm_queue.requeue(job)
    except Refused as error:
        return folder.write_status("failed", f"The job could not requeue. {error} Run the command again.", restarts)
    return "queued"


def main(directory: str) -> int:
    signals: list[int] = []
    with on_stop_signals(signals.append):
        if POINTS_VARIABLE in os.environ:
            from trainyard.sweeps.array_task import run_array_task

            names = os.environ.pop(POINTS_VARIABLE).split(",")
            return int(run_array_task(directory, names[int(os.environ["SLURM_ARRAY_TASK_ID"])], signals) == "failed")
        folder = RunFolder(directory)
        state = run_in_job(folder, signals, sys.stdout)
        with suppress(OSError):
            print(f"The run is {state}.", folder.read_status().get("error") or "", flush=True)
        return int(state == "failed")


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1]))
    except TrainyardError as failure:
        sys.exit(f"error: {failure}")
