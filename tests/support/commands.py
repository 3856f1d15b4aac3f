"""The command line, as a user runs it."""

import json
import subprocess
import sys
import time
from pathlib import Path

COMMAND = [sys.executable, "-m", "trainyard"]


def trainyard(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=600, **options)


def start(*words, **options):
    pipe = subprocess.PIPE
    return subprocess.Popen([*COMMAND, *map(str, words)], stdout=pipe, stderr=pipe, text=True, **options)


def succeeded(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def metrics(run):
    path = Path(run, "metrics.jsonl")
    whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in whole_lines]


def losses(run):
    return [record["loss"] for record in metrics(run)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result
