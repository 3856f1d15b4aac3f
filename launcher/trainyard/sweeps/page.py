"""A sweep's page: its winners, the curves, the metric against each swept key, and the table."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from statistics import median_low

from trainyard.pages import charts
from trainyard.pages.curves import sampled_curve
from trainyard.pages.document import command, heading, page, paragraph, side_by_side, table
from trainyard.runs.folder import RunFolder
from trainyard.sweeps.metric import value_of
from trainyard.sweeps.results import PointResult, SweepResult

MOST_CURVES, MOST_VERTICES, MOST_ROWS = 200, 200, 2000


def results_page(result: SweepResult) -> str:
    counts = ", ".join(f"{count:,} {state}" for state, count in result.counts.items())
    order = "lowest" if result.goal == "min" else "highest"
    # The best of each group come first, and then those that got furthest.
    points = sorted(result.points, key=lambda point: (point.rank or len(result.points) + 1, -point.step))
    tints = {point.name: tint for point, tint in zip(points, charts.COLOURS, strict=False)}
    parts = [
        paragraph(f"{counts}. Ranked by {result.metric}, {order} first. {result.remark or ''}"),
        *_winners(result),
        *(_curves(metric, points[:MOST_CURVES], tints) for metric in dict.fromkeys((result.metric, "loss"))),
        side_by_side(_against_keys(result, points[:MOST_ROWS])),
        _table(result),
    ]
    if len(points) > MOST_CURVES:
        parts.append(
            paragraph(f"The best {MOST_CURVES} points are drawn, and up to {MOST_ROWS:,} listed. results.csv has all.")
        )
    return page(f"Sweep {result.dir.name}", parts)


def _name(point: PointResult) -> str:
    return " ".join(f"{name}={value}" for name, value in point.values.items()) or point.name


def _winners(result: SweepResult) -> Iterator[str]:
    firsts = [point for point in result.points if point.rank == 1]
    for point, (title, words) in zip(firsts, result.winners.items(), strict=False):
        yield heading(f"{title}{' so far' * result.under_way}: {_name(point)}, with {result.metric} {point.value:.5g}")
        yield command(words)


def _loss_axis(metric: str, values: Sequence[float], ceiling: float) -> dict[str, object]:
    """One point that diverged must not flatten the others."""
    if not (metric.endswith("loss") and values and min(values) < ceiling < max(values)):
        return {}
    return {"range": [min(values) - 0.05 * (ceiling - min(values)), ceiling]}


def _curves(metric: str, points: Sequence[PointResult], tints: Mapping[str, str]) -> str:
    traces, ends, listed = [], [], set[str]()
    curves = [(point, sampled_curve(RunFolder(point.dir).metrics, metric, MOST_VERTICES)) for point in points]
    curves = [(point, curve) for point, curve in curves if curve.steps]
    for place, (point, curve) in enumerate(curves):
        tint, name = tints.get(point.name, charts.GREY), f"{point.rank or point.state}: {_name(point)}"
        trace = charts.line(name, curve.steps, curve.means, tint, legendrank=place)
        if point.name not in tints:
            kind = "other points" if point.state == "finished" else f"other points, {point.state}"
            trace |= {"name": kind, "legendgroup": kind, "showlegend": kind not in listed, "opacity": 0.5}
            trace |= {"mode": "lines" if curve.steps[1:] else "markers", "line": {"color": tint, "width": 1}}
            listed.add(kind)
        traces.append(trace)
        if point.state == "pruned":
            ends.append((curve.steps[-1], curve.means[-1], tint, charts.label(f"{_name(point)}: {point.pruned}", 140)))
    if ends:
        steps, values, shades, texts = map(list, zip(*ends, strict=True))
        style = {"mode": "markers", "marker": {"symbol": "x", "size": 10, "color": shades}, "text": texts}
        traces.append(
            charts.line("pruned here", steps, values, charts.GREY, **style, hovertemplate="%{text}<extra></extra>")
        )
    ceiling = 1.25 * median_low(max(curve.means) for _, curve in curves) if curves else 0
    y = _loss_axis(metric, [value for _, curve in curves for value in curve.means], ceiling)
    return charts.chart(metric, traces[::-1], charts.steps_axis(), y, is_main=True, showlegend=True)  # the best on top


def _against_keys(result: SweepResult, points: Sequence[PointResult]) -> Iterator[str]:
    """Each chart holds values of one moment: the points' ends, or the step at which most were pruned."""
    moments = {"at the end": {point.name: point.value for point in points if point.state == "finished"}}
    for step, _ in Counter(sorted(point.step for point in points if point.state == "pruned")).most_common(1):
        reached = (point for point in points if point.step >= step)
        moments[f"at step {step:,}"] = {
            point.name: value_of(RunFolder(point.dir), result.metric, step) for point in reached
        }
    for moment, values in moments.items():
        known = {name: value for name, value in values.items() if value is not None}
        for key in result.swept:
            yield _against(
                key,
                result.metric,
                moment,
                [point for point in points if point.name in known and key in point.values],
                known,
            )


def _against(key: str, metric: str, moment: str, points: Sequence[PointResult], values: Mapping[str, float]) -> str:
    if len({point.values[key] for point in points}) < 2:
        return ""
    x, places = charts.key_axis(key, [point.values[key] for point in points])
    traces = []
    for number, (group, found) in enumerate(
        groupby(sorted(points, key=lambda point: point.group), lambda point: point.group)
    ):
        own, tint = sorted(found, key=lambda point: places[point.values[key]]), charts.colour(number)
        xs, symbols = (
            [places[point.values[key]] for point in own],
            ["x" if point.pruned else "star" if point.rank == 1 else "circle" for point in own],
        )
        style = {
            "mode": "lines+markers" if len(set(xs)) == len(xs) else "markers",
            "text": [charts.label(_name(point), 140) for point in own],
        }
        marker = {"symbol": symbols, "size": [16 if point.rank == 1 else 9 for point in own], "color": tint}
        ys = [values[point.name] for point in own]
        traces.append(
            charts.line(
                group or metric, xs, ys, tint, **style, marker=marker, hovertemplate="%{text}: %{y}<extra></extra>"
            )
        )
    drawn = [values[point.name] for point in points]
    note = "★ is the best point" + (", and ✕ was pruned." if any(point.pruned for point in points) else ".")
    return charts.chart(
        f"{metric} {moment}, against {key}", traces, x, _loss_axis(metric, drawn, 3 * median_low(drawn)), note
    )


def _table(result: SweepResult) -> str:
    rows = [
        [
            point.rank,
            None if point.value is None else f"{point.value:.5g}",
            *map(point.values.get, result.swept),
            point.state,
            point.step,
            point.name,
            point.error or point.pruned,
        ]
        for point in result.points[:MOST_ROWS]
    ]
    return table("Points", ["rank", result.metric, *result.swept, "state", "step", "point", ""], rows)
