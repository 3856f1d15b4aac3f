"""The signals that ask for a checkpoint and a stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def on_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Away from the main thread, which alone may handle signals, they are left to the calling program."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, lambda received, _: handler(received))
        for number in (STOP_SIGNALS if in_main_thread else ())
    }
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
