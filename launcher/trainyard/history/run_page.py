"""The page of one run, or of several."""

import time
from collections.abc import Iterator, Sequence

from trainyard.history import comparing
from trainyard.history.differences import all_keys, shown, stored_plan
from trainyard.launch.status import observe
from trainyard.pages import charts
from trainyard.pages.curves import Curve, whole_curves
from trainyard.pages.document import page, paragraph, side_by_side, table
from trainyard.runs.folder import RunFolder
from trainyard.runs.journal import Record, latest_records
from trainyard.runs.step_parts import parts_of, slow_part
from trainyard.units import format_bytes, format_metric, format_seconds

MOST_RUNS, MOST_POINTS, MOST_CHARTS, MOST_SPIKES, LONGEST_SAMPLE = 16, 1500, 24, 200, 2000
_FIRST = ("grad_norm", "lr", "tokens_per_second")
_NOT_DRAWN = ("step", "version", "time", "tokens", "epoch", "loss", "eval_loss", "eval_perplexity", "peak_memory_bytes")
MIB = 1 << 20


def run_page(runs: Sequence[RunFolder]) -> str:
    names, points = comparing.short_names(runs), MOST_POINTS // len(runs)
    curves, samples = zip(*(whole_curves(run.metrics, points) for run in runs), strict=True)
    spikes = [latest_records(run.spikes, MOST_SPIKES) for run in runs]
    parts = [
        paragraph(f"As of {time.strftime('%Y-%m-%d %H:%M')}. Drag over a chart to zoom, and double-click to go back."),
        _overview(runs, names),
        _losses(names, curves, spikes),
        side_by_side(_other_charts(names, curves)),
        side_by_side([_time(runs, names), _memory(runs, names)]),
        table(
            "Spikes",
            ["run", "step", "what was found", "samples"],
            [
                [name, spike["step"], spike.get("found"), spike.get("samples")]
                for name, own in zip(names, spikes, strict=True)
                for spike in own
            ],
        ),
        table(
            "Samples",
            ["run", "step", "prompt", "answer"],
            [row for name, own in zip(names, samples, strict=True) for row in _samples(name, own, len(runs))],
        ),
        *(_differences(runs, names) if runs[1:] else _keys(runs[0])),
    ]
    return page(f"Run {names[0]}" if len(runs) == 1 else f"{len(runs)} runs", parts)


def _overview(runs: Sequence[RunFolder], names: Sequence[str]) -> str:
    rows = []
    for name, status in zip(names, observe(runs), strict=True):
        figures = [format_metric("", value) for value in (status.loss, status.eval_loss, status.tokens_per_second)]
        left = format_seconds(status.seconds_left) if status.seconds_left else "-"
        state = f"{status.state}: {status.error}" if status.error else status.state
        rows.append([name, state, f"{status.step:,} of {status.steps or 0:,}", *figures, left])
    return table("State", ["run", "state", "step", "loss", "held out", "tokens/s", "time left"], rows)


def _with_range(name: str, curve: Curve, tint: str) -> list[charts.Trace]:
    """The band reaches from the lowest to the highest step behind each point, so a spike stays in view."""
    mean = charts.line(name, curve.steps, curve.means, tint)
    if curve.lows == curve.highs:
        return [mean]
    edge = {"mode": "lines", "showlegend": False, "line": {"color": f"{tint}88", "width": 1}}
    low = charts.line(name, curve.steps, curve.lows, tint, **edge)
    high = charts.line(name, curve.steps, curve.highs, tint, **edge, fill="tonexty", fillcolor=f"{tint}30")
    return [low, high, mean]


def _losses(names: Sequence[str], curves: Sequence[dict[str, Curve]], spikes: Sequence[list[Record]]) -> str:
    traces, marks = [], []
    for number, (name, own) in enumerate(zip(names, curves, strict=True)):
        tint = charts.colour(number)
        traces += _with_range(name if names[1:] else "training", own.get("loss", Curve()), tint)
        if held_out := own.get("eval_loss"):
            tint = tint if names[1:] else charts.colour(1)
            style = {"mode": "lines+markers", "line": {"color": tint, "dash": "dot", "width": 1.5}}
            traces.append(
                charts.line(
                    f"{name}, held out" if names[1:] else "held out", held_out.steps, held_out.means, tint, **style
                )
            )
        marks += [
            {
                "x": spike["step"],
                "y": 1,
                "yref": "paper",
                "text": "▼",
                "showarrow": False,
                "yanchor": "bottom",
                "hovertext": f"a spike at step {spike['step']}",
            }
            for spike in spikes[number]
        ]
    has_band = any("fill" in trace for trace in traces)
    note = "A point is the mean of neighbouring steps, and the band spans their lowest and highest. " * has_band
    note += "▼ marks a spike." * bool(marks)
    found = charts.chart("loss", traces, charts.steps_axis(), {}, note, is_main=True, annotations=marks)
    return found or paragraph("No step has ended yet.")


def _other_charts(names: Sequence[str], curves: Sequence[dict[str, Curve]]) -> Iterator[str]:
    metrics = [
        name for name in dict.fromkeys((*_FIRST, *(name for own in curves for name in own))) if name not in _NOT_DRAWN
    ]
    metrics = [name for name in metrics if name == "step_seconds" or not name.endswith("_seconds")]
    for metric in metrics[:MOST_CHARTS]:
        present = [(number, own[metric]) for number, own in enumerate(curves) if metric in own]
        values = [value for _, curve in present for value in (*curve.lows, *curve.highs)]
        if not values or (metric == "loss_scale" and set(values) == {1}):
            continue
        traces = [
            trace for number, curve in present for trace in _with_range(names[number], curve, charts.colour(number))
        ]
        is_wide = metric != "lr" and min(values) > 0 and max(values) / min(values) >= charts.LOGARITHMIC_FROM
        y = {"type": "log"} if is_wide else {"exponentformat": "e"} if metric == "lr" else {}
        yield charts.chart(metric, traces, charts.steps_axis(), y, showlegend=False)


def _time(runs: Sequence[RunFolder], names: Sequence[str]) -> str:
    parts = {
        name: parts_of(latest_records(run.metrics, comparing.TIMED_STEPS))
        for name, run in zip(names, runs, strict=True)
    }
    slow = slow_part(parts[names[0]], stored_plan(runs[0]).get("estimated_parts")) if len(runs) == 1 else None
    note = f"Medians of the last {comparing.TIMED_STEPS} steps, on rank 0. {slow[1] if slow else ''}"
    return charts.bars("Where a step's time goes", {name: own for name, own in parts.items() if own}, "seconds", note)


def _memory(runs: Sequence[RunFolder], names: Sequence[str]) -> str:
    parts, peaks = {}, []
    for name, run in zip(names, runs, strict=True):
        if estimated := stored_plan(run).get("estimated_memory"):
            parts[name] = {part: size / MIB for part, size in estimated.items() if size}
        peaks += [
            format_bytes(record["peak_memory_bytes"])
            for record in latest_records(run.metrics, 1)
            if "peak_memory_bytes" in record
        ]
    measured = f" Rank 0 reached {', '.join(peaks)}; on a CPU, that counts Python and torch too." if peaks else ""
    return charts.bars("Where the memory goes", parts, "MiB", f"The check's estimate for the fullest rank.{measured}")


def _samples(name: str, records: Sequence[Record], runs: int) -> list[list[object]]:
    rows: list[list[object]] = [
        [name, record["step"], sample["prompt"][:LONGEST_SAMPLE], sample["answer"][:LONGEST_SAMPLE]]
        for record in reversed(records)
        for sample in record["samples"]
    ]
    return rows[: 100 // runs]


def _keys(run: RunFolder) -> list[str]:
    plan = stored_plan(run)
    keys = {name: shown(name, value) for name, value in all_keys(plan).items() if value not in (None, [], (), {})}
    chosen = [[name, text, plan["chosen"][name]] for name, text in keys.items() if name in plan["chosen"]]
    others = [[name, text] for name, text in keys.items() if name not in plan["chosen"]]
    return [
        table("What Trainyard chose", ["key", "value", "why"], chosen),
        table("The other keys", ["key", "value"], others),
    ]


def _differences(runs: Sequence[RunFolder], names: Sequence[str]) -> list[str]:
    found = comparing.key_differences(runs) | comparing.data_differences(runs) | comparing.software_differences(runs)
    return [table("What differed", ["", *names], [[name, *values] for name, values in found.items()])]
