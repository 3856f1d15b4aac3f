"""Each reward runs in a process of its own, so that one which hangs or crashes is named, and takes nothing with it."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from trainyard.config.sections.training import TaskConfig
from trainyard.errors import RunFailed

LOADING_SECONDS = 1800
Question = dict[str, Any]
# Or a library in there would take the process for a rank.
_OF_A_RANK = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class _Process:
    def __init__(self, path: str | None, arguments: list[Any], seconds: float) -> None:
        self.name, self.seconds, self.is_loaded = f"The reward {path or 'model'}", seconds, False
        self.connection, theirs = Pipe()
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "trainyard_plugins.rollouts.rewards.worker", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env={name: value for name, value in os.environ.items() if name not in _OF_A_RANK},
            process_group=0,
        )
        theirs.close()
        self._send([path, arguments])

    def _send(self, message: object) -> None:
        with suppress(ConnectionError):  # its end shows when the answer is due
            self.connection.send_bytes(json.dumps(message).encode())

    def _receive(self, seconds: float, doing: str) -> dict[str, Any]:
        try:
            late = f"it gave no answer in {seconds:g} s. If it is only slow, raise task.reward_timeout_seconds"
            answer = json.loads(self.connection.recv_bytes()) if self.connection.poll(seconds) else {"problem": late}
        except (EOFError, ConnectionError):
            answer = {"problem": f"its process ended with the code {self.process.wait()}"}
        if "problem" in answer:
            self.close()
            raise RunFailed(f"{self.name} {doing}: {answer['problem']}.")
        return answer

    def answers(self, questions: list[Question]) -> list[dict[str, Any]]:
        if not self.is_loaded:
            self._receive(max(LOADING_SECONDS, self.seconds), "cannot be loaded")
            self.is_loaded = True
        self._send(questions)
        return [self._receive(self.seconds, f"failed on {question['about']}") for question in questions]

    def close(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError):  # with all that it has started
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Rewards:
    """Make it in the main thread: a process ends with the thread that started it."""

    def __init__(self, task: TaskConfig, device: str | None) -> None:
        """With no device, a reward model is left out."""
        named: list[tuple[str | None, list[Any]]] = [(path, [task.pattern]) for path in task.rewards]
        if task.reward_model and device:
            named.append((None, [task.reward_model, device]))
        processes = (_Process(path, arguments, task.reward_timeout_seconds) for path, arguments in named)
        self.processes = dict(zip(task.reward_names, processes, strict=False))

    def score(self, questions: list[Question]) -> list[list[dict[str, Any]]]:
        """Returns for each completion of each question its rewards by name, and what the functions have logged."""
        with ThreadPoolExecutor(max(1, len(self.processes))) as pool:
            answers = list(pool.map(lambda process: process.answers(questions), self.processes.values()))
        scores = [[dict[str, Any]() for _ in question["arguments"]["completions"]] for question in questions]
        for name, of_reward in zip(self.processes, answers, strict=True):
            for of_group, answer in zip(scores, of_reward, strict=True):
                for column, values in {name: answer["rewards"], **answer["logged"]}.items():
                    for one, value in zip(of_group, values, strict=False):
                        one[column] = value
        return scores

    def close(self) -> None:
        for process in self.processes.values():
            process.close()
