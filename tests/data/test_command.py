"""`trainyard data`, and what `trainyard train` says of bad data."""

import json
import os
import pty
import subprocess
import sys

import pytest

from tests.data.preparing import chat, write_lines
from tests.support.commands import COMMAND, succeeded, trainyard
from trainyard.cli import main
from trainyard.resolver.checker import Checker


@pytest.fixture
def asked(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [chat("Why?", "Voilà\x1b."), chat("q", "x" * 99)])
    return ["data", "data=chat", f"data.path={path}", "data.seq_len=40", "data.overlong=cut"]


def test_the_preview_marks_masked_tokens_without_colour(asked, capsys):
    assert main(asked) == 0

    shown = capsys.readouterr().out
    assert "[[user:\nWhy?\nassistant:\n]]Voilà\\x1b.<|endoftext|>" in shown
    assert "truncated  1 records, losing 78 tokens" in shown
    assert "packing    88.8% of 2 sequences of 40 tokens" in shown


def test_the_counts_come_as_json(asked, capsys):
    assert main([*asked, "--json", "--held-out", "data.eval_fraction=0.5"]) == 0

    shown = json.loads(capsys.readouterr().out)
    assert shown["train"] == {"rows": 1, "tokens": 40, "counted_tokens": 22, "packing_efficiency": 1}
    assert shown["preview"][0]["documents"][0][1] == {"text": "Voilà\x1b.<|endoftext|>", "tokens": 9, "counted": True}


def test_a_terminal_gets_a_progress_bar_and_colour(asked):
    ours, theirs = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}

    subprocess.run([*COMMAND, *asked], stdout=theirs, stderr=theirs, env=environment, timeout=120, check=True)

    shown = os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    assert "Preparing data" in shown
    assert "\033[2;33muser:" in shown


def test_preparing_bytes_imports_neither_torch_nor_transformers_and_prints_in_any_locale(asked):
    script = (
        "import sys; from trainyard.cli import main; assert main(sys.argv[1:]) == 0; "
        "print({'torch', 'transformers'} & {*sys.modules})"
    )
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}

    result = subprocess.run([sys.executable, "-c", script, *asked], capture_output=True, text=True, env=environment)

    assert succeeded(result).stdout.endswith("set()\n")


def test_a_broken_record_ends_the_launch_before_a_run_folder_exists(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "fine"}\n{"text": oops}\n')

    result = trainyard("train", "data=text", f"data.path={path}", f"run.dir={tmp_path}/run")

    assert result.returncode == 2
    assert result.stderr.startswith(f"error: {path}:2: ")
    assert result.stderr.count("\n") == 1
    assert not (tmp_path / "run").exists()


def test_a_launch_prepares_the_data_before_any_rank_exists(asked, tmp_path):
    assert Checker().check(asked[1:]).draft.facts.data.prepared is None

    succeeded(trainyard("train", *asked[1:], "cluster=torchrun", "cluster.nodes=2", f"run.dir={tmp_path}/run"))

    assert Checker().check(asked[1:]).draft.facts.data.prepared.samples == 2
    assert not list(tmp_path.glob("run/logs/*"))
