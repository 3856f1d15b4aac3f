"""Sizes, times and tables as people read them."""

from collections.abc import Callable, Sequence

GIB = 1 << 30


def format_bytes(size: float) -> str:
    for unit, scale in (("TiB", GIB << 10), ("GiB", GIB), ("MiB", 1 << 20)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size / 1024:.0f} KiB" if size else "0"


def format_amount(amount: float) -> str:
    """Keeps three digits, which is more than an estimate knows."""
    return f"{float(f'{amount:.3g}'):,.12g}"


def format_seconds(seconds: float) -> str:
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{format_amount(seconds / scale)} {unit}"
    return f"{format_amount(seconds)} s"


def format_table(rows: Sequence[Sequence[str]], align: Callable[[str, int], str] = str.ljust) -> list[str]:
    """Returns a line for each row. The last column is not padded, so that it can be copied as it is."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join([*map(align, row[:-1], widths), row[-1]]).rstrip() for row in rows]


def format_some(items: Sequence[object], most: int = 4) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more
