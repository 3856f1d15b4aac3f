"""Run folders of every released format must open and resume. Add to stored/, and never regenerate it."""

import hashlib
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

KEYS_IN_FORMAT_3 = (
    "Data(kind='chat', path='chats.jsonl', weights=(), column=None, encoding=None, token_dtype=None, seq_len=512, "
    "packing=True, tokenizer=None, chat_template=None, split_turns=False, added_tokens=(), quoted=None, as_chat=False, "
    "dataset=None, subset=None, revision=None, split='train', eval_split=None, max_records=None, eval_path=None, "
    "eval_fraction=0.0, cache_dir=None, _target_=None, args={})"
)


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
    stored["deepspeed"]["zero_optimization"]["parameter_alignment"] = True  # it moves weights, and changes none

    for _ in range(2):
        plan = plan_for(*SMALL, *WITH_FIXED_DEFAULTS[name], f"run.dir={name}")
        write_plan(plan, RunFolder(name))

        assert plan.learning.items() >= stored["learning"].items()
        assert plan.deepspeed == stored["deepspeed"]


def test_such_a_run_goes_on_with_its_own_tokens_where_they_would_be_prepared_otherwise_now(tmp_path, monkeypatch):
    """Format 3 learned NaN as a word."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(STORED / "fixed-defaults/chat", "chat")
    words = [*SMALL, *WITH_FIXED_DEFAULTS["chat"], "run.dir=chat", "data.cache_dir=cache"]
    shutil.copy(STORED / "fixed-defaults/chats.jsonl", tmp_path)
    own = Path(plan_for(*words).data.folder)
    Path("chats.jsonl").write_text('{"instruction": "Why?", "input": NaN, "output": "Yes"}')
    path = Path("chats.jsonl").absolute()
    stamp = (str(path), *(getattr(path.stat(), name) for name in ("st_size", "st_mtime_ns", "st_ctime_ns")))
    name = hashlib.sha256(f"(3, ({KEYS_IN_FORMAT_3}, [[{stamp}], [], []], 'bytes'))".encode()).hexdigest()[:24]
    stored = json.loads(Path("chat/plan.json").read_text())
    stored["data"]["folder"] = str(own := own.rename(own.with_name(name)))
    Path("chat/plan.json").write_text(json.dumps(stored))

    assert plan_for(*words).data.folder == str(own)
    shutil.rmtree(own)
    with pytest.raises(AssertionError, match="its files are unchanged, but the earlier version"):
        plan_for(*words)
