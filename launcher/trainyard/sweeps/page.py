"""One HTML page of loss curves and ranks. It holds no script and loads nothing."""

import math
from collections.abc import Callable, Iterator, Sequence
from html import escape
from statistics import fmean, median_low

from trainyard.runs.folder import RunFolder
from trainyard.runs.journal import sample
from trainyard.sweeps.key_axis import key_axis
from trainyard.sweeps.results import PointResult, SweepResult

Curve = list[tuple[float, float]]

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f5fc0", "#8c6d31")
GREY = "#a5abb3"
MAX_CURVES, MAX_VERTICES, MAX_ROWS = 100, 300, 2000
MAX_STEPS_IN_A_VERTEX = 32
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 960, 380, 56, 940, 12, 340
INSET = 60  # room for the first and last label of a key
STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 960px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.4rem; margin: 0; overflow-wrap: anywhere } h2 { font-size: 1.05rem; margin: 1.5rem 0 .4rem }
p { margin: .2rem 0 } pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #8882; padding: .7rem }
svg { width: 100%; height: auto } text { fill: currentColor; font-size: 13px } line { stroke: #8884 }
polyline { fill: none; stroke-width: 2; stroke-linecap: round; stroke-linejoin: round }
polyline:hover { stroke-width: 5 } .wide { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .25rem .7rem .25rem 0; border-bottom: 1px solid #8884; white-space: nowrap }
tr:hover td { background: #8882 } i { display: inline-block; width: 1.4em; height: .35em; vertical-align: middle }
"""


def results_page(result: SweepResult, swept: Sequence[str]) -> str:
    drawn = [point for point in result.points if point.step][:MAX_CURVES]
    metrics = list(dict.fromkeys(("loss", result.metric)))
    curves = [{metric: _curve(point, metric) for metric in metrics} for point in drawn]
    # Pointing at a row brings out its curves.
    linked = "".join(f"body:has(tr.p{n}:hover) polyline:not(.p{n}){{opacity:.12}}" for n in range(len(drawn)))
    title = escape(f"Sweep {result.dir.name}")
    counts = ", ".join(f"{count:,} {state}" for state, count in result.counts.items())
    order = "lowest" if result.goal == "min" else "highest"
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{STYLE}{linked}</style><h1>{title}</h1>",
        f"<p>{counts}. Ranked by {escape(result.metric)}, {order} first. {escape(result.remark or '')}</p>",
        *(part for metric in metrics for part in _chart(metric, drawn, [curve[metric] for curve in curves])),
        *(part for name in swept for part in _against(name, result)),
        *_table(result, swept, drawn),
        *(f"<h2>{escape(heading)}</h2><pre>{escape(command)}</pre>" for heading, command in result.winners.items()),
    ]
    return "\n".join(parts) + "</html>\n"


def _curve(point: PointResult, metric: str) -> Curve:
    """Each vertex is the mean of neighbouring steps. In a long run those are only some, so that few are read."""
    curve = []
    for records in sample(RunFolder(point.dir).metrics, metric, MAX_VERTICES, MAX_STEPS_IN_A_VERTEX):
        finite = [record for record in records if isinstance(record[metric], int | float)]
        if finite:
            curve.append((fmean(record["step"] for record in finite), fmean(record[metric] for record in finite)))
    return curve


def _colour(number: int) -> str:
    return COLOURS[number] if number < len(COLOURS) else GREY


def _ticks(low: float, high: float, finest: float = 0.0) -> list[float]:
    """Returns round numbers that enclose the range."""
    rough = max((high - low) / 6, finest) or abs(high) / 10 or 1.0
    power = 10 ** math.floor(math.log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    return [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _chart(metric: str, points: Sequence[PointResult], curves: Sequence[Curve]) -> Iterator[str]:
    present = [curve for curve in curves if curve]
    if not present:
        return
    low, high = (pick(value for curve in present for _, value in curve) for pick in (min, max))
    if metric.endswith("loss"):  # one point that diverged must not flatten the others
        high = max(low, min(high, 1.25 * median_low(max(value for _, value in curve) for curve in present)))
    xs, ys = _ticks(0, max(curve[-1][0] for curve in present), finest=1), _ticks(low, high)

    def x(step: float) -> float:
        return LEFT + (RIGHT - LEFT) * step / xs[-1]

    def y(value: float) -> float:
        return max(-10 * HEIGHT, BOTTOM - (BOTTOM - TOP) * (value - ys[0]) / (ys[-1] - ys[0]))

    yield f"<h2>{escape(metric)}</h2>"
    yield f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(metric)} by step">'
    yield from _grid(ys, y)
    for tick in xs:
        yield f'<text x="{x(tick):.1f}" y="{BOTTOM + 18}" text-anchor="middle">{tick:,.0f}</text>'
    yield f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 4}" text-anchor="middle">step</text>'
    for number, (point, curve) in reversed(list(enumerate(zip(points, curves, strict=True)))):  # the best on top
        vertices = " ".join(f"{x(step):.1f},{y(value):.1f}" for step, value in [*curve[:1], *curve])
        label = escape(" ".join(f"{name}={value}" for name, value in point.values.items()))
        yield f'<polyline class="p{number}" stroke="{_colour(number)}" points="{vertices}">'
        yield f"<title>{label}</title></polyline>"
    yield "</svg>"


def _against(name: str, result: SweepResult) -> Iterator[str]:
    """Draws each point's last metric over its value of one swept key."""
    points = [point for point in result.points[:MAX_ROWS] if point.value is not None and name in point.values]
    axis = key_axis([point.values[name] for point in points])
    if len(axis.places) < 2:
        return
    values = [point.value or 0.0 for point in points]
    low, high = min(values), max(values)
    if result.metric.endswith("loss"):  # one that diverged stands at the top edge
        high = max(low, min(high, 3 * median_low(values)))
    ys = _ticks(low, high)

    def x(place: float) -> float:
        return LEFT + INSET + (RIGHT - LEFT - 2 * INSET) * place

    def y(value: float) -> float:
        return max(TOP, BOTTOM - (BOTTOM - TOP) * (value - ys[0]) / (ys[-1] - ys[0]))

    title = escape(f"{result.metric} against {name}")
    yield f"<h2>{title}</h2>"
    if any(point.state != "finished" for point in points):
        yield "<p>A hollow point has not finished, so its value is that of an earlier step.</p>"
    yield f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{title}">'
    yield from _grid(ys, y)
    for place, label in axis.ticks:
        yield f'<text x="{x(place):.1f}" y="{BOTTOM + 18}" text-anchor="middle">{escape(label)}</text>'
    yield f'<text x="{(LEFT + RIGHT) / 2}" y="{HEIGHT - 4}" text-anchor="middle">{escape(name)}</text>'
    numbers = {point.name: number for number, point in enumerate(point for point in result.points if point.step)}
    for point, value in reversed(list(zip(points, values, strict=True))):
        colour = _colour(numbers.get(point.name, MAX_CURVES))
        fill = colour if point.state == "finished" else "transparent"
        centre = f'cx="{x(axis.places[point.values[name]]):.1f}" cy="{y(value):.1f}"'
        label = escape(f"{name}={point.values[name]}: {value:.5g} at step {point.step}")
        yield f'<circle {centre} r="6" stroke-width="2" stroke="{colour}" fill="{fill}"><title>{label}</title></circle>'
    yield "</svg>"


def _grid(ticks: Sequence[float], y: Callable[[float], float]) -> Iterator[str]:
    for tick in ticks:
        yield f'<line x1="{LEFT}" x2="{RIGHT}" y1="{y(tick):.1f}" y2="{y(tick):.1f}"/>'
        yield f'<text x="{LEFT - 8}" y="{y(tick) + 4:.1f}" text-anchor="end">{tick:.5g}</text>'


def _table(result: SweepResult, swept: Sequence[str], drawn: Sequence[PointResult]) -> Iterator[str]:
    numbers = {point.name: number for number, point in enumerate(drawn)}
    header = ("", "rank", result.metric, *swept, "state", "step", "point")
    yield (
        '<h2>Points</h2><div class="wide"><table><tr>'
        + "".join(f"<th>{escape(text)}</th>" for text in header)
        + "</tr>"
    )
    for point in result.points[:MAX_ROWS]:
        value = "" if point.value is None else f"{point.value:.5g}"
        cells = (
            point.rank or "",
            value,
            *(point.values.get(name, "") for name in swept),
            point.state,
            point.step,
            point.name,
        )
        number = numbers.get(point.name)
        mark, swatch = ("", "") if number is None else (f"p{number}", f'<i style="background:{_colour(number)}"></i>')
        yield f'<tr class="{mark}" title="{escape(point.error or point.pruned or "")}"><td>{swatch}</td>'
        yield "".join(f"<td>{escape(str(cell))}</td>" for cell in cells) + "</tr>"
    yield "</table></div>"
    if len(result.points) > len(drawn) == MAX_CURVES or len(result.points) > MAX_ROWS:
        yield f"<p>The first {MAX_CURVES} points are drawn and up to {MAX_ROWS:,} listed. results.csv has all.</p>"
