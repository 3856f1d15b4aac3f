"""The signals that ask for a checkpoint and a stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
# Under a wrapper that passes signals on, such as timeout, one Ctrl-C arrives twice.
ECHO_SECONDS = 0.5


@contextmanager
def on_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Away from the main thread, which alone may handle signals, they are left to the calling program."""
    last_at = -ECHO_SECONDS

    def receive(number: int, _frame: object) -> None:
        nonlocal last_at
        if (now := time.monotonic()) - last_at >= ECHO_SECONDS:
            last_at = now
            handler(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, receive) for number in (STOP_SIGNALS if in_main_thread else ())}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
