"""The command line. Each command is a module with `configure(parser)` and `run(arguments)`.

This module imports next to nothing, as Ctrl-C gives a traceback until `main` runs.
"""

import os
import signal
import sys
from collections.abc import Callable, Sequence

INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _load(sys.argv[1:] if argv is None else argv, owns_process=argv is None)()
    except KeyboardInterrupt:
        return INTERRUPTED


def _load(words: Sequence[str], owns_process: bool) -> Callable[[], int]:
    # An import may swallow a KeyboardInterrupt, or turn it into another error. There is nothing to clean up yet.
    exits_at_once = owns_process and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if exits_at_once:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    try:
        from trainyard.cli.dispatch import load_command, quieten_libraries

        if owns_process:
            quieten_libraries()
        return load_command(words)
    finally:
        if exits_at_once:
            signal.signal(signal.SIGINT, signal.default_int_handler)
