"""Divides a step's time among its parts. On a GPU the marks are events, which are read only once they are complete."""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


class StepClock:
    def __init__(self) -> None:
        self._marks: deque[tuple[str | None, Any]] = deque()  # each with the part that begins there
        self._part: str | None = None
        self._stream: Any = None

    def _enter(self, part: str | None) -> None:
        self._part = part
        mark = self._stream.record_event(torch.cuda.Event(enable_timing=True)) if self._stream else time.perf_counter()
        self._marks.append((part, mark))

    @contextmanager
    def step(self, device: torch.device) -> Iterator[None]:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._enter("other")
        try:
            yield
        finally:
            self._enter(None)

    def _holds_up_the_step(self) -> bool:
        """Work on another stream or in another thread does not, unless that thread is autograd's."""
        is_main = threading.current_thread() is threading.main_thread()
        if self._part is None or not (is_main or torch._C._current_graph_task_id() >= 0):
            return False
        return self._stream is None or torch.cuda.current_stream() == self._stream

    @contextmanager
    def part(self, name: str | None) -> Iterator[None]:
        """Its time does not count for the part around it. With no name, it counts for none, nor do those inside."""
        outer = self._part
        if name == outer or not self._holds_up_the_step():
            yield
            return
        self._enter(name)
        try:
            yield
        finally:
            self._enter(outer)

    def take(self) -> dict[str, float]:
        """Returns the seconds of each part. What a GPU has yet to finish counts for the next step."""
        seconds: Any = Counter()
        while len(self._marks) > 1 and (self._stream is None or self._marks[1][1].query()):
            (part, start), (_, end) = self._marks.popleft(), self._marks[0]
            seconds[part] += start.elapsed_time(end) / 1e3 if self._stream else end - start
        return {part: float(seconds[part]) for part in ("data", "forward", "backward", "communication")}


CLOCK = StepClock()


def communicating() -> AbstractContextManager[None]:
    """A compiled block cannot be timed from inside."""
    return nullcontext() if torch.compiler.is_compiling() else CLOCK.part("communication")
