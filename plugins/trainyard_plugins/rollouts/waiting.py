"""Waits for work outside the ranks, which one rank may finish long before another."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from threading import Thread
from typing import Any, TypeVar

from trainyard.errors import RunFailed, TrainyardError
from trainyard_plugins.base.heartbeat import beat
from trainyard_plugins.base.mesh import Axis

T = TypeVar("T")
POLL_SECONDS = 0.5


def together(work: Callable[[], T], doing: str, ranks: Axis) -> T:
    """`work` has a time limit of its own, so the wait is not taken for a hang. One rank's failure is that of all."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, name=doing, daemon=True).start()
    while ranks.any(not wait([future], POLL_SECONDS).done):
        beat(doing)
    error = future.exception()
    if failures := list(filter(None, ranks.gather(str(error) if isinstance(error, TrainyardError) else None))):
        raise RunFailed(failures[0])
    return future.result()
