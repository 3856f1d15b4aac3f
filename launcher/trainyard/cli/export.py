from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from importlib import import_module
from pathlib import Path

from trainyard.cli.options import add_json_option, print_json
from trainyard.config.overrides import format_value
from trainyard.config.schema import changed_config
from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.runs.checkpoints import MANIFEST, best_checkpoint, find_checkpoint, list_checkpoints
from trainyard.runs.completion import is_out_of_patience
from trainyard.runs.folder import RunFolder
from trainyard.runs.store.fetching import local_path
from trainyard.storage import is_url
from trainyard.versions import install_command, installed

_OF_THE_MODEL = ("model.", "lora.", "data.tokenizer", "data.added_tokens", "train.init_from")
_MAY_DIFFER = ("model.dropout", "model.aux_loss_weight", "model.balancing_loss", "lora.dropout")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run's folder or store, or one of its checkpoints")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--best", action="store_true", help="the checkpoint with the lowest held-out loss")
    which.add_argument("--last", action="store_true", help="the newest one, also of a run that train.patience ended")
    which.add_argument(
        "--average", type=int, metavar="N", help="the mean of N checkpoints, up to the newest or the named"
    )
    parser.add_argument(
        "--average-with", nargs="+", default=[], metavar="RUN", help="other runs or checkpoints to average in"
    )
    parser.add_argument("--adapter", action="store_true", help="LoRA adapters alone, not merged into the model")
    parser.add_argument(
        "--dtype", choices=["fp32", "bf16", "fp16"], help="default: that of the pretrained weights, else fp32"
    )
    parser.add_argument("--shard-gb", type=float, default=5.0, metavar="GB", help="the size of each file; default: 5")
    parser.add_argument("--model-path", metavar="FOLDER", help="where the files of the run's model.path are now")
    parser.add_argument("--push", metavar="OWNER/NAME", help="upload it to this model on the hub, which is private")
    parser.add_argument("--public", action="store_true", help="with --push: let everyone see it")
    add_json_option(parser)


def run(arguments: Namespace) -> int:
    if not 0 < arguments.shard_gb < 1e6:
        raise Refused(f"--shard-gb is a size above 0, not {arguments.shard_gb:g}.")
    if arguments.public and not arguments.push:
        raise Refused("--public is for an upload. Add --push OWNER/NAME, or leave it out.")
    if is_url(arguments.out):
        raise Refused(f"{arguments.out} is a URL, and export writes a folder. Name one, and then copy it there.")
    try:
        out = Path(arguments.out).expanduser().absolute()
        plan, checkpoint = find_run(arguments.run, arguments.best)
        named = RunFolder(local_path(arguments.run))
        takes_best = not (arguments.last or arguments.average)
        stopped_early = takes_best and is_out_of_patience(named, plan) and best_checkpoint(named.checkpoints)
        checkpoint = stopped_early.resolve() if stopped_early else checkpoint
        saved = [*_up_to(checkpoint, arguments.average), *(_of_same_model(plan, one) for one in arguments.average_with)]
        if out.exists() and (not out.is_dir() or any(out.iterdir())):
            raise Refused(f"{out} exists, and export overwrites nothing. Name a new or empty folder.")
    except (OSError, RuntimeError) as error:
        raise Refused(f"RUN or OUT cannot be opened: {error}.") from error
    if arguments.model_path:
        plan = _with_model_at(plan, arguments.model_path)
    if arguments.adapter and not plan.config.lora.rank:
        raise Refused(f"{arguments.run} was trained without LoRA, so it has no adapters. Leave out --adapter.")
    if len(set(saved)) < len(saved):
        raise Refused(f"{max(saved, key=saved.count)} is named twice, and would count double. Name it once.")
    if arguments.adapter and len(saved) > 1:
        raise Refused("The mean of adapters is not the mean of what they learned. Leave out --adapter, to merge them.")
    if (arguments.push or not plan.config.model.is_custom) and not installed("transformers"):
        raise Refused(f"export needs transformers. Run: {install_command('hf')}")
    pushing = import_module("trainyard_plugins.export.pushing") if arguments.push else None
    repository = pushing.open_repository(arguments.push, arguments.public) if pushing else None
    exporter = import_module("trainyard_plugins.export.exporter")
    shard_bytes = int(arguments.shard_gb * 1e9)
    done = exporter.export(plan, saved, out, arguments.dtype, arguments.adapter, shard_bytes)
    address = pushing.push(out, repository, done.step) if pushing else None
    if arguments.json:
        print_json({"ok": True, "dir": str(out), **asdict(done), "url": address})
    else:
        what = f"the mean of steps {', '.join(map(str, sorted(done.steps)))}" if saved[1:] else f"step {done.step}"
        print(f"Wrote {what} to {arguments.out}: {done.parameters:,} parameters in {done.dtype}.")
        if stopped_early:
            print("That step has the lowest held-out loss, and train.patience ended the run. --last takes the newest.")
        print(f"Load it with: {done.load_with}")
        if address:
            print(f"Uploaded it to {address}, {'in public' if arguments.public else 'in private'}.")
        for remark in done.remarks:
            print(f"note: {remark}")
    return 0


def _up_to(checkpoint: Path, count: int | None) -> list[Path]:
    """Returns it first, and then those before it."""
    if count is None:
        return [checkpoint]
    saved = [one.path.resolve() for one in list_checkpoints(checkpoint.parent)]
    saved = saved[saved.index(checkpoint) :: -1] if checkpoint in saved else [checkpoint]
    if not 1 <= count <= len(saved):
        raise Refused(
            f"--average {count}: the run has {len(saved)} checkpoint(s) up to {checkpoint.name}. Name at most that "
            "many. checkpoint.keep says how many a run keeps."
        )
    return saved[:count]


def _of_same_model(plan: Plan, name: str) -> Path:
    """Runs that began from other weights have their features in other places, and their mean has learned nothing."""
    other, checkpoint = find_run(name, best=False)
    starts_by_seed = not (
        plan.config.train.init_from or (plan.config.model.repository and plan.config.model.pretrained)
    )
    for key in sorted(plan.learning.keys() & other.learning.keys() - set(_MAY_DIFFER)):
        matters = key.startswith(_OF_THE_MODEL) or (key == "train.seed" and starts_by_seed)
        if matters and plan.learning[key] != other.learning[key]:
            raise Refused(
                f"{name} has {key}={format_value(other.learning[key])}, and not {format_value(plan.learning[key])}. "
                "Only runs of one model that began from the same weights can be averaged."
            )
    return checkpoint


def _with_model_at(plan: Plan, path: str) -> Plan:
    if not plan.config.model.repository or plan.config.model.revision:
        raise Refused("The run's model is not from a folder. Leave out --model-path.")
    if not Path(path).is_dir():
        raise Refused(f"--model-path {path}: there is no such folder.")
    return replace(plan, config=changed_config(plan.config, {"model.path": str(Path(path).absolute())}))


def find_run(name: str, best: bool) -> tuple[Plan, Path]:
    named = local_path(name)
    is_checkpoint = (named / MANIFEST).is_file()
    folder = RunFolder(named.parent.parent if is_checkpoint else named)
    if not folder.plan.is_file():
        raise Refused(f"There is no {folder.plan}. Name a run folder, or a checkpoint inside one.")
    if best and is_checkpoint:
        raise Refused(f"{name} is one checkpoint. Name the run folder, or leave out --best.")
    checkpoint = best_checkpoint(folder.checkpoints) if best else find_checkpoint(named)
    if checkpoint is None:
        raise Refused(f"{name} has no best checkpoint, which takes held-out data to find. Leave out --best.")
    plan = Plan.load(folder.plan, to_launch=False)
    plan = replace(plan, config=changed_config(plan.config, {"run.dir": str(folder.path)}))  # it may have moved
    return plan, checkpoint.resolve()
