"""The manual's commands, run in a folder that holds the files they name."""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

from tests.support.commands import metrics, succeeded, trainyard
from tests.support.vision import chat, picture
from trainyard.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"  # test_tutorial.py runs it
PRETRAINING = ROOT / "docs/pretraining.md"
# These need a cluster, an account or many minutes. Their own tests run them, and here they are only checked.
ONLY_CHECKED = re.compile(r"cluster=(slurm|kubernetes|ssh|torchrun)|tracker=|model\.path=|^trainyard sweep")
# test_installs.py, test_export.py and test_store.py
ELSEWHERE = re.compile(r"examples/digits|^trainyard export|s3://")
BRIEF = ["train.epochs=null", "train.steps=2", "batch.global_size=2"]


def blocks(page, language=r"\w*"):
    every = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for name, text in every if re.fullmatch(language, name)]


def commands(page):
    lines = (line.removeprefix("$ ") for block in blocks(page) for line in block.replace("\\\n", " ").splitlines())
    return [line for line in lines if line.startswith("trainyard ") and not ELSEWHERE.search(line)]


WITH_COMMANDS = [page for page in PAGES if page not in (TUTORIAL, PRETRAINING) and commands(page)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    text = (ROOT / "launcher/trainyard/sample.txt").read_text()
    zero = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": True}, "train_batch_size": 64}
    files = {
        "book.txt": text,
        "books/a/b.txt": text * 9,
        "hostfile": "a slots=8\nb slots=8\n",
        "ds_config.json": json.dumps(zero),
        "sums.jsonl": "".join(f'{{"question": "{n} + 1?", "answer": "{n + 1}"}}\n' for n in range(20)),
        "pictures.jsonl": f"{json.dumps(chat(0, 1))}\n" * 8,
    }
    for page in PAGES:  # a YAML example says in its first line where it goes
        for block in blocks(page, "yaml"):
            if found := re.match(r"# (conf/\S+\.yaml)", block):
                files[found[1]] = block
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    shutil.copy(ROOT / "tests/support/chat.jsonl", tmp_path / "chats.jsonl")
    shutil.copy(ROOT / "tests/support/pairs.jsonl", tmp_path)
    picture(0).save(tmp_path / "0-0.png")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_COMMANDS, ids=lambda page: page.name)
def test_the_commands_of_a_page_work(page, folder, capsys):
    for line in commands(page):
        line, _, output = line.partition(" > ")
        name, *words = shlex.split(line, comments=True)[1:]
        if name in ("train", "sweep") and ONLY_CHECKED.search(line):
            words = [word for word in words if word != "--wait" and not word.startswith("run.dir=")]
            name, words = ("sweep", ["--dry-run", *words]) if name == "sweep" else ("check", words)
        if name == "train":
            words += BRIEF
        if name in ("train", "verify"):
            succeeded(trainyard(name, *words, cwd=folder))
            continue
        with chdir(folder):
            assert main([name, *words]) == 0, line
        printed = capsys.readouterr().out
        assert printed
        if output:
            (folder / output).write_text(printed)


@pytest.mark.slow
def test_pretraining_goes_from_a_sweep_to_an_export_in_miniature(tmp_path):
    for name in ("web", "code"):
        (tmp_path / name).mkdir()
        np.save(tmp_path / name / "0.npy", np.random.default_rng(len(name)).integers(240, 257, 10**5, "<u2"))
    smaller = {
        "=gpt2": "=bytes",
        "=2e9": "=128",
        "=1.1e11": "=384",
        "256,512": "32,64",
        "1e-3,2e-3,4e-3,": "",
        "=8 ": "=2 ",
    }
    small = "model.layers=1 data.seq_len=16 batch.global_size=4 schedule.warmup_steps=1"
    small += " ~cluster.gpu cluster.procs_per_node=1"
    text, printed = blocks(PRETRAINING)[0].replace("\\\n", " "), []
    for old, new in smaller.items():
        text = text.replace(old, new)
    text = text.replace("pretrain_1b", f"pretrain_1b {small}").replace(
        "=4e-3", "=4e-3 model.hidden=128 train.tokens=256"
    )

    for line in text.splitlines():
        printed.append(succeeded(trainyard(*shlex.split(line)[1:], cwd=tmp_path)).stdout)

    assert "The best point with model.hidden=64" in printed[0]
    assert [record["lr"] for record in metrics(tmp_path / "runs/decay")] == pytest.approx([4e-3, 2.2e-3])
    assert "the mean of steps 4, 6" in printed[-1]


@pytest.mark.slow
def test_the_python_example_works(tmp_path):
    (program,) = (block for block in blocks(ROOT / "docs/plugins.md", "python") if block.startswith("import trainyard"))

    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)

    assert succeeded(result).stdout.startswith("False ['parallel.tp=2']")
    assert len(list(tmp_path.glob("runs/*/checkpoints/step-00000003"))) == 1


@pytest.mark.slow
def test_the_worked_examples_of_plugins_train_together_as_one_plain_process(tmp_path):
    words = ["cluster.procs_per_node=2", "sharding.stage=3", "optimizer.lr=0.1", "batch.global_size=8"]
    for block in blocks(ROOT / "docs/plugins.md", "python"):
        if found := re.match(r"# (\w+\.py); (.*)", block):
            (tmp_path / found[1]).write_text(block)
            words += found[2].split()
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}}

    succeeded(trainyard("train", *words, "train.steps=60", "run.dir=run", **options))

    first, *_, last = metrics(tmp_path / "run")
    assert first["loss"] == pytest.approx(256 / 257 * math.log(257))
    assert first["sure"] == 0 < last["sure"]
    assert "Yes: this trains" in succeeded(trainyard("verify", *words, **options)).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())

    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_sections_name_headings(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text()):
        target = page.parent / (file or page.name)
        headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE)

        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tests_that_a_page_names_exist(page):
    named = re.findall(r"(?<![\w/])tests/[\w/]+(?:\.py)?", page.read_text())

    assert [path for path in named if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()] == []


def test_the_table_of_cases_names_tests_that_exist():
    rows = [line for line in (ROOT / "tests/cases.md").read_text().splitlines() if line.startswith("| [")]

    for row in rows:
        named = re.findall(r"`([\w/]+\.py)::(\w+)`", row)
        assert named, row
        for file, name in named:
            assert f"\ndef {name}(" in (ROOT / "tests" / file).read_text(), name
    assert rows
