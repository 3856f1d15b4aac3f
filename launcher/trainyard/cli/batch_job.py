"""What a batch script runs on its first node: one attempt at a run, or at one point of a sweep."""

import sys

from trainyard.clusters.scheduler import Scheduler, load_queue
from trainyard.errors import TrainyardError
from trainyard.launch.batch_job import run_in_job
from trainyard.launch.output import best_effort_output
from trainyard.runs.folder import RunFolder
from trainyard.runs.signals import on_stop_signals


def main(directory: str, kind: str) -> int:
    signals: list[int] = []
    with on_stop_signals(signals.append), best_effort_output():
        scheduler = load_queue(kind, Scheduler)
        if point := scheduler.own_point():
            from trainyard.sweeps.array_task import run_array_task

            return int(run_array_task(scheduler, directory, point, signals) == "failed")
        folder = RunFolder(directory)
        state = run_in_job(scheduler, folder, signals, sys.stdout)
        print(f"The run is {state}.", folder.read_status().get("error") or "", flush=True)
        return int(state == "failed")


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1], sys.argv[2]))
    except TrainyardError as failure:
        sys.exit(f"error: {failure}")
