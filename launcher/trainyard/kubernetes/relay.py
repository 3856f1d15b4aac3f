"""A pod's standard output: the logs of its node, and now and then how the work stands.

That output is all that a machine without the volume can read.
"""

import json
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from trainyard.errors import TrainyardError
from trainyard.plan import Plan
from trainyard.redaction import redact
from trainyard.runs.folder import RunFolder
from trainyard.runs.journal import Tail, size_of
from trainyard.storage import write_json

REPORT_MARK = "[report] "
POLL_SECONDS = 0.5
REPORT_SECONDS = 5
REPORT_SHARE = 0.02  # of the time, at most, as the report of a large sweep reads many folders

Report = dict[str, Any]


def rank_mark(rank: int) -> str:
    return f"[rank {rank}] "


def reports_among(lines: Iterable[str]) -> list[Report]:
    reports = []
    for line in lines:
        if line.startswith(REPORT_MARK):
            with suppress(ValueError):
                reports.append(json.loads(line.removeprefix(REPORT_MARK)))
    return reports


class Relay:
    def __init__(self, report_file: Path) -> None:
        self.report_file = report_file  # serves a machine that does see the volume
        self.reporter: Callable[[], Report] | None = None
        self._logs: dict[str, Tail] = {}  # by the mark that their lines get
        self._reported: Report = {}
        self._turn, self._ended = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def watch(self, run: RunFolder, plan: Plan, node: int) -> None:
        """Turns to the logs of this node in this run, from where they end now."""
        ranks = range(node * plan.procs_per_node, (node + 1) * plan.procs_per_node)
        marks = {run.agent_log(node): "[agent] ", **{run.rank_log(rank): rank_mark(rank) for rank in ranks}}
        if node == 0:
            marks[run.launcher_log] = ""
        with self._turn:
            self._pass_on()
            self._logs = {mark: Tail(path, size_of(path)) for path, mark in marks.items()}

    def say(self, text: str) -> None:
        with self._turn:
            self._pass_on()
            print(redact(text), flush=True)

    def _work(self) -> None:
        due = 0.0
        while not self._ended.wait(POLL_SECONDS):
            self._pass_on()
            started = time.monotonic()
            if started > due and self.reporter:
                self._report()
                due = started + max(REPORT_SECONDS, (time.monotonic() - started) / REPORT_SHARE)
        self._pass_on()
        self._reported = {}
        self._report()

    def _pass_on(self) -> None:
        with self._turn:
            for mark, tail in self._logs.items():
                with suppress(OSError):
                    for line in tail.lines():
                        print(mark + redact(line.decode(errors="replace")), flush=True)
                        self._reported = {}  # a reader looks for the report among the last lines

    def _report(self) -> None:
        with self._turn, suppress(OSError, TrainyardError):
            now, report = time.time(), self.reporter() if self.reporter else {}
            if report != self._reported:
                self._reported = report
                print(REPORT_MARK + json.dumps({"version": 1, "time": now, **report}), flush=True)
                write_json(self.report_file, {"time": now, **report})
