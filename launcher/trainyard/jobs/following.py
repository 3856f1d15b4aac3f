"""Shows how a job goes on, until it has ended. A signal ends only the following."""

import shlex
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import TextIO

from trainyard.errors import Refused
from trainyard.jobs.handle import JobHandle, Status
from trainyard.launch.display import Display
from trainyard.launch.status import RunStatus
from trainyard.runs.folder import RunFolder
from trainyard.runs.signals import on_stop_signals

REFRESH_SECONDS = 0.2
FIRST_POLL_SECONDS, LONGEST_POLL_SECONDS = 1.0, 30.0  # one scheduler serves the whole cluster


def follow(job: JobHandle, signals: list[int], stream: TextIO) -> None:
    first, pause, detail = job.status, FIRST_POLL_SECONDS, None
    shown: AbstractContextManager[Display | _Lines] = nullcontext(_Lines(job, stream))
    if isinstance(first, RunStatus) and first.steps and job.sees_folder:
        shown = Display(RunFolder(job.directory), first.steps, stream, since=0)
    with on_stop_signals(signals.append), shown as display:
        while job.status.under_way and not signals:
            if job.status.detail not in (None, detail):
                detail = job.status.detail
                display.say(f"Job {job.status.job} is {job.status.state}: {detail}")
            next_look, pause = time.monotonic() + pause, min(1.1 * pause, LONGEST_POLL_SECONDS)
            while time.monotonic() < next_look and not (signals or job.seems_ended()):
                display.refresh()
                time.sleep(REFRESH_SECONDS)
            try:
                job.refresh()
            except Refused as error:  # a scheduler that is away for a moment ends no job
                display.say(f"warning: {error}")
        display.refresh()


class _Lines:
    """Says what has changed in the status, where no run's folder can be read step by step."""

    def __init__(self, job: JobHandle, stream: TextIO) -> None:
        self.job, self.stream, self.said = job, stream, dict[str, str]()

    def say(self, text: str) -> None:
        print(text, file=self.stream, flush=True)

    def refresh(self) -> None:
        for subject, line in _lines(self.job.status):
            if self.said.get(subject) != line:
                self.said[subject] = line
                self.say(line)


def _lines(status: Status) -> Iterator[tuple[str, str]]:
    if isinstance(status, RunStatus):
        if status.loss is not None:
            yield "run", f"step {status.step}/{status.steps}  loss {status.loss:.4f}"
        return
    for point in status.points:
        if point.state != "queued":
            values = shlex.join(f"{name}={value}" for name, value in point.values.items())
            yield point.name, f"{point.name}  {point.state:9} {point.error or values}"


def print_how_to_follow(directory: str, stream: TextIO) -> None:
    print("It goes on without this command:\n", file=stream)
    for command in ("status", "logs", "cancel"):
        print(f"  trainyard {command} {shlex.quote(directory)}", file=stream, flush=True)
