"""What comes before a run starts: the check, the data's preparation, and the files of its folder."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import yaml

from trainyard.config.overrides import format_value
from trainyard.config.schema import CHOSEN_LAYOUT_KEYS
from trainyard.config.settings import nest
from trainyard.errors import Refused
from trainyard.host.downloads import download_model, download_tokenizer
from trainyard.host.hub import hub_cache
from trainyard.host.objects import ObjectStore, with_store_variables
from trainyard.migrations import REFUSED_SINCE
from trainyard.plan import Plan
from trainyard.plan.image_files import forget_if_images_changed
from trainyard.registry import load_plugin
from trainyard.resolver.checker import Checker
from trainyard.resolver.choices.sequences import awaits_lengths
from trainyard.resolver.draft import Draft
from trainyard.resolver.report import Report
from trainyard.resolver.submitter import is_remote
from trainyard.runs.basis import keep_basis
from trainyard.runs.branching import begin_branch
from trainyard.runs.cache_users import note_user
from trainyard.runs.folder import RunFolder, holds_sweep
from trainyard.runs.store.fetching import bring_up_to_date
from trainyard.runs.store.lease import Lease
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
    if report.draft.prepared and report.draft.prepared.images and forget_if_images_changed(report.draft.facts.data):
        checker.forget_facts()
        report = checker.check(overrides)
    if report.draft and _lacks_tokens(report):
        with _naming_changes(report.draft):
            report = _tokenise(report, checker, overrides)
    if report.ok and report.draft and report.draft.facts.launching:
        fetch_model(report.draft)
    return report


def fetch_model(draft: Draft) -> None:
    """Fills the cache that the ranks will read, which cluster.env may name."""
    model, found = draft.config.model, draft.facts.model
    cache = hub_cache({**os.environ, **draft.config.cluster.env})
    if model.repository and found and not found.folder:
        download_model(model.repository, cache, model.pretrained)
    for name, other in draft.facts.other_models.items():
        if not other.repository.folder:
            download_model(draft.config[name], cache)
            download_tokenizer(draft.config[name], cache)


def fetch_tokenizer(draft: Draft) -> None:
    """Leaves a failure for whatever loads the tokenizer to report, as prepared data trains without it."""
    if draft.facts.tokenizer and not draft.facts.tokenizer.folder:
        with suppress(Refused):
            download_tokenizer(draft.tokenizer, hub_cache(os.environ))


@contextmanager
def _naming_changes(draft: Draft) -> Iterator[None]:
    """What a run has read before fails now because of what has changed since."""
    try:
        yield
    except Refused as error:
        remarks, run = [], draft.facts.run
        if run.earlier_cache_name and draft.config.data.kind == "chat":
            remarks.append(REFUSED_SINCE.format(run=format_value(draft.config.run.dir)))
        if run.saved_step and draft.facts.changes.of:
            remarks.append(f"Since the run began: {'; '.join(draft.facts.changes.of.values())}.")
        raise Refused("\n".join([str(error), *remarks])) from error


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


def write_plan(plan: Plan, folder: RunFolder) -> None:
    folder.logs.mkdir(parents=True, exist_ok=True)
    effective = {name: value for name, value in plan.stored_config().items() if plan.config.has_effect(name)}
    effective = {name: value for name, value in effective.items() if not name.startswith("sweep.")}
    for name in plan.chosen.keys() & set(CHOSEN_LAYOUT_KEYS):  # on another machine they are chosen again
        effective.pop(name, None)
    text = yaml.safe_dump(nest(effective), sort_keys=False, allow_unicode=True)
    with with_store_variables(plan.config.cluster.env):
        store = plan.config.checkpoint.store
        if store:
            Lease(store, folder).refuse_if_held()
        plan.save(folder.plan)
        if store:
            bring_up_to_date(folder, ObjectStore(store), plan.run_id)
        if plan.keeps_result:
            if plan.data:
                note_user(Path(plan.data.folder), folder)
            begin_branch(plan, folder)
            keep_basis(plan, folder)
    write_atomically(folder.config, f"# The resolved config, format 1. The workers obey plan.json.\n{text}")
    if plan.config.cluster.kind == "local":
        folder.submitted.unlink(missing_ok=True)
    else:
        write_json(folder.submitted, software(plan))


def queue_in_folder(plan: Plan, folder: RunFolder) -> None:
    forget_earlier_launch(folder)
    write_plan(plan, folder)
    folder.write_status("queued")


def forget_earlier_launch(folder: RunFolder) -> None:
    for path in (
        folder.cancel_request,
        folder.stop_request,
        folder.job,
        folder.batch_script,
        folder.start,
        folder.stalls,
    ):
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
