"""The signals that ask for a checkpoint and a stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
# Under a wrapper that passes signals on, such as timeout, one Ctrl-C arrives twice.
ECHO_SECONDS = 0.5


def _heeded() -> list[signal.Signals]:
    """Lists the stop signals, but for a hang-up under nohup, which ignores it so that the run goes on."""
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (under_nohup and number is signal.SIGHUP)]


@contextmanager
def on_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Passes stop signals to `handler`. Only the main thread may, so elsewhere they are left to the program."""
    last_at = -ECHO_SECONDS

    def receive(number: int, _frame: object) -> None:
        nonlocal last_at
        now = time.monotonic()
        if now - last_at >= ECHO_SECONDS:
            last_at = now
            handler(number)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        previous = {number: signal.signal(number, receive) for number in _heeded()}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def stopped_exit_code(signals: list[int]) -> int:
    """A stop that no signal asked for, such as `trainyard cancel`, counts as SIGTERM."""
    return 128 + (signals[0] if signals else signal.SIGTERM)
