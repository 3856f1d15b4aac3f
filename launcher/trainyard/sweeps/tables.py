"""A sweep's check and its results, as text and as files."""

import csv
import io
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import TextIO

from trainyard.resolver.checker import Checker
from trainyard.resolver.findings import NOTE
from trainyard.storage import write_atomically, write_json
from trainyard.sweeps.folder import SweepFolder
from trainyard.sweeps.page import results_page
from trainyard.sweeps.points import CheckedPoint, SweepCheck
from trainyard.sweeps.results import SweepResult
from trainyard.units import format_table

MAX_ROWS = 30
MAX_LISTED = 10  # points under one finding


def check_text(check: SweepCheck, checker: Checker) -> str:
    by_rule: dict[tuple[str, str], list[CheckedPoint]] = defaultdict(list)
    for checked in check.points:
        # An invalid point does not run, so what it would be warned of is beside the point.
        for finding in {f.rule: f for f in checked.errors or checked.findings if f.severity is not NOTE}.values():
            by_rule[finding.severity, finding.rule].append(checked)
    lines = []
    for (severity, rule), points in sorted(by_rule.items()):
        shown = next(
            f for f in checker.check(points[0].point.overrides).findings + points[0].findings if f.rule == rule
        )
        lines += [f"{severity}  {rule}", f"  {shown.message}", *_listed(points, len(check.points))]
        if shown.fix:
            lines.append(f"  fix, for the first: {shlex.join(shown.fix)}")
        lines.append("")
    if twins := [checked for checked in check.points if checked.same_as]:
        lines += ["These differ from an earlier point only in keys without effect:", *_listed(twins, 0), ""]
    scripts = (
        f.message
        for checked in check.points
        if not checked.errors
        for f in checked.findings
        if f.rule == "batch-script"
    )
    lines += [f"{message}\n" for message in dict.fromkeys(scripts)]
    invalid = sum(bool(checked.errors) for checked in check.points)
    if check.settings.trials:
        lines.append(
            f"{check.settings.trials} trials. Of {len(check.points)} corners of their space, {invalid} are invalid."
        )
    else:
        lines.append(
            f"{len(check.points):,} points: {len(check.to_run):,} valid, {invalid:,} invalid, {len(twins):,} repeated."
        )
    if check.ok:
        within = f", for each {' and '.join(check.settings.group_keys)}" if check.settings.group_keys else ""
        lines.append(
            f"The {'lowest' if check.settings.goal == 'min' else 'highest'} {check.settings.metric} wins{within}."
        )
    if totals := check.totals:
        lines.append(str(totals))
    return "\n".join(lines)


def _listed(points: Sequence[CheckedPoint], total: int) -> list[str]:
    if len(points) == total:
        return ["    every point"]
    lines = [f"    {shlex.join(checked.point.changes)}" for checked in points[:MAX_LISTED]]
    if len(points) > MAX_LISTED:
        lines.append(f"    and {len(points) - MAX_LISTED:,} more, which --json lists")
    return lines


def print_results(result: SweepResult, stream: TextIO) -> None:
    swept = result.swept
    rows = [["rank", result.metric, *swept, "state", "step", "point", ""]]
    groups = [list(points) for _, points in groupby(result.points, lambda point: point.group)]
    shown = [point for points in groups for point in points[: max(1, MAX_ROWS // len(groups))]]
    for point in shown:
        value = "" if point.value is None else f"{point.value:.5g}"
        values = (" ".join(point.values.get(name, "").splitlines()) for name in swept)
        rows.append(
            [str(point.rank or ""), value, *values, point.state, str(point.step), point.name, point.pruned or ""]
        )
    lines = format_table(rows)
    if len(result.points) > len(shown):
        lines.append(f"and {len(result.points) - len(shown):,} more")
    lines += ["", ", ".join(f"{count:,} {state}" for state, count in result.counts.items()) + "."]
    if not result.points:  # a remote job that has reported nothing
        lines = []
    if result.job:
        lines.append(": ".join(filter(None, (f"Job {result.job} is {result.state}", result.error or result.detail))))
    if failed := next((point for point in result.points if point.error), None):
        lines.append(f"Point {failed.name} failed: {failed.error}")
    if "pruned" in result.counts and not result.under_way:
        lines.append("The same sweep in this folder with sweep.prune=none finishes the pruned points.")
    if result.remark:
        lines.append(f"warning: {result.remark}")
    is_written = SweepFolder(result.dir).html.exists() or result.job_state == "finished"  # not so on a full disk
    if not result.under_way and is_written:
        lines.append(f"results.csv, results.json and results.html are in {result.dir}")
    for heading, command in result.winners.items():
        lines += [f"{heading}{' so far' * result.under_way}:", "", f"  {command}", ""]
    print("\n".join(lines).removesuffix("\n"), file=stream, flush=True)


def write_results(result: SweepResult, folder: SweepFolder) -> None:
    write_json(folder.json, result.to_json())
    write_atomically(folder.csv, _csv(result))
    write_atomically(folder.html, results_page(result))


def _csv(result: SweepResult) -> str:
    swept, text = result.swept, io.StringIO()
    rows: list[list[object]] = [["rank", result.metric, *swept, "state", "step", "point", "error", "pruned"]]
    for point in result.points:
        values = (point.values.get(name) for name in swept)
        rows.append([point.rank, point.value, *values, point.state, point.step, point.name, point.error, point.pruned])
    csv.writer(text).writerows([map(_inert, row) for row in rows])
    return text.getvalue()


def _inert(cell: object) -> object:
    """Escapes text that begins like a formula, which a spreadsheet would run."""
    is_formula = (
        isinstance(cell, str) and re.match(r"\s*[=+@-]", cell) and not re.fullmatch(r"[-+][\d.]+(e[-+]?\d+)?", cell)
    )
    return f"'{cell}" if is_formula else cell
