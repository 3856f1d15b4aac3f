"""Layouts as `plan` prints them."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from trainyard.resolver.estimates.step_time import limit_of
from trainyard.resolver.estimates.traffic import bubble
from trainyard.resolver.layouts.search import Layout
from trainyard.units import format_amount, format_bytes, format_table


class Listed(NamedTuple):
    layout: Layout
    overrides: list[str]  # that lead to it from the user's command


def layout_json(listed: Listed) -> dict[str, Any]:
    layout, work = listed.layout, listed.layout.work
    return {
        "overrides": listed.overrides,
        "parallel": asdict(work.degrees),
        "stage": work.sharding.stage,
        "overlap": work.zero["overlap_comm"],
        "sequence": work.stream_parts > 1,
        "batch": asdict(work.batch),
        "recompute": work.recompute,
        "compile": work.config.train.compile,
        "memory": layout.memory.to_json(),
        "pipeline_bubble": bubble(work),
        "estimated_step_seconds": layout.seconds,
        "step_parts": layout.time._asdict(),
        "limited_by": limit_of(layout.time._asdict()),
    }


def layout_cells(layout: Layout) -> dict[str, str]:
    work = layout.work
    return {name: str(getattr(work.degrees, name)) for name in ("dp", "cp", "tp", "pp", "ep")} | {
        "stage": str(work.sharding.stage),
        "micro": str(work.batch.micro_size),
        "recompute": {False: "no", True: "yes", "selective": "selective"}[work.recompute],
        "memory": format_bytes(layout.memory.total),
        "est. s/step": format_amount(layout.seconds),
    }


def table(layouts: Sequence[Listed], more: Sequence[dict[str, str]]) -> str:
    """`more` has further cells for each layout, by their headings."""
    cells = [layout_cells(each.layout) | own for each, own in zip(layouts, more, strict=True)]
    for row, each in zip(cells, layouts, strict=True):
        row["overrides"] = shlex.join(each.overrides) or "(as it is)"
    return "\n".join(format_table([list(cells[0]), *(list(row.values()) for row in cells)], str.rjust))
