"""Runs a sweep's points from this process: on this machine, over ssh, or in an allocation."""

import shlex
import signal
import time
from collections.abc import Sequence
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
from trainyard.sweeps.metric import value_of
from trainyard.sweeps.policy import Policy
from trainyard.sweeps.shares import Shares, Unit

POLL_SECONDS = 0.05


class Dispatcher:
    """Only the calling thread plans points and prints. Each point that runs has a thread that supervises it."""

    def __init__(self, policy: Policy, shares: Shares, signals: list[int], stream: TextIO) -> None:
        self.policy, self.shares, self.signals, self.stream = policy, shares, signals, stream
        self.folder, self.record = policy.folder, policy.record
        self.running: dict[Future[RunResult], tuple[str, list[Unit]]] = {}

    def run(self, names: Sequence[str]) -> None:
        with ThreadPoolExecutor(self.shares.most_at_once, "point") as threads:
            try:
                while names:
                    self._start_all(names, threads)
                    while self.running:
                        self._reap()
                    names = [] if self.signals else self.policy.next_rung()
                    if names:
                        self._say(f"\nGoing on with {len(names):,} of {len(self.record.names):,}.")
            except BaseException:
                self.signals.append(signal.SIGTERM)  # or leaving would wait for the points' last steps
                raise
        if self.policy.has_failed_too_often():
            self._say(
                f"{self.record.max_failures} points have failed, which is sweep.max_failures. No more were started."
            )

    def _start_all(self, names: Sequence[str], threads: ThreadPoolExecutor) -> None:
        for name in names:
            while len(self.running) >= self.shares.most_at_once or (self.running and self.shares.is_full):
                self._reap()
            if self.signals or not self.policy.may_start():
                return
            point, plan = self.policy.plan(name)
            while not (share := self.shares.take(plan)):
                self._reap()
            if self.signals or not self.policy.may_start():
                return
            self._say(f"{name}  started   {shlex.join(point.changes)}")
            future = threads.submit(_run_point, plan, self.folder.point(name), share[0], self.signals)
            self.running[future] = name, share[1]

    def _reap(self) -> None:
        time.sleep(POLL_SECONDS)
        for future in [future for future in self.running if future.done()]:
            (name, units), result = self.running.pop(future), future.result()
            self.shares.give_back(units)
            self.policy.point_ended(name, result.state)
            value = value_of(self.folder.point(name), self.record.metric)
            metric = "" if value is None else f", {self.record.metric} {value:.5g}"
            halving = self.policy.halving if result.state == "stopped" else None
            state, why = halving.state_of(name) if halving else (result.state, None)
            self._say(f"{name}  {state:9} {why or result.error or f'step {result.step}{metric}'}")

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
