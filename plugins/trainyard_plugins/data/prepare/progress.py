"""Shows how far the reading has come, with a bar on a terminal, and elsewhere with a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

LINE_SECONDS = 10.0
Advance = Callable[[int], None]  # takes the bytes read since the last call


@contextmanager
def reading_progress(files: Sequence[Path]) -> Iterator[Advance]:
    total = sum(file.stat().st_size for file in files)
    done, shown_at = 0, time.monotonic()

    def in_lines(size: int) -> None:
        nonlocal done, shown_at
        done += size
        if time.monotonic() - shown_at >= LINE_SECONDS:
            shown_at = time.monotonic()
            print(f"Preparing data: {done / total:.0%} of {total / 1e6:,.0f} MB", file=sys.stderr, flush=True)

    if not sys.stderr.isatty():
        yield in_lines
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Preparing data", total=total)
        yield lambda size: progress.advance(task, size)
