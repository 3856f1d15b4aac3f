import shutil
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trainyard.cli import check
from trainyard.cli.evaluated_run import as_trained, from_here, keys_of_run, other_files, start_of
from trainyard.cli.export import find_run
from trainyard.cli.options import add_config_options, make_checker, print_json
from trainyard.config.overrides import format_changes, merge_overrides, override_name
from trainyard.errors import Refused
from trainyard.launch.local_job import run_ranks, strict
from trainyard.launch.start import check_and_prepare
from trainyard.plan import Plan
from trainyard.resolver.render import finding_lines, uses_colour
from trainyard.resolver.report import Report
from trainyard.runs.checkpoints import MANIFEST, REFERENCE
from trainyard.runs.folder import RunFolder
from trainyard.runs.store.fetching import local_path
from trainyard.storage import write_json
from trainyard.units import format_table

JOB = "trainyard_plugins.training.held_out:job"
_NO_TRAINING: dict[str, Any] = {"run.dir": None, "train.patience": None, "train.profile_step": None}
_NO_TRAINING |= {"train.compile": False, "checkpoint.store": None, "train.branch_from": None}
_NO_TRAINING["rollout.server"] = None  # whose weights a run may be using


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("what", metavar="RUN-or-MODEL", help="a run's folder, store or checkpoint, or a model")
    add_config_options(parser)
    parser.add_argument("--best", action="store_true", help="the run's checkpoint with the lowest held-out loss")
    parser.add_argument("--base", action="store_true", help="the model that the run started from too, on the same data")


def run(arguments: Namespace) -> int:
    if "=" in arguments.what and not Path(arguments.what).exists():
        raise Refused("The first argument is a run or a model, as in `trainyard eval runs/chat`.")
    named = RunFolder(local_path(arguments.what))
    if not (named.plan.is_file() or (named.path / MANIFEST).is_file()):
        if arguments.best or arguments.base:
            raise Refused(f"{arguments.what} is not a run folder. Name one, or leave out --best and --base.")
        return _evaluate(arguments, _of_model(arguments), None)
    plan, checkpoint = find_run(arguments.what, arguments.best)
    folders = (checkpoint.parent.parent, *arguments.config_dir)
    arguments.config_dir = [str(Path(folder).absolute()) for folder in folders]
    arguments.overrides = list(map(from_here, arguments.overrides))
    with plan.in_working_dir():
        return _evaluate(arguments, keys_of_run(plan, arguments.overrides), (plan, checkpoint))


def _has_scores(report: Report) -> bool:
    survey = report.draft and report.draft.facts.survey
    return not survey or bool(survey.holds_classifier)


def _of_model(arguments: Namespace) -> dict[str, Any]:
    changes: dict[str, Any] = {"model": "hf", "model.path": arguments.what}
    names = list(map(override_name, arguments.overrides))
    if not any(name.partition(".")[0] == "data" for name in names):
        raise Refused(f"{arguments.what} is not a run folder. For a model, name the data too: data=text data.path=FILE")
    if "model" not in names:  # new adapters change nothing, and with them no weight gets an optimizer's state
        changes["lora.rank"] = 1
    return changes


def _evaluate(arguments: Namespace, changes: dict[str, Any], of_run: tuple[Plan, Path] | None) -> int:
    typed, checkpoint = arguments.overrides, of_run and of_run[1]
    takes_all = bool(of_run and other_files(typed))
    if takes_all:
        arguments.overrides = [text for text in arguments.overrides if override_name(text) != "data.eval_path"]
    arguments.overrides = merge_overrides(format_changes(changes | _NO_TRAINING), arguments.overrides)
    if arguments.cfg:
        return check.run(arguments)
    report = check_and_prepare(make_checker(arguments, launching=True), arguments.overrides)
    if report.plan is None:
        check.show(report, arguments)
        return 2
    if report.plan.config.cluster.kind != "local":
        raise Refused("`trainyard eval` runs on this machine. Leave out the cluster.")
    plan = as_trained(of_run[0], report.plan, typed) if of_run else report.plan
    if not of_run and plan.config.task.has_score_head and not _has_scores(report):
        raise Refused(f"{arguments.what} has no score layer, so its rewards would be random. Name a reward model.")
    about_data = [finding for finding in report.warnings if finding.keys and finding.keys[0].startswith("data.")]
    for finding in about_data:
        if finding.rule != "enough-data":
            print(*finding_lines(finding, uses_colour(sys.stderr)), sep="\n", file=sys.stderr)
    start = start_of(of_run[0], plan) if of_run and arguments.base else None
    metrics = _metrics(plan, checkpoint, checkpoint, takes_all)
    base = _metrics(*start, checkpoint, takes_all) if start else None
    if arguments.json:
        print_json({"ok": True, **strict(metrics), **({"base": strict(base)} if base else {})})
        return 0
    columns = {"base": base, "trained": metrics} if base else {"": metrics}
    names = [name for name in metrics if name != "samples" and (name != "step" or checkpoint)]
    rows = [[name.ljust(21), *(f"{one[name]:.6g}" for one in columns.values())] for name in names]
    print(*format_table([["", *columns], *rows] if base else rows), sep="\n")
    for number in range(len(metrics.get("samples", ()))):
        for title, one in columns.items():
            print(f"{title:8}{one['samples'][number]['prompt']!r} -> {one['samples'][number]['answer']!r}".lstrip())
    return 0


def _metrics(plan: Plan, checkpoint: Path | None, of_run: Path | None, takes_all: bool) -> dict[str, Any]:
    """Without a checkpoint it evaluates the starting weights. `of_run` is any checkpoint of the run."""
    with TemporaryDirectory(prefix="trainyard-eval-") as scratch:
        folder = RunFolder(scratch)
        write_json(folder.path / "asked.json", {"checkpoint": checkpoint and str(checkpoint), "takes_all": takes_all})
        if of_run and (of_run.parent.parent / REFERENCE).is_file():
            shutil.copyfile(of_run.parent.parent / REFERENCE, folder.path / REFERENCE)
        metrics = run_ranks(JOB, plan, folder, "result.json")
    metrics.pop("version", None)
    return metrics
