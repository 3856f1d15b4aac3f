"""Sends a sweep's points to a scheduler as job arrays."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainyard.clusters.scheduler import Scheduler
from trainyard.config.sections.cluster import LEAST_SAVE_AHEAD_SECONDS
from trainyard.errors import Refused
from trainyard.launch.start import queue_in_folder
from trainyard.plan import Plan
from trainyard.runs.folder import QueuedJob
from trainyard.runs.lock import FolderLock
from trainyard.storage import write_atomically
from trainyard.sweeps.folder import SweepFolder

DEFAULT_CONCURRENCY = 8


def request_of(scheduler: Scheduler, plan: Plan) -> str:
    """Returns what is submitted, less its estimates. Points that differ only in those can share an array."""
    return scheduler.describe(replace(plan, node_memory_gib=None, save_ahead_seconds=LEAST_SAVE_AHEAD_SECONDS))


def with_room_for(plan: Plan, others: Sequence[Plan]) -> Plan:
    """Returns the Plan with as much memory and time to save as any of the others needs."""
    plans = [plan, *others]
    return replace(
        plan,
        node_memory_gib=max(other.node_memory_gib or 0 for other in plans) or None,
        save_ahead_seconds=max(other.save_ahead_seconds for other in plans),
    )


def submit_points(
    scheduler: Scheduler, folder: SweepFolder, plans: Mapping[str, Plan], concurrency: int | None
) -> list[str]:
    """Returns the arrays' ids. A trial that has no values yet brings a stand-in Plan, which its job replaces.

    Points that ask for the same share an array. Each array waits for the one before, so that the limit holds.
    """
    by_script, longest = defaultdict(list), scheduler.longest_array()
    for name, plan in plans.items():
        by_script[request_of(scheduler, plan)].append(name)
    plans = dict(plans)
    for names in by_script.values():
        largest = with_room_for(plans[names[0]], [plans[name] for name in names])
        for name in names:
            plans[name] = with_room_for(plans[name], [largest])
            run = folder.point(name)
            with FolderLock(run.lock):
                queue_in_folder(plans[name], run)
                write_atomically(run.batch_script, scheduler.describe(plans[name], shown=True))
    batches = [names[at : at + longest] for names in by_script.values() for at in range(0, len(names), longest)]
    arrays: list[str] = []
    try:
        for names in batches:
            plan, after = plans[names[0]], arrays[-1] if arrays else None
            kind = plan.config.cluster.kind
            array, jobs = scheduler.submit_array(
                plan, folder.path, folder.job_log(kind), names, concurrency or DEFAULT_CONCURRENCY, after
            )
            arrays.append(array)
            for name, job in zip(names, jobs, strict=True):
                folder.point(name).write_job(QueuedJob(kind, job))
    except Refused:
        scheduler.cancel(arrays)
        for name in plans:
            folder.point(name).write_status("prepared")
        raise
    return arrays
