"""Runs commands in turn, each within its own limit, and writes one report."""

import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from signal import SIGINT, SIGKILL

PASSED = "passed"
GRACE_SECONDS = 5  # pytest prints its failures so far when it is interrupted


@dataclass(frozen=True)
class Check:
    name: str
    command: Sequence[str]
    limit_seconds: float


@dataclass(frozen=True)
class Outcome:
    check: Check
    verdict: str
    seconds: float = 0.0
    output: str = ""


def run_check(check: Check) -> Outcome:
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            check.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            code = process.wait(check.limit_seconds)
            verdict = PASSED if code == 0 else f"FAILED with exit code {code}"
        except subprocess.TimeoutExpired:
            verdict = "FAILED: out of time"
            os.killpg(process.pid, SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, SIGKILL)  # a rank that is left over would hold its GPU
            process.poll()
        log.seek(0)
        return Outcome(check, verdict, time.monotonic() - started, log.read())


def render(heading: str, outcomes: Sequence[Outcome]) -> str:
    lines = [heading, "", "| check | result | seconds |", "|---|---|---|"]
    lines += [f"| {outcome.check.name} | {outcome.verdict} | {outcome.seconds:.0f} |" for outcome in outcomes]
    for outcome in outcomes:
        command = shlex.join(outcome.check.command)
        lines += ["", f"## {outcome.check.name}", "", "```", f"$ {command}", outcome.output.rstrip(), "```"]
    return "\n".join(lines) + "\n"


def run_checks(checks: Sequence[Check], heading: str, report: Path) -> bool:
    """Returns whether all passed.

    The report is written after each check, so a run that is cut off leaves one too.
    """
    outcomes = [Outcome(check, "NOT RUN") for check in checks]
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text(render(heading, outcomes))
    for index, check in enumerate(checks):
        outcomes[index] = run_check(check)
        report.write_text(render(heading, outcomes))
        print(f"{check.name:<20}{outcomes[index].seconds:4.0f} s  {outcomes[index].verdict}", flush=True)
    return all(outcome.verdict == PASSED for outcome in outcomes)
