"""The kubectl program, so that the user's kubeconfig, contexts and login plugins apply."""

import json
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trainyard.errors import Refused

COMMAND_SECONDS = 120


@dataclass(frozen=True)
class Kubectl:
    context: str | None = None
    namespace: str | None = None
    seconds: float = COMMAND_SECONDS

    def run(self, *words: str, given: str = "", warn: Callable[[str], None] = lambda line: None) -> str:
        place = [f"--{name}={getattr(self, name)}" for name in ("context", "namespace") if getattr(self, name)]
        try:
            done = subprocess.run(
                ["kubectl", *place, *words],
                input=given,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=self.seconds,
                start_new_session=True,  # Ctrl-C must not lose a job that was accepted
            )
        except subprocess.TimeoutExpired as error:
            raise Refused(f"kubectl got no answer in {self.seconds} s. Try `kubectl cluster-info`.") from error
        except OSError as error:
            raise Refused(f"kubectl could not be run: {error.strerror}. Install it, and put it on PATH.") from error
        said = [line for line in done.stderr.splitlines() if "Unhandled Error" not in line]  # one for each retry
        if done.returncode:
            raise Refused(f"kubectl says: {' '.join(said).removeprefix('error: ').rstrip('. ')}.")
        for line in dict.fromkeys(said):
            warn(line.removeprefix("Warning: "))
        return done.stdout

    def get(self, kind: str, name: str) -> dict[str, Any] | None:
        answer = self.run("get", "--ignore-not-found", "--output=json", kind, "--", name)
        return json.loads(answer) if answer.strip() else None

    def select(self, kind: str, selector: str) -> list[dict[str, Any]]:
        return json.loads(self.run("get", kind, selector, "--output=json"))["items"]

    def create(
        self, objects: Sequence[dict[str, Any]], *options: str, warn: Callable[[str], None] = lambda line: None
    ) -> str:
        """The objects go through a pipe, as they may hold secrets."""
        given = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.run("create", "--validate=strict", "--filename=-", *options, given=given, warn=warn)

    def current_context(self) -> str | None:
        if self.context or not shutil.which("kubectl"):
            return self.context
        return self.run("config", "view", "--output=jsonpath={.current-context}") or None

    def knows_a_cluster(self) -> bool:
        """Without one, kubectl would try a port of this machine. Inside a pod it needs no kubeconfig."""
        return bool(shutil.which("kubectl") and (self.current_context() or "KUBERNETES_SERVICE_HOST" in os.environ))
