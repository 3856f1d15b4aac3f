"""From overrides to a finished run: check, prepare the data, fill the run folder, supervise."""

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TextIO

import yaml

from trainyard.config.overrides import format_changes, merge_overrides
from trainyard.config.settings import nest
from trainyard.errors import Refused
from trainyard.registry import load_plugin
from trainyard.resolver.checker import Checker
from trainyard.resolver.plan import Plan
from trainyard.resolver.report import Report
from trainyard.runs.folder import DEFAULT_PARENT, RunFolder, RunResult, unique_name
from trainyard.runs.lock import FolderLock
from trainyard.runs.supervisor import supervise
from trainyard.storage import write_atomically


def check_and_prepare(checker: Checker, overrides: Sequence[str]) -> Report:
    """Tokenises before any rank exists, so that no collective can time out on it, and checks again."""
    report = checker.check(overrides)
    if report.ok and report.draft and report.draft.facts.data.cache_folder and not report.draft.facts.data.prepared:
        draft = report.draft
        load_plugin("datasets", draft.config.data.kind).prepare(draft.config, draft.facts.data)
        checker.forget_facts()
        report = checker.check(overrides)
        if report.plan and report.plan.data is None:
            raise Refused("The data changed while it was being prepared. Run again when it is complete.")
    return report


def with_run_folder(plan: Plan) -> Plan:
    """The folder is fixed in the Plan, so that a job that is started again finds it."""
    directory = plan.config.run.dir or str(Path(DEFAULT_PARENT, unique_name()))
    return replace(plan, config=replace(plan.config, run=replace(plan.config.run, dir=directory)))


def write_plan(plan: Plan, folder: RunFolder) -> None:
    folder.logs.mkdir(parents=True, exist_ok=True)
    effective = {name: value for name, value in plan.stored_config().items() if plan.config.has_effect(name)}
    text = yaml.safe_dump(nest(effective), sort_keys=False, allow_unicode=True)
    plan.save(folder.plan)
    write_atomically(folder.config, f"# The resolved config, format 1. The workers obey plan.json.\n{text}")


def launch(report: Report, command: Sequence[str], stream: TextIO) -> RunResult:
    assert report.plan is not None
    plan = with_run_folder(report.plan)
    folder = RunFolder(plan.config.run.dir or "")
    cluster = load_plugin("clusters", plan.config.cluster.kind)()
    try:
        with FolderLock(folder.lock) as lock:
            write_plan(plan, folder)
            print(f"{'run':10} {plan.config.run.dir}\n", file=stream, flush=True)
            result = supervise(plan, folder, cluster, lock, stream)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Refused(f"{error.filename or folder.path}: {error.strerror}. Free space, or change run.dir.") from error
    if result.state == "stopped":
        named = [] if report.plan.config.run.dir else format_changes({"run.dir": plan.config.run.dir})
        again = shlex.join([*command, *merge_overrides(report.overrides, named)])
        print(f"Stopped at step {result.step}. To go on:\n\n  {again}", file=stream, flush=True)
    elif result.state == "finished":
        loss = "" if result.loss is None else f" with loss {result.loss:.4f}"
        print(f"Finished step {result.step}{loss}. The run is in {plan.config.run.dir}", file=stream, flush=True)
    return result
