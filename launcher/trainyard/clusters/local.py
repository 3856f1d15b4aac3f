"""Ranks on this machine."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trainyard.clusters import Job
from trainyard.resolver.plan import Plan
from trainyard.runs.folder import RunFolder

AGENT_EXIT_SECONDS = 10


class LocalCluster:
    def __init__(self, job: str | None = None) -> None:
        """`job` is the "module:function" that each rank runs, in place of training."""
        self.job = job

    @contextmanager
    def start(self, plan: Plan, folder: RunFolder) -> Iterator[Job]:
        # -P: a file of the user's in the working folder must not shadow a module of ours or of torch's.
        command = [sys.executable, "-P", "-m", "trainyard_plugins.agent", str(folder.path)]
        command += [self.job] if self.job else []
        with folder.agent_log(0).open("ab") as log:
            # The agent ends when its input closes, so also when this process is killed.
            # In a session of its own, it does not get the terminal's Ctrl-C.
            agent = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        try:
            yield agent
        finally:
            try:
                agent.communicate(timeout=AGENT_EXIT_SECONDS)
            except subprocess.TimeoutExpired:
                agent.kill()
                agent.wait()
