import re
import shlex
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from trainyard.cli import check
from trainyard.cli.options import add_config_options, make_checker, print_json
from trainyard.config.overrides import override_name
from trainyard.errors import Refused
from trainyard.host.objects import with_store_variables
from trainyard.launch.start import check_and_prepare
from trainyard.plan import Plan
from trainyard.plan.data import describe_schema, read_prepared
from trainyard.resolver.render import finding_lines, uses_colour
from trainyard.runs.completions import read_completions
from trainyard.runs.folder import RunFolder
from trainyard.runs.skips import read_skips

PREVIEW = "trainyard_plugins.data.preview"
OWN_DATA = "Only the built-in kinds of data can be shown. Your own dataset is loaded by the workers."
_SIDES = ("rejected", "chosen")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # data must not steer the terminal


def configure(parser: ArgumentParser) -> None:
    add_config_options(parser)
    parser.add_argument(
        "--samples", type=int, metavar="N", help="how many samples to show (default: 2, or all of a step)"
    )
    parser.add_argument("--step", type=int, metavar="N", help="show what this step of the run learns from")
    parser.add_argument("--held-out", action="store_true", help="show samples of the held-out data")


def run(arguments: Namespace) -> int:
    if arguments.cfg:
        return check.run(arguments)
    if arguments.samples is not None and arguments.samples < 0:
        raise Refused("--samples must be 0 or more.")
    if arguments.step is not None and arguments.held_out:
        raise Refused("No step learns from held-out data. Leave out --step or --held-out.")
    stored = _stored_plan(arguments) if arguments.step is not None else None
    if stored:
        return _show_step(stored, arguments)
    report = check_and_prepare(make_checker(arguments), arguments.overrides)
    plan = report.plan
    if plan is None:
        check.show(report, arguments)
        return 2
    if plan.data is None:
        raise Refused(OWN_DATA)
    if arguments.held_out and not plan.data.held_out_samples:
        raise Refused("Nothing is held out. Set data.eval_path or data.eval_fraction.")
    if arguments.step is not None:
        return _show_step(plan, arguments)

    samples = 2 if arguments.samples is None else arguments.samples
    with with_store_variables(plan.config.cluster.env):
        shown = import_module(PREVIEW).preview(plan, samples, arguments.held_out)
    if arguments.json:
        print_json({"ok": True, "findings": [finding.to_json() for finding in report.findings], **shown})
        return 0
    colour = uses_colour(sys.stdout)
    lines = [line for sample in shown["preview"] for line in _sample_lines(sample, colour)]
    if lines:
        learns = "from its own answers to these" if plan.config.data.has_prompts else "to predict all but"
        lines[:0] = [f"The model learns {learns} {_masked('masked tokens', colour)}.", ""]
    lines += [line for finding in report.findings for line in finding_lines(finding, colour)]
    lines += [f"{name:10} {text}" for name, text in _count_rows(shown, plan)]
    _print(lines)
    return 0


def _print(lines: list[str]) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print("\n".join(lines).encode(encoding, "backslashreplace").decode(encoding))


def _stored_plan(arguments: Namespace) -> Plan | None:
    """A run that is named by run.dir alone speaks for itself, whatever has become of its files since."""
    if [override_name(text) for text in arguments.overrides] != ["run.dir"]:
        return None
    draft = make_checker(arguments).resolve(arguments.overrides).draft
    folder = RunFolder(draft.config.run.dir or "")
    if not folder.plan.is_file():
        raise Refused(f"There is no run in {draft.validated.shown('run.dir')}. Name a run folder in run.dir.")
    plan = Plan.load(folder.plan)
    if plan.data is None:
        raise Refused(OWN_DATA)
    if not read_prepared(Path(plan.data.folder)):
        again = shlex.join(["trainyard", "data", "--config-dir", str(folder.path), f"--step={arguments.step}"])
        raise Refused(f"The run's tokens are no longer in {plan.data.folder}. This prepares them again: {again}")
    return replace(plan, config=replace(plan.config, run=draft.config.run))


def _show_step(plan: Plan, arguments: Namespace) -> int:
    if not plan.course.first_step < arguments.step <= plan.steps:
        raise Refused(f"--step is from {plan.course.first_step + 1} to {plan.steps}, the run's last step.")
    if plan.config.data.has_prompts and plan.config.run.dir:
        groups = read_completions(RunFolder(plan.config.run.dir), arguments.step, plan.course.repeats)
        if groups is not None:
            return _show_completions(groups[: arguments.samples], arguments)
    skipped = read_skips(RunFolder(plan.config.run.dir), plan) if plan.config.run.dir else []
    with plan.in_working_dir(), with_store_variables(plan.config.cluster.env):
        shown = import_module(PREVIEW).preview_step(plan, arguments.step, skipped)
    shown |= {name: shown[name][: arguments.samples] for name in ("preview", "skipped")}
    if arguments.json:
        print_json({"ok": True, **shown})
        return 0
    colour = uses_colour(sys.stdout)
    lines = [f"Step {arguments.step} learns to predict all but {_masked('masked tokens', colour)}.", ""]
    lines += [line for sample in shown["preview"] for line in _sample_lines(sample, colour)]
    if shown["skipped"]:
        lines += ["These caused a spike at this step, and were skipped after a rollback:", ""]
        lines += [line for sample in shown["skipped"] for line in _sample_lines(sample, colour)]
    _print(lines)
    return 0


def _show_completions(groups: list[dict[str, Any]], arguments: Namespace) -> int:
    if arguments.json:
        print_json({"ok": True, "step": arguments.step, "groups": groups})
        return 0
    lines = []
    for group in groups:
        lines += [f"=== sample {group['sample']}, {group['place']}", group["prompt"]]
        for number, completion in enumerate(group["completions"], 1):
            facts = [f"{completion['tokens']} tokens", *["cut off"] * completion["cut_off"]]
            for name, value in completion["scores"].items():
                facts.append(f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}")
            lines += [f"--- completion {number}: {', '.join(facts)}", completion["text"]]
        lines.append("")
    _print(list(map(_harmless, lines)))
    return 0


def _harmless(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _masked(text: str, colour: bool) -> str:
    return f"\033[2;33m{text}\033[0m" if colour else f"[[{text}]]"


def _sample_lines(sample: dict[str, Any], colour: bool) -> Iterator[str]:
    name = sample.get("sample", sample["row"])
    for number, runs in enumerate(sample["documents"], 1):
        size, counted = sum(run["tokens"] for run in runs), sum(run["tokens"] * run["counted"] for run in runs)
        label = f"pair {(number + 1) // 2}, {_SIDES[number % 2]}" if sample.get("has_pairs") else f"document {number}"
        yield f"--- sample {name}, {label}: {size} tokens, {counted} counted"
        images = sample["images"][number - 1] if "images" in sample else []
        yield from (f"    image {place}: {_harmless(image)}" for place, image in enumerate(images, 1))
        texts = [(_harmless(run["text"]), run["counted"]) for run in runs]
        yield "".join(text if counted else _masked(text, colour) for text, counted in texts)
    if sample["padding"]:
        yield f"--- sample {name}, padding: {sample['padding']} tokens"
    yield ""


def _count_rows(shown: dict[str, Any], plan: Plan) -> Iterator[tuple[str, str]]:
    sources, train, held_out = shown["sources"], shown["train"], shown["held_out"]

    def total(name: str) -> int:
        return sum(source[name] for source in sources)

    for schema in shown["schemas"]:
        yield "fields", describe_schema(schema, with_file=len(shown["schemas"]) > 1)
    if shown["is_sampled"]:
        yield "shards", "read where they lie. Records and counted tokens are estimated from samples"
    yield "records", f"{total('records'):,} read, {total('skipped') + total('dropped'):,} with nothing to learn from"
    if total("split_off"):
        yield "split", f"{total('split_off'):,} more samples, for turns that the template rewrites"
    yield "truncated", f"{total('truncated'):,} records, losing {total('cut_tokens'):,} tokens"
    left_over = f"; {total('left_over_tokens'):,} left over at the end" if total("left_over_tokens") else ""
    if plan.config.data.has_prompts:
        yield "tokens", f"{train['tokens']:,} in {train['rows']:,} prompts"
    else:
        yield "tokens", f"{train['tokens']:,}, and {train['counted_tokens']:,} counted in the loss{left_over}"
        yield (
            "packing",
            f"{train['packing_efficiency']:.1%} of {train['rows']:,} sequences of {shown['seq_len']} tokens",
        )
    for number, source in enumerate(sources if len(sources) > 1 else (), 1):
        share, repeats = source["samples"] / shown["samples"], source["samples"] / source["rows"]
        yield f"source {number}", f"{share:.1%} of the samples: {source['rows']:,} sequences, each {repeats:.2f} times"
    if plan.data and plan.data.images:
        yield "images", f"{plan.data.images:,}"
    if held_out:
        yield "held out", f"{held_out['rows']:,} sequences, {held_out['counted_tokens']:,} counted tokens"
    if plan.data and plan.data.revision:
        yield "revision", plan.data.revision
    yield "epoch", f"{shown['samples']:,} samples, {shown['samples'] / plan.batch.global_size:,.1f} steps"
    yield "cache", plan.references.get("data.cache_dir") or shown["folder"]
