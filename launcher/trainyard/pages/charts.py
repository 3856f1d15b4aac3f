"""Figures for Plotly, as plain data."""

import json
import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from trainyard.pages.document import heading, paragraph
from trainyard.redaction import redact

Trace = dict[str, Any]
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7f5fc0", "#8c6d31")
GREY = "#969ca5"
LOGARITHMIC_FROM = 30  # the ratio of the largest value to the smallest
_AXIS = {"gridcolor": "#8883", "zeroline": False, "automargin": True, "exponentformat": "SI"}


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def label(text: str, longest: int = 70) -> str:
    """Plotly reads tags in a label, and %{...} in a hover text."""
    text = redact(text if len(text) <= longest else text[: longest // 2] + "…" + text[-longest // 2 :])
    return escape(text, quote=False).replace("%{", "&#37;{").replace("$", "&#36;")


def rounded(values: Sequence[float]) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def line(name: str, xs: Sequence[Any], ys: Sequence[float], tint: str, **more: Any) -> Trace:
    style = {"mode": "lines" if len(xs) > 12 else "lines+markers", "line": {"color": tint, "width": 2}}
    hover = {"hovertemplate": f"{label(name)}<br>%{{x}}: %{{y}}<extra></extra>"}
    return {"x": list(xs), "y": rounded(ys), "name": label(name), "legendgroup": label(name), **style, **hover, **more}


def chart(
    title: str,
    traces: Sequence[Trace],
    x: Mapping[str, Any],
    y: Mapping[str, Any],
    note: str = "",
    is_main: bool = False,
    **more: Any,
) -> str:
    """Returns nothing if there is nothing to draw."""
    if not any(trace["x"] for trace in traces):
        return ""
    listed = sum(trace.get("showlegend", True) for trace in traces)
    layout = {
        "xaxis": _AXIS | dict(x),
        "yaxis": _AXIS | dict(y),
        "margin": {"l": 50, "r": 10, "t": 24, "b": 40},
        "paper_bgcolor": "#0000",
        "plot_bgcolor": "#0000",
        "showlegend": listed > 1,
        "legend": {"tracegroupgap": 0} | ({} if is_main else {"orientation": "h", "y": 1, "yanchor": "bottom"}),
    }
    figure = json.dumps({"data": traces, "layout": layout | more}, separators=(",", ":")).replace("<", "\\u003c")
    return (
        f'<section class="{"main" * is_main}">{heading(title)}{paragraph(note) if note else ""}'
        f'<div class="chart"></div><script class="figure" type="application/json">{figure}</script></section>'
    )


def steps_axis() -> dict[str, Any]:
    return {"title": {"text": "step"}}


def key_axis(name: str, values: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns an axis, and each value's place. Numbers stand by size, but 12.1 and 12.10 are two versions."""
    texts, axis = sorted(set(values)), {"title": {"text": label(name)}}
    try:
        numbers = {text: float(text) for text in texts}
    except ValueError:
        numbers = {}
    if len(set(numbers.values())) < len(texts) or not all(map(math.isfinite, numbers.values())):
        return axis | {"type": "category", "categoryorder": "category ascending"}, {
            text: label(text, 24) for text in texts
        }
    low, high = min(numbers.values()), max(numbers.values())
    ticks = {"tickvals": list(numbers.values()), "ticktext": texts} if len(texts) <= 6 else {"exponentformat": "e"}
    return axis | ticks | {"type": "log" if low > 0 and high / low > 5 else "linear"}, numbers


def bars(title: str, parts: Mapping[str, Mapping[str, float]], unit: str, note: str = "") -> str:
    """Draws a bar for each entry, divided into its parts."""
    names = dict.fromkeys(name for own in parts.values() for name in own)
    traces = [
        {
            "type": "bar",
            "orientation": "h",
            "name": name,
            "x": rounded([own.get(name, 0) for own in parts.values()]),
            "y": [label(entry, 30) for entry in parts],
            "marker": {"color": colour(number)},
        }
        for number, name in enumerate(names)
    ]
    legend = {"orientation": "h", "y": 1, "yanchor": "bottom", "traceorder": "normal"}
    x, y = {"title": {"text": unit}, "exponentformat": "none"}, {"type": "category", "autorange": "reversed"}
    return chart(title, traces, x, y, note, barmode="stack", legend=legend)
