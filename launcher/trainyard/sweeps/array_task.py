"""One task of a job array: runs its point, and does what a controller would, as there is none."""

from contextlib import nullcontext, suppress

from trainyard.clusters.jobs import cancel_jobs
from trainyard.clusters.scheduler import Scheduler
from trainyard.errors import Refused
from trainyard.launch.batch_job import HANDOVER_SECONDS, run_in_job
from trainyard.launch.output import open_log
from trainyard.launch.start import write_plan
from trainyard.plan import Plan
from trainyard.runs.folder import UNDER_WAY, State
from trainyard.runs.lock import FolderLock
from trainyard.storage import read_json, write_json
from trainyard.sweeps.arrays import submit_points
from trainyard.sweeps.folder import SweepFolder
from trainyard.sweeps.policy import Policy
from trainyard.sweeps.results import collect, count_in_state
from trainyard.sweeps.tables import write_results


def run_array_task(scheduler: Scheduler, directory: str, name: str, signals: list[int]) -> State:
    folder = SweepFolder(directory)
    policy, is_pruned = Policy(folder, folder.read()), folder.halving.exists()
    # Between two rungs no point is under way, and this lock shows that the sweep still is.
    with FolderLock(folder.workers / name, HANDOVER_SECONDS) if is_pruned else nullcontext():
        state = _run_point(scheduler, policy, name, signals)
        policy.point_ended(name, state)
        if state == "failed" and policy.has_failed_too_often():
            _withdraw_waiting(folder)
        if is_pruned and state != "queued":  # if so, it was requeued or the scheduler is ending it
            _queue_next_rung(scheduler, policy)
    if not count_in_state(folder, "queued"):
        _write_final_results(folder)
    return state


def _run_point(scheduler: Scheduler, policy: Policy, name: str, signals: list[int]) -> State:
    run = policy.folder.point(name)
    with open_log(run.launcher_log) as log:
        try:
            if not policy.may_start():
                run.cancel_request.touch()
            elif policy.point(name) is None:
                submitted = read_json(run.submitted)
                policy.plan(name, on_chosen=lambda plan: write_plan(plan, run))
                write_json(run.submitted, submitted)  # not the software of today, which may be another
            state = run_in_job(scheduler, run, signals, log)
        except Refused as error:
            state = run.write_status("failed", str(error), exit_code=error.exit_code)
        print(f"The run is {state}.", run.read_status().get("error") or "", file=log)
    return state


def _queue_next_rung(scheduler: Scheduler, policy: Policy) -> None:
    """Submits it, if this task is the last of its rung."""
    folder = policy.folder
    with FolderLock(folder.lock, HANDOVER_SECONDS):
        names, halving = policy.next_rung(), policy.halving
        if not (names and halving):
            return
        try:
            plans = {name: policy.to_rung(Plan.load(folder.point(name).plan)) for name in names}
            submit_points(scheduler, folder, plans, halving.ladder.concurrency)
        except Refused as error:
            for name in names:
                cause = f"A job could not queue the next rung. {error} Run the command again."
                folder.point(name).write_status("failed", cause)


def _withdraw_waiting(folder: SweepFolder) -> None:
    waiting = [run for run in folder.point_folders() if run.read_status().get("state") == "queued"]
    for run in waiting:
        run.cancel_request.touch()
        run.write_status("stopped")
    with suppress(Refused):  # then they start, and end at once
        cancel_jobs(waiting)


def _write_final_results(folder: SweepFolder) -> None:
    """Writes the results, and again if another task ended meanwhile, whose newer files these may have replaced."""
    while True:
        unfinished = count_in_state(folder, *UNDER_WAY)
        write_results(collect(folder), folder)
        if count_in_state(folder, *UNDER_WAY) == unfinished:
            return
