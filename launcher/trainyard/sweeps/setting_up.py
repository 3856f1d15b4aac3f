"""From a checked sweep to a folder that knows what is left to run."""

import shlex

from trainyard.clusters.scheduler import scheduler_for
from trainyard.config.overrides import override_name
from trainyard.errors import Refused
from trainyard.launch.start import fetch_model, fetch_tokenizer
from trainyard.launch.status import in_use, observe
from trainyard.migrations import axis_read_as_numbers
from trainyard.plan import Plan
from trainyard.resolver.checker import Checker
from trainyard.sweeps.arrays import request_of, with_room_for
from trainyard.sweeps.folder import SweepFolder, SweepRecord
from trainyard.sweeps.points import SweepCheck, plan_point
from trainyard.sweeps.search import import_optuna


def prepare(check: SweepCheck, checker: Checker, folder: SweepFolder, record: SweepRecord) -> Plan:
    """Refuses what cannot run, and downloads. Returns a Plan that can stand in for a trial not yet chosen."""
    corners = [checker.resolve(point.overrides) for point in check.to_run] if record.trials else []
    corner_plans = [corner.plan for corner in corners if corner.plan]
    _refuse_what_cannot_run(check, checker, folder, record, corner_plans)
    example = with_room_for(plan_point(checker, check.to_run[0], folder), corner_plans)
    for corner in corners:  # a trial may be planned on a node that has no network
        fetch_tokenizer(corner.draft)
        fetch_model(corner.draft)
    return example


def record_of(check: SweepCheck, checker: Checker) -> SweepRecord:
    settings, tree = check.settings, checker.composer.tree
    assert settings.metric and settings.goal
    typed = {override_name(text) for text in check.space.overrides}
    in_files = checker.composer.compose(check.to_run[0].overrides)[0].values.keys() - typed
    undo = []
    if any(name.startswith("sweep.") for name in in_files):
        undo.append("~sweep")
    if "run.dir" in in_files:
        undo.append("~run.dir")
    return SweepRecord(
        overrides=list(check.space.overrides),
        axes=[axis.text for axis in check.space.axes],
        undo=undo,
        config_dirs=[str(path) for path in tree.folders[:-1]],
        config_name=tree.primary,
        metric=settings.metric,
        goal=settings.goal,
        chooses=check.chooses,
        group_by=settings.group_keys,
        max_failures=settings.max_failures,
        trials=settings.trials,
        seed=settings.seed,
        points=[] if settings.trials else check.to_run,
    )


def _refuse_what_cannot_run(
    check: SweepCheck, checker: Checker, folder: SweepFolder, record: SweepRecord, corners: list[Plan]
) -> None:
    if foreign := folder.foreign_files():
        raise Refused(f"{folder.path} is not a sweep's folder: it holds {foreign[0]}. Name another in run.dir.")
    if checker.resolve(check.to_run[0].overrides).draft.config.cluster.kind == "torchrun":
        raise Refused("cluster=torchrun starts nothing, so it cannot run a sweep. Choose another cluster.")
    if not record.trials:
        return
    import_optuna()
    scheduler = scheduler_for(corners[0]) if corners else None
    if scheduler and len({request_of(scheduler, plan) for plan in corners}) > 1:
        raise Refused(
            f"A trial gets its values after {scheduler.name} has given it its nodes, "
            "so a search cannot vary what it asks for. "
            "Set cluster.nodes and cluster.procs_per_node to one value each."
        )
    earlier = folder.read() if folder.journal.exists() and folder.record.exists() else record
    if _searched(earlier, folder) != _searched(record, folder):
        raise Refused(
            f"{folder.path} holds a search for the {earlier.goal} of {earlier.metric} over "
            f"{shlex.join(earlier.axes)}. Go back to that, or name another folder in run.dir."
        )


def _searched(record: SweepRecord, folder: SweepFolder) -> tuple[list[str], str, str]:
    axes = map(axis_read_as_numbers, record.axes) if folder.reads_text_as_numbers else record.axes
    return sorted(axes), record.metric, record.goal


def refuse_if_in_use(folder: SweepFolder) -> None:
    if not folder.record.exists():
        return
    runs = folder.point_folders()
    for run, status in zip(runs, observe(runs), strict=True):
        job = run.read_job()
        if job and status.under_way:
            raise in_use(folder.path, job)
    if folder.has_workers():
        raise Refused(f"{folder.path} is in use by a job. Wait for it, or stop it with `trainyard cancel`.")
