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


def printable(text: str) -> str:
    """Keeps a user's text on its line, and from steering the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def format_metric(name: str, value: object) -> str:
    if value is None or not isinstance(value, int | float) or isinstance(value, bool):
        return "-" if value is None else str(value)
    if name.endswith("_bytes"):
        return format_bytes(int(value))
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.5g}"
