import glob
import shutil
import sys
from argparse import ArgumentParser, Namespace
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trainyard.cli import check
from trainyard.cli.export import find_run
from trainyard.cli.local_job import run_ranks, strict
from trainyard.cli.options import add_config_options, make_checker, print_json, run_folder
from trainyard.config.overrides import format_changes, format_value, merge_overrides, override_name, parse_text_override
from trainyard.config.schema import KEYS
from trainyard.errors import Refused
from trainyard.launch.start import check_and_prepare
from trainyard.plan import Plan
from trainyard.plan.migration import FIXED_DEFAULTS
from trainyard.plan.trainable import has_frozen_weights
from trainyard.resolver.render import finding_lines, uses_colour
from trainyard.resolver.report import Report
from trainyard.runs.basis import Basis, Named, Part, other_model
from trainyard.runs.checkpoints import MANIFEST, REFERENCE
from trainyard.runs.folder import RunFolder
from trainyard.runs.starts import kept_starts
from trainyard.storage import read_json, write_json

JOB = "trainyard_plugins.training.held_out:job"
_NO_TRAINING: dict[str, Any] = {"run.dir": None, "train.patience": None, "train.profile_step": None}
_NO_TRAINING |= {"train.compile": False}
_HELD_OUT_KEYS = ("data.eval_path", "data.eval_split")
_PATH_KEYS = ("data.path", "data.eval_path", "data.dataset", "data.tokenizer", "data.chat_template", "model.path")
_OF_THE_TRAINING_DATA = ("dataset", "subset", "revision", "split", "eval_split", "weights", "max_records", "keep_tail")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "what", type=run_folder, metavar="RUN-or-MODEL", help="a run folder or checkpoint, or a model as in model.path"
    )
    add_config_options(parser)
    parser.add_argument("--best", action="store_true", help="the run's checkpoint with the lowest held-out loss")


def run(arguments: Namespace) -> int:
    if "=" in arguments.what and not Path(arguments.what).exists():
        raise Refused("The first argument is a run or a model, as in `trainyard eval runs/chat`.")
    named = RunFolder(arguments.what)
    if not (named.plan.is_file() or (named.path / MANIFEST).is_file()):
        if arguments.best:
            raise Refused(f"{arguments.what} is not a run folder. Name one, or leave out --best.")
        return _evaluate(arguments, _of_model(arguments), None)
    plan, checkpoint = find_run(arguments.what, arguments.best)
    folders = (checkpoint.parent.parent, *arguments.config_dir)
    arguments.config_dir = [str(Path(folder).absolute()) for folder in folders]
    arguments.overrides = list(map(_from_here, arguments.overrides))
    with chdir(plan.working_dir if Path(plan.working_dir).is_dir() else "."):  # where the run's own paths start
        return _evaluate(arguments, _of_run(plan, arguments), (plan, checkpoint))


def _from_here(text: str) -> str:
    """Makes a path that was typed now hold in the run's working directory."""
    if override_name(text) not in _PATH_KEYS or not (value := parse_text_override(text).value()):
        return text
    paths = [str(path) for path in (value if isinstance(value, list) else [value])]
    found = [str(Path(path).absolute()) if glob.glob(path) or Path(path).exists() else path for path in paths]  # noqa: PTH207
    return (
        text
        if found == paths
        else format_changes({override_name(text): found if isinstance(value, list) else found[0]})[0]
    )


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


def _of_run(plan: Plan, arguments: Namespace) -> dict[str, Any]:
    """A run from a cluster is evaluated on this machine's devices, with each holding whole layers."""
    changes: dict[str, Any] = {"train.epochs": None, "train.steps": plan.steps}
    # An older run's config.yaml lacks these.
    changes |= {name: plan.config[name] for name in FIXED_DEFAULTS if plan.config.has_effect(name)}
    changes |= _from_the_basis(plan)
    changes |= {f"~{name}": None for name in _of_its_launch(plan)}
    if plan.data and plan.data.revision:
        changes["data.revision"] = plan.data.revision
    typed = {override_name(text): text for text in arguments.overrides}
    if not typed.keys().isdisjoint(_HELD_OUT_KEYS):
        changes |= {"data.eval_fraction": 0, "data.eval_path": None} | (
            {"data.eval_split": None} if plan.config.data.dataset else {}
        )
        if "data.seq_len" in plan.chosen and plan.config.data.has_messages:
            changes["data.seq_len"] = None  # its records may be longer
    if _names_files(arguments):  # they stand in for the training data, which need not be here
        changes |= {f"~data.{name}": None for name in _OF_THE_TRAINING_DATA}
        changes = {name: value for name, value in changes.items() if f"~{name}" not in changes}
        changes["data.path"] = parse_text_override(typed["data.eval_path"]).value()
    if plan.config.cluster.kind != "local":
        layout = [name for name in KEYS if name.startswith(("cluster.", "parallel.")) and plan.config.has_effect(name)]
        changes |= {f"~{name}": None for name in layout}
        changes |= {
            "sharding.group_size": None,
            "batch.accumulation": None,
            "batch.global_size": plan.batch.global_size,
        }
    return changes


def _names_files(arguments: Namespace) -> bool:
    typed = {override_name(text): text for text in arguments.overrides if not text.startswith("~")}
    return "data.path" not in typed and bool(parse_text_override(typed.get("data.eval_path", "x=null")).value())


def _of_its_launch(plan: Plan) -> list[str]:
    """Returns the keys whose variables only the run's launch needed."""
    stored = read_json(RunFolder(plan.config.run.dir or "").plan)["references"]
    return [name for name in stored if name not in plan.references and name != "run.dir"]


def _from_the_basis(plan: Plan) -> dict[str, Any]:
    """Returns the keys that lead to the run's own copies, of what has changed or may have been pruned."""
    config, basis, named = plan.config, Basis(plan.config.run.dir or ""), Named.of(plan.config)
    keys: dict[Part, str] = {"tokenizer": "data.tokenizer", "template": "data.chat_template"}
    changes: dict[str, Any] = {
        key: basis.trusted(part, named) for part, key in keys.items() if basis.change(part, named)
    }
    if starts := kept_starts(basis.run.path):
        changes["train.init_from"] = str(starts[0])
    elif not (has_frozen_weights(config) or config.task.needs_reference or config.model.is_custom):
        changes["train.init_from"] = None
    return changes


def _refuse_changes(trained: Plan, now: Plan, arguments: Namespace) -> None:
    if change := Basis(trained.config.run.dir or "").model_change(Named.of(now.config)):
        raise Refused(other_model(change))
    data, was, found = trained.config.data, trained.data, now.data
    if not (was and found and data.holds_out) or any(
        override_name(text).startswith("data") for text in arguments.overrides
    ):
        return
    if was.held_out_digest:
        is_same = found.held_out_digest == was.held_out_digest
    else:
        is_same = found.digest == was.digest or not data.eval_fraction
    if not is_same:
        key = "data.eval_path" if data.eval_paths else "data.dataset" if data.dataset else "data.path"
        raise Refused(
            f"The held-out data is not the run's, so it may have been trained on: {format_value(trained.config[key])} "
            f"in {key} has changed. Put it back or, to evaluate on other data, name that in data.eval_path."
        )


def _evaluate(arguments: Namespace, changes: dict[str, Any], of_run: tuple[Plan, Path] | None) -> int:
    typed, checkpoint = Namespace(**vars(arguments)), of_run and of_run[1]
    takes_all = bool(of_run) and _names_files(arguments)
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
    if of_run:
        _refuse_changes(of_run[0], report.plan, typed)
    elif report.plan.config.task.is_reward and not _has_scores(report):
        raise Refused(f"{arguments.what} has no score layer, so its rewards would be random. Name a reward model.")
    about_data = [finding for finding in report.warnings if finding.keys and finding.keys[0].startswith("data.")]
    for finding in about_data:
        if finding.rule != "enough-data":
            print(*finding_lines(finding, uses_colour(sys.stderr)), sep="\n", file=sys.stderr)
    with TemporaryDirectory(prefix="trainyard-eval-") as scratch:
        folder = RunFolder(scratch)
        write_json(folder.path / "asked.json", {"checkpoint": checkpoint and str(checkpoint), "takes_all": takes_all})
        if checkpoint and (checkpoint.parent.parent / REFERENCE).is_file():
            shutil.copyfile(checkpoint.parent.parent / REFERENCE, folder.path / REFERENCE)
        metrics = run_ranks(JOB, report.plan, folder, "result.json")
    metrics.pop("version", None)
    if arguments.json:
        print_json({"ok": True, **strict(metrics)})
        return 0
    samples = metrics.pop("samples", [])
    print(*(f"{name:22} {value:.6g}" for name, value in metrics.items() if name != "step" or checkpoint), sep="\n")
    for sample in samples:
        print(f"{sample['prompt']!r} -> {sample['answer']!r}")
    return 0
