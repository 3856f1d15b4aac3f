"""Follows a run through its folder: one progress display on a terminal, plain lines elsewhere."""

import time
from datetime import timedelta
from typing import Any, Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from trainyard.launch.output import best_effort
from trainyard.redaction import redact
from trainyard.runs.folder import RunFolder
from trainyard.runs.journal import Tail, size_of

PLAIN_LINES = 10  # in a run, and besides those, one after each silence
SILENCE_SECONDS = 30


class Display:
    def __init__(self, folder: RunFolder, steps: int, stream: TextIO, since: int | None = None) -> None:
        """`since` is the offset of the first event to show. Without it, only events still to come are shown."""
        self.folder, self.steps = folder, steps
        self.console = _console(stream, soft_wrap=True)
        self.events = Tail(folder.events, size_of(folder.events) if since is None else since)
        self.metrics: Tail | None = None  # followed once the workers have cut it back to their checkpoint
        self.progress = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(bar_width=24),
            TextColumn("{task.description}", markup=False),
            console=_console(stream, soft_wrap=False),
            disable=not self.console.is_interactive,
            transient=True,
        )
        self.task = self.progress.add_task("starting", total=steps)
        self.seconds_per_step, self.steps_seen = 0.0, 0
        self.printed_at = 0.0

    def __enter__(self) -> Self:
        if self.console.is_interactive:
            self.progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.refresh()
        if self.console.is_interactive:
            self.progress.stop()

    def say(self, text: str) -> None:
        console = self.progress.console if self.console.is_interactive else self.console
        console.print(redact(text))

    def refresh(self) -> None:
        for event in self.events.read():
            self._show_steps(until=event.get("step", 0))
            if "metrics_offset" in event:
                self.metrics = Tail(self.folder.metrics, event["metrics_offset"])
                self.progress.update(self.task, completed=event["step"])
            if event.get("message"):
                self.say(event["message"])
        self._show_steps(until=self.steps)

    def _show_steps(self, until: int) -> None:
        if not (self.metrics and until):
            return
        for record in self.metrics.read():
            step, seconds = record["step"], record["step_seconds"]
            self.steps_seen += 1
            earlier = self.seconds_per_step if self.steps_seen > 2 else seconds  # the first step builds kernels
            self.seconds_per_step = 0.8 * earlier + 0.2 * seconds
            left = timedelta(seconds=round(self.seconds_per_step * (self.steps - step)))
            self.progress.update(self.task, completed=step, description=f"{_summary(record)}  {left} left")
            due = step % max(1, self.steps // PLAIN_LINES) == 0 or step == self.steps or "eval_loss" in record
            if not self.console.is_interactive and (due or time.time() - self.printed_at > SILENCE_SECONDS):
                self.printed_at = time.time()
                self.say(f"{progress_line(record, self.steps)}  {left} left")


def progress_line(record: dict[str, Any], steps: int) -> str:
    norm = "skipped" if record["skipped"] else f"norm before clipping {record['grad_norm']:.3g}"
    return f"step {record['step']:{len(str(steps))}}/{steps}  {_summary(record)}  {norm}"


def _console(stream: TextIO, soft_wrap: bool) -> Console:
    """Makes a console that obeys the stream alone. In a notebook rich would bypass it, or heed FORCE_COLOR."""
    return Console(
        file=best_effort(stream),
        force_terminal=stream.isatty(),
        force_jupyter=False,
        soft_wrap=soft_wrap,
        markup=False,
        highlight=False,
        emoji=False,
    )


def _summary(record: dict[str, Any]) -> str:
    loss = "nan" if record["loss"] is None else f"{record['loss']:.4f}"
    if record.get("reward") is not None:
        loss += f"  reward {record['reward']:.4f}"
    if (held_out := record.get("eval_reward", record.get("eval_loss"))) is not None:
        loss += f"  held out {held_out:.4f}"
    return f"loss {loss}  lr {record['lr']:.2e}  {record['tokens_per_second']:,.0f} tokens/s"
