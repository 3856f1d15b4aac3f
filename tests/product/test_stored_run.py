"""Run folders of every released format must open and resume. Add to stored/, and never regenerate it."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.commands import losses, succeeded, trainyard
from tests.support.plans import plan_for
from trainyard.launch.start import write_plan
from trainyard.runs.folder import RunFolder

STORED = Path(__file__).parent / "stored"


@pytest.mark.parametrize("stored", sorted(STORED.glob("format-*")), ids=lambda path: path.name)
def test_it_resumes_on_another_layout_with_the_losses_of_the_unbroken_run(stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    expected = json.loads((stored / "unbroken.json").read_text())
    again = ["--config-dir", "run", "train.steps=6", "parallel.tp=1", "cluster.procs_per_node=1"]

    before = json.loads(succeeded(trainyard("status", "--json", "run", cwd=tmp_path)).stdout)
    result = succeeded(trainyard("train", *again, cwd=tmp_path))

    assert before["step"] == 3
    assert "Resuming after step 3" in result.stdout
    assert losses(tmp_path / "run") == pytest.approx(expected["losses"], rel=1e-4)


SMALL = ["model.hidden=16", "model.layers=1", "model.heads=2", "model.kv_heads=1", "checkpoint.every=96"]
# The chats have a weight that cannot be followed, and most are cut at 512 tokens. The text has an end left over.
WITH_FIXED_DEFAULTS = {
    "chat": ["data=chat", "data.path=chats.jsonl", "precision=bf16", "batch.micro_size=12"],
    "text": ["data=text", "data.path=text.txt"],
}


@pytest.fixture
def fixed_defaults(tmp_path, monkeypatch):
    """Runs that were stopped at step 96 of the 100 that every run had, before unset keys were chosen."""
    shutil.copytree(STORED / "fixed-defaults", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads((tmp_path / "unbroken.json").read_text())


@pytest.mark.parametrize(("name", "tolerance"), [pytest.param("chat", 2e-3, marks=pytest.mark.slow), ("text", 1e-5)])
def test_the_same_command_resumes_a_run_that_had_fixed_defaults(fixed_defaults, name, tolerance):
    succeeded(trainyard("train", *SMALL, *WITH_FIXED_DEFAULTS[name], f"run.dir={name}"))

    assert losses(name)[-4:] == pytest.approx(fixed_defaults[name], rel=tolerance)


@pytest.mark.parametrize("name", WITH_FIXED_DEFAULTS)
def test_such_a_run_keeps_its_tokens_and_values_through_any_number_of_resumes(fixed_defaults, name):
    stored = json.loads(Path(name, "plan.json").read_text())

    for _ in range(2):
        plan = plan_for(*SMALL, *WITH_FIXED_DEFAULTS[name], f"run.dir={name}")
        write_plan(plan, RunFolder(name))

        assert plan.learning.items() >= stored["learning"].items()
        assert plan.deepspeed == stored["deepspeed"]
