"""A report as text. It reads without colour, and ends with the next thing to type."""

import io
import os
import shlex
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TextIO

from trainyard.config.overrides import format_value
from trainyard.plan import Plan
from trainyard.plan.data import describe_schema, shown_schemas
from trainyard.redaction import redact
from trainyard.resolver.attention import attention_kernels
from trainyard.resolver.course import guessed_passes, passes_by_source
from trainyard.resolver.draft import Draft, Underivable
from trainyard.resolver.estimates.memory import Memory, device_memory, host_memory
from trainyard.resolver.estimates.room import device_room
from trainyard.resolver.estimates.run_time import describe_cost, describe_time, known_run_time
from trainyard.resolver.estimates.step_time import limit_of
from trainyard.resolver.estimates.traffic import bubble, traffic_bytes
from trainyard.resolver.estimates.workload import Workload
from trainyard.resolver.findings import ERROR, NOTE, WARNING, Finding
from trainyard.resolver.repair import SPELLING_RULES
from trainyard.resolver.report import Report, chosen_in_effect
from trainyard.units import format_amount, format_bytes, format_seconds, format_table

BAR_WIDTH, CHOSEN_WIDTH = 60, 100
_COLOURS = {ERROR: "1;31", WARNING: "1;33", NOTE: "1;36"}


def uses_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def report_text(report: Report, command: Sequence[str]) -> str:
    text = io.StringIO()
    print_report(report, command, text)
    return text.getvalue()


def finding_lines(finding: Finding, colour: bool = False) -> Iterator[str]:
    label = f"\033[{_COLOURS[finding.severity]}m{finding.severity}\033[0m" if colour else finding.severity
    yield f"{label}  {finding.rule}"
    yield f"  {finding.message}"
    rows = [
        (state.name, "unset" if state.value is None else format_value(state.value)[:60], state.origin)
        for state in finding.states
        if state.value is not None or state.origin != "default"
    ]
    yield from (f"    {line}" for line in format_table(rows))
    if finding.fix:
        yield f"  fix: {shlex.join(finding.fix)}"
    yield ""


def plan_rows(plan: Plan) -> list[tuple[str, str]]:
    config, degrees, batch = plan.config, plan.parallel, plan.batch
    precision, sharding = config.precision, config.sharding
    model = plan.references.get("model.path") or config.model.path or config.model.kind
    zero = [name for name in ("overlap", "offload_optimizer", "offload_param") if getattr(sharding, name)]
    formats = [name for name in ("tf32", "main_grad", "delay_scale") if getattr(precision, name)]
    formats = [name for name in formats if config.has_effect(f"precision.{name}")]
    if precision.fp8 != "none":
        formats.append(f"fp8 {precision.fp8}")
    level = "fp32" if precision.dtype == "fp32" else f"{precision.dtype} {precision.level}"
    stages = f", layers {'+'.join(map(str, plan.stage_layers))}" if degrees.pp > 1 and plan.stage_layers else ""
    context = f", cp {degrees.cp}" if degrees.cp > 1 else ""
    stream = " with split sequences" if config.parallel.splits_stream else ""
    groups = f" in {degrees.replicas} groups of {degrees.sharding}" if degrees.replicas > 1 else ""
    each = f"{config.data.seq_len} tokens each"
    if config.data.has_prompts:
        each = f"each a prompt with {config.rollout.samples} completion(s) of up to {config.rollout.max_tokens} tokens"
    return [
        ("model", model + (f", {plan.shape.parameters:,} parameters" if plan.shape else "")),
        (
            "ranks",
            f"{plan.world_size} on {plan.device}: "
            f"dp {degrees.dp}{context}, tp {degrees.tp}{stream}, pp {degrees.pp}, ep {degrees.ep}{stages}",
        ),
        ("sharding", ", ".join([f"ZeRO stage {sharding.stage}{groups}", *zero])),
        ("precision", ", ".join([level, *formats])),
        (
            "batch",
            f"{batch.global_size} = micro {batch.micro_size} x accumulation {batch.accumulation} x dp {degrees.dp}, "
            f"{each}",
        ),
        (
            "steps",
            f"{plan.steps} of {config.optimizer.kind}, {config.schedule.kind} schedule, warm-up {plan.warmup_steps}",
        ),
    ]


def length_rows(draft: Draft | None) -> list[tuple[str, str]]:
    if draft is None:
        return []
    parts, samples = [], "prompts" if draft.config.data.has_prompts else "sequences"
    if draft.samples:
        parts.append(f"{format_amount(draft.epochs)} epoch(s) of {draft.samples:,} {samples}")
    elif draft.config.train.epochs:
        parts.append(f"{draft.config.train.epochs:g} epoch(s) of data that is not read yet")
    with suppress(Underivable):
        parts.append(f"about {format_amount(draft.tokens)} tokens")
    rows = [("length", ", ".join(parts))] if parts else []
    if branch := draft.facts.run.branch:
        rows.append(("branch", f"from step {branch['step']:,} of {redact(branch['run'])}"))
    if draft.config.data.source_count > 1:
        with suppress(Underivable):
            rows += [("" if number else "sources", line) for number, line in enumerate(_source_lines(draft))]
    return rows


def _source_lines(draft: Draft) -> list[str]:
    data = draft.config.data
    if draft.prepared:
        passes, tokens = passes_by_source(draft), [rows * data.seq_len for rows, _ in draft.prepared.sources]
    else:
        passes, tokens = guessed_passes(draft)
    return [
        f"{number}: {redact(name)}, {'' if draft.prepared else 'by its size '}{format_amount(size)} tokens, "
        f"seen {format_amount(times)} times"
        for number, (name, size, times) in enumerate(zip(data.entries, tokens, passes, strict=True), 1)
    ]


def field_rows(draft: Draft | None) -> list[tuple[str, str]]:
    schemas = shown_schemas(draft.facts.data.counts) if draft else []
    return [("fields", describe_schema(schema, with_file=len(schemas) > 1)) for schema in schemas]


def chosen_rows(draft: Draft | None) -> list[tuple[str, str]]:
    """Gives a row to each reason, with the values that it explains."""
    if draft is None:
        return []
    by_reason: dict[str, list[str]] = {}
    for name, reason in chosen_in_effect(draft).items():
        if draft.config[name] is not None:
            by_reason.setdefault(reason, []).append(f"{name}={format_value(draft.config[name])}")
    lines = []
    for reason, values in by_reason.items():
        lines += textwrap.wrap(
            f"{' '.join(values)}: {reason}", CHOSEN_WIDTH, subsequent_indent="  ", break_on_hyphens=False
        )
    return [("" if number else "chosen", line) for number, line in enumerate(lines)]


def attention_rows(draft: Draft | None) -> list[tuple[str, str]]:
    try:
        kernels = attention_kernels(draft) if draft else []
    except Underivable:
        return []
    if len(kernels) == 2:
        return [("attention", f"{kernels[0]}, and {kernels[1]} for documents longer than the window")]
    return [("attention", kernel) for kernel in kernels]


def memory_bar(memory: Memory, room: int | None) -> str:
    """One letter for each part, dots for what is free, and a | where the device ends."""
    scale = BAR_WIDTH / max(memory.total, room or 0)
    bar, filled = "", 0
    for name, size in asdict(memory).items():
        filled += size
        bar = bar.ljust(round(filled * scale), "+" if name == "overhead" else name[0].upper())
    if room and memory.total > room:
        end = round(room * scale)
        return f"[{bar[:end]}|{bar[end:]}]"
    return f"[{bar.ljust(BAR_WIDTH, '.')}]"


def estimate_rows(draft: Draft | None) -> list[tuple[str, str]]:
    if draft is None:
        return []
    try:
        work, room = Workload.of(draft), device_room(draft)
    except Underivable:
        return []
    memory, host = device_memory(work), host_memory(work)
    where = f"of {format_bytes(room)} on the fullest GPU" if room else "on the fullest rank"
    parts = [f"{name} {format_bytes(size)}" for name, size in asdict(memory).items()]
    if not work.on_gpu:
        parts.pop()
    between_saves = f"{format_bytes(host.training)} a node in training, " if host.training else ""
    rows = [
        ("memory", f"about {format_bytes(memory.total)} {where}"),
        ("", memory_bar(memory, room)),
        ("", ", ".join(parts[:3]) + ","),
        ("", ", ".join(parts[3:])),
        ("host", f"{between_saves}{format_bytes(host.saving)} a node during a save"),
    ]
    if work.sampling:
        cache = f"{format_bytes(work.sampling.cache_bytes)} of keys and values"
        rows.append(("sampling", f"{work.sampling.rows} completions at once, in at most {cache}"))
    sent = [f"{name} {format_bytes(size)}" for name, size in traffic_bytes(work).items() if size]
    if sent:
        rows.append(("traffic", f"{', '.join(sent)} sent by a rank each step"))
    if work.degrees.pp > 1:
        rows.append(("bubble", f"each stage waits for {bubble(work):.0%} of a step"))
    return rows + _time_rows(draft)


def _time_rows(draft: Draft) -> list[tuple[str, str]]:
    time = known_run_time(draft)
    if time is None:
        return []
    speed = f"{format_amount(time.tokens_per_second)} tokens/s, limited by {limit_of(time.parts)}"
    basis = f"{time.measured_runs} measured run(s)" if time.measured_runs else "the cost model alone"
    rows = [
        ("step", f"about {format_seconds(time.step_seconds)}, {speed}"),
        ("time", f"{describe_time(time)} for {draft.steps:,} steps"),
    ]
    if seconds := time.parts["sampling"]:
        rows.insert(1, ("", f"{format_seconds(seconds)} of it to sample, if every completion has its full length"))
    if time.gpu_hours:
        rows.append(("cost", describe_cost(time)))
    return [*rows, ("", f"for {time.hardware}, from {basis}, and for {documents_assumed(draft)}")]


def documents_assumed(draft: Draft) -> str:
    lengths = draft.facts.timing.document_lengths
    if not lengths:
        return "rows of one document each"
    mean = sum(length * count for length, count in lengths.items()) / sum(lengths.values())
    return f"your documents, of {format_amount(mean)} tokens on average"


def _effect(report: Report) -> str:
    if report.fix_changes:
        return f", but changes what is learned ({', '.join(report.fix_changes)})"
    respelled = any(finding.rule in SPELLING_RULES for finding in report.errors)
    return "" if respelled else ", with the same global batch"


def _closing_lines(report: Report, command: Sequence[str]) -> Iterator[str]:
    count = len(report.errors)
    start = f"{count} {'errors' if count > 1 else 'error'}. Nothing was started."
    line = "  " + shlex.join([*command, *report.repaired])
    if not report.left_to_user:
        yield from (f"{start} This passes{_effect(report)}:", "", line)
        return
    if report.draft is None:
        yield f"{start} Correct that, and the rest can be checked."
        return
    needed = ", ".join(dict.fromkeys(finding.rule for finding in report.left_to_user))
    yield f"{start} Only you can supply what {needed} asks for."
    shown = {finding.rule for finding in report.errors}
    yield from (f"{error.rule}: {error.message}" for error in report.left_to_user if error.rule not in shown)
    if report.fix:
        yield from ("This repairs the rest:", "", line)


def print_report(report: Report, command: Sequence[str], stream: TextIO | None = None) -> None:
    """`command` is the command line without its overrides."""
    stream = stream or sys.stdout
    lines = [line for finding in report.findings for line in finding_lines(finding, uses_colour(stream))]
    if report.plan:
        rows = plan_rows(report.plan)
        for more in (length_rows, field_rows, attention_rows, estimate_rows, chosen_rows):
            rows += more(report.draft)
        lines += [f"{name:10} {text}" for name, text in rows]
    else:
        if any(finding.rule.endswith("-memory") for finding in report.errors):
            lines += [*(f"{name:10} {text}" for name, text in estimate_rows(report.draft)), ""]
        lines += _closing_lines(report, command)
    print("\n".join(lines), file=stream, flush=True)
