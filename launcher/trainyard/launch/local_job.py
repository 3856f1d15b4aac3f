"""Runs a job other than training on this machine's ranks, in a folder that is then thrown away."""

from dataclasses import replace
from time import sleep
from typing import Any

from trainyard.clusters.local import LocalCluster
from trainyard.errors import Refused, RunFailed
from trainyard.launch.start import write_plan
from trainyard.plan import Plan
from trainyard.runs.failures import real_failure
from trainyard.runs.folder import RunFolder
from trainyard.storage import read_json


def run_ranks(function: str, plan: Plan, folder: RunFolder, result: str) -> dict[str, Any]:
    """Returns the JSON that `function` leaves in the file `result`."""
    write_plan(replace(plan, keeps_result=False), folder)
    with LocalCluster(job=function).start(plan, folder) as job:
        exit_code = job.poll()
        while exit_code is None:
            sleep(0.05)
            exit_code = job.poll()
    if exit_code == 0:
        return read_json(folder.path / result)
    if failure := real_failure(folder):  # the folder, and with it the log that this names, is about to go
        kind = Refused if failure.exit_code == Refused.exit_code else RunFailed
        raise kind(failure.message.partition("\n  Its log:")[0])
    raise RunFailed(f"The ranks ended with code {exit_code}. `trainyard doctor` checks this machine.")


def strict(value: Any) -> Any:
    """Replaces the numbers that JSON does not have."""
    if isinstance(value, dict):
        return {name: strict(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(strict, value))
    return None if isinstance(value, float) and value - value != 0 else value
