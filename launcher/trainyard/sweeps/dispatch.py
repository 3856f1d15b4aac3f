"""Runs a sweep's points from this process: on this machine, over ssh, or in an allocation."""

import shlex
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TextIO

from trainyard.clusters import Cluster
from trainyard.errors import TrainyardError
from trainyard.launch.output import open_log
from trainyard.launch.start import forget_earlier_launch, write_plan
from trainyard.launch.supervisor import supervise
from trainyard.plan import Plan
from trainyard.redaction import redact
from trainyard.runs.folder import RunFolder, RunResult
from trainyard.runs.lock import FolderLock
from trainyard.sweeps.folder import Point, SweepFolder
from trainyard.sweeps.halving import Halving
from trainyard.sweeps.metric import value_of
from trainyard.sweeps.shares import Shares, Unit

POLL_SECONDS = 0.05


class Dispatcher:
    """Only the calling thread plans points and prints. Each point that runs has a thread that supervises it."""

    def __init__(
        self,
        folder: SweepFolder,
        shares: Shares,
        plan_for: Callable[[str], tuple[Point, Plan]],
        on_end: Callable[[str], None],
        signals: list[int],
        stream: TextIO,
        halving: Halving | None = None,
    ) -> None:
        self.halving = halving
        self.folder, self.record, self.shares = folder, folder.read(), shares
        self.plan_for, self.on_end, self.signals, self.stream = plan_for, on_end, signals, stream
        self.running: dict[Future[RunResult], tuple[Point, list[Unit]]] = {}
        self.failures = 0

    def run(self, names: Sequence[str]) -> None:
        with ThreadPoolExecutor(self.shares.most_at_once, "point") as threads:
            try:
                while names:
                    self._start_all(deque(names), threads)
                    while self.running:
                        self._reap()
                    names = self._next_rung()
            except BaseException:
                self.signals.append(signal.SIGTERM)  # or leaving would wait for the points' last steps
                raise
        if self.failures >= self.record.max_failures:
            self._say(f"{self.failures} points have failed, which is sweep.max_failures. No more were started.")

    def _next_rung(self) -> list[str]:
        names = self.halving.advance() if self.halving and self._may_start() else []
        if names:
            self._say(f"\nGoing on with {len(names):,} of {len(self.record.names):,}.")
        return names

    def _start_all(self, waiting: deque[str], threads: ThreadPoolExecutor) -> None:
        while waiting and self._may_start():
            # A search learns from what has ended, so it is asked no earlier than it must be.
            if len(self.running) >= self.shares.most_at_once or (self.running and self.shares.is_full):
                self._reap()
                continue
            point, plan = self.plan_for(waiting.popleft())
            if self.halving:
                plan = self.halving.with_pause(plan)
            share = self._wait_for_share(plan)
            if self._may_start() and share:
                self._say(f"{point.name}  started   {shlex.join(point.changes)}")
                future = threads.submit(_run_point, plan, self.folder.point(point.name), share[0], self.signals)
                self.running[future] = point, share[1]

    def _wait_for_share(self, plan: Plan) -> tuple[Cluster, list[Unit]] | None:
        while self._may_start():
            if share := self.shares.take(plan):
                return share
            self._reap()
        return None

    def _may_start(self) -> bool:
        stopped = self.signals or self.folder.cancel_request.exists()
        return not stopped and self.failures < self.record.max_failures

    def _reap(self) -> None:
        time.sleep(POLL_SECONDS)
        for future in [future for future in self.running if future.done()]:
            point, units = self.running.pop(future)
            self.shares.give_back(units)
            result = future.result()
            if result.state == "failed":
                self.failures += 1
            self.on_end(point.name)
            value = value_of(self.folder.point(point.name), self.record.metric)
            metric = "" if value is None else f", {self.record.metric} {value:.5g}"
            outcome = result.error or f"step {result.step}{metric}"
            state: str = result.state
            if self.halving and state == "stopped":
                state, why = self.halving.standing(point.name)
                outcome = why or outcome
            self._say(f"{point.name}  {state:9} {outcome}")

    def _say(self, text: str) -> None:
        print(text, file=self.stream, flush=True)


def _run_point(plan: Plan, run: RunFolder, cluster: Cluster, signals: list[int]) -> RunResult:
    try:
        with FolderLock(run.lock) as lock:
            forget_earlier_launch(run)
            write_plan(plan, run)
            with open_log(run.launcher_log) as log:
                result = supervise(plan, run, cluster, lock, log, signals)
                print(f"The run is {result.state}.", result.error or "", file=log)
                return result
    except (TrainyardError, OSError) as error:
        return RunResult(dir=run.path, state="failed", error=redact(str(error)), exit_code=1)
