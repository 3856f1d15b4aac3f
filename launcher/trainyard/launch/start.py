"""From overrides to a finished run: check, prepare the data, fill the run folder, supervise or submit."""

import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import yaml

from trainyard.clusters import load_cluster
from trainyard.clusters.scheduler import scheduler_for
from trainyard.clusters.torchrun import torchrun_command
from trainyard.config.overrides import format_changes, merge_overrides
from trainyard.config.schema import CHOSEN_LAYOUT_KEYS
from trainyard.config.settings import nest
from trainyard.errors import Refused
from trainyard.launch.display import Display
from trainyard.launch.fetching import fetch_model, fetch_tokenizer
from trainyard.launch.output import best_effort
from trainyard.launch.queueing import follow, print_how_to_follow, submit_run
from trainyard.launch.remote import follow_run, submit_job
from trainyard.launch.status import refuse_if_queued
from trainyard.launch.supervisor import supervise
from trainyard.plan import Plan
from trainyard.registry import load_plugin
from trainyard.resolver.checker import Checker
from trainyard.resolver.choices.sequences import awaits_lengths
from trainyard.resolver.draft import Draft
from trainyard.resolver.remote import default_directory, is_remote, job_request
from trainyard.resolver.report import Report
from trainyard.runs.basis import keep_basis
from trainyard.runs.folder import DEFAULT_PARENT, UNDER_WAY, RunFolder, RunResult, holds_sweep, unique_name
from trainyard.runs.former_names import mark_if_new
from trainyard.runs.lock import FolderLock
from trainyard.runs.receipts import forget_receipt
from trainyard.runs.signals import on_stop_signals
from trainyard.runs.submitted import software
from trainyard.storage import write_atomically, write_json

# The number of rows decides the batch, and with that batch only a shorter sequence may fit.
MOST_PREPARATIONS = 4


def check_for_launch(checker: Checker, overrides: Sequence[str]) -> Report:
    """Checks and prepares. A remote job prepares for itself, on its volume."""
    report = checker.check(overrides)
    return report if report.draft and is_remote(report.draft) else _prepare(report, checker, overrides)


def check_and_prepare(checker: Checker, overrides: Sequence[str]) -> Report:
    """Downloads and tokenises before any rank exists, so that no collective can time out on it, and checks again."""
    return _prepare(checker.check(overrides), checker, overrides)


def _prepare(report: Report, checker: Checker, overrides: Sequence[str]) -> Report:
    if not (report.ok and report.draft):
        return report
    if unseen := report.draft.facts.cluster.unseen:
        raise Refused(f"The files of {', '.join(unseen)} are not here. Run this on a machine that mounts the volume.")
    fetch_tokenizer(report.draft)
    if _lacks_tokens(report):
        with _naming_changes(report.draft):
            report = _tokenise(report, checker, overrides)
    if report.ok and report.draft and report.draft.facts.launching:
        fetch_model(report.draft)
    return report


@contextmanager
def _naming_changes(draft: Draft) -> Iterator[None]:
    """What a run has read before fails now because of what has changed since."""
    try:
        yield
    except Refused as error:
        if not (draft.facts.run.saved_step and draft.facts.changes.of):
            raise
        raise Refused(f"{error}\nSince the run began: {'; '.join(draft.facts.changes.of.values())}.") from error


def _lacks_tokens(report: Report) -> bool:
    return bool(report.ok and report.draft and report.draft.facts.data.cache_folder and not report.draft.prepared)


def _tokenise(report: Report, checker: Checker, overrides: Sequence[str]) -> Report:
    """Measures the records first, if the length of a sequence is to be chosen by them."""

    def checked_again() -> Report:
        checker.forget_facts()
        return checker.check(overrides)

    assert report.draft
    first = report.draft
    corpus = load_plugin("datasets", first.config.data.kind)
    with corpus.measured(first.config, first.facts.data) if awaits_lengths(first) else nullcontext() as reading:
        if reading:
            report = checked_again()
        for _ in range(MOST_PREPARATIONS):
            if not (report.draft and _lacks_tokens(report)):
                return report
            if report.draft.facts.data.lengths_file != first.facts.data.lengths_file:  # named by the files' stamps
                break
            corpus.prepare(report.draft.config, report.draft.facts.data, reading)
            report, reading = checked_again(), None
    raise Refused("The data changed while it was being prepared. Run again when it is complete.")


def with_run_folder(plan: Plan, on_volume: bool = False) -> Plan:
    """Fixes the folder in the Plan, so that a job that is started again finds it."""
    name = unique_name()
    new = default_directory(plan.config, DEFAULT_PARENT, name) if on_volume else str(Path(DEFAULT_PARENT, name))
    directory = plan.config.run.dir or new
    return replace(plan, config=replace(plan.config, run=replace(plan.config.run, dir=directory)))


def write_plan(plan: Plan, folder: RunFolder) -> None:
    folder.logs.mkdir(parents=True, exist_ok=True)
    mark_if_new(folder.path)
    effective = {name: value for name, value in plan.stored_config().items() if plan.config.has_effect(name)}
    effective = {name: value for name, value in effective.items() if not name.startswith("sweep.")}
    for name in plan.chosen.keys() & set(CHOSEN_LAYOUT_KEYS):  # on another machine they are chosen again
        effective.pop(name, None)
    text = yaml.safe_dump(nest(effective), sort_keys=False, allow_unicode=True)
    plan.save(folder.plan)
    if plan.keeps_result:
        keep_basis(plan, folder)
    write_atomically(folder.config, f"# The resolved config, format 1. The workers obey plan.json.\n{text}")
    if plan.config.cluster.kind == "local":
        folder.submitted.unlink(missing_ok=True)
    else:
        write_json(folder.submitted, software(plan))


def forget_earlier_launch(folder: RunFolder) -> None:
    for path in (folder.cancel_request, folder.stop_request, folder.job, folder.batch_script, folder.start):
        path.unlink(missing_ok=True)


@contextmanager
def disk_errors_refused(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refused(f"{error.filename or path}: {error.strerror}. Free space, or change run.dir.") from error


def refuse_a_sweeps_folder(folder: RunFolder) -> None:
    if holds_sweep(folder.path):
        raise Refused(f"{folder.path} holds a sweep. Go on with `trainyard sweep`, or name another run.dir.")


def launch(
    report: Report, command: Sequence[str], stream: TextIO, wait: bool = True, checker: Checker | None = None
) -> RunResult:
    """Starts the run, and prints how it ended. Without `wait`, a run that goes to a queue is left there.

    A remote job needs the `checker` that made the report, as it carries the config files that were read.
    """
    assert report.plan and report.draft
    plan, stream = with_run_folder(report.plan, is_remote(report.draft)), best_effort(stream)
    folder = RunFolder(plan.config.run.dir or "")
    refuse_a_sweeps_folder(folder)
    if report.draft.was_set("sweep"):
        print("warning: the keys under sweep have no effect on one run. `trainyard sweep` reads them.", file=stream)
    if is_remote(report.draft):
        if checker is None:  # a job makes its own Plan, so it cannot run one that the caller has changed
            raise Refused("This command cannot submit to Kubernetes. Run it inside a pod, with cluster=local.")
        request = job_request(report.draft, str(folder.path))
        print(f"{'run':10} {plan.config.run.dir}\n", file=stream, flush=True)
        job = submit_job(request, checker, [report.draft], report.overrides, False, stream)
        result = follow_run(job, wait, stream)
    else:
        result = _launch_in_folder(plan, folder, stream, wait)
    _print_ending(result, report, plan, command, stream)
    return result


def _launch_in_folder(plan: Plan, folder: RunFolder, stream: TextIO, wait: bool) -> RunResult:
    signals: list[int] = []
    with disk_errors_refused(folder.path):
        refuse_if_queued(folder)
        result = _start(plan, folder, stream, signals)
        if result.job and wait:
            with on_stop_signals(signals.append), Display(folder, plan.steps, stream, since=0) as display:
                result = follow(folder, display, signals)
    return result


def _start(plan: Plan, folder: RunFolder, stream: TextIO, signals: list[int]) -> RunResult:
    kind, is_new = plan.config.cluster.kind, not folder.path.exists()
    scheduler = scheduler_for(plan)
    cluster = None if kind == "torchrun" or scheduler else load_cluster(plan)
    with FolderLock(folder.lock) as lock, on_stop_signals(signals.append):
        refuse_if_queued(folder)  # one that was submitted while this launch waited for the lock
        forget_earlier_launch(folder)
        forget_receipt(folder.path)
        write_plan(plan, folder)
        print(f"{'run':10} {plan.config.run.dir}\n", file=stream, flush=True)
        if cluster:
            return supervise(plan, folder, cluster, lock, stream, signals)
        if not scheduler:  # torchrun, which the user starts
            return RunResult(dir=folder.path, state=folder.write_status("prepared"))
        folder.events.unlink(missing_ok=True)  # whoever follows the job reads them from the top
        try:
            job = submit_run(scheduler, plan, folder)
        except Refused:
            if is_new:
                shutil.rmtree(folder.path, ignore_errors=True)
            raise
        print(f"Submitted {scheduler.name} job {job}.", file=stream, flush=True)
        return RunResult(dir=folder.path, state="queued", job=job)


def _print_ending(result: RunResult, report: Report, plan: Plan, command: Sequence[str], stream: TextIO) -> None:
    directory = plan.config.run.dir or ""
    if result.state == "stopped":
        named = [] if report.plan and report.plan.config.run.dir else format_changes({"run.dir": directory})
        again = shlex.join([*command, *merge_overrides(report.overrides, named)])
        print(f"Stopped at step {result.step}. To go on:\n\n  {again}", file=stream, flush=True)
    elif result.state == "finished":
        loss = "" if result.loss is None else f" with loss {result.loss:.4f}"
        print(f"Finished step {result.step}{loss}. The run is in {directory}", file=stream, flush=True)
    elif result.state == "prepared":
        torchrun = torchrun_command(plan, RunFolder(result.dir))
        print(f"The Plan is saved. Start this on each node:\n\n  {torchrun}", file=stream, flush=True)
    elif result.state in UNDER_WAY:
        print("It goes on without this command:\n", file=stream)
        print_how_to_follow(directory, stream)
