"""Runs whose tokens were prepared in the earlier cache format: right data resumes, and wrong data is named as such."""

import hashlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tests.data.preparing import chat, plan_of, refusal, report_for, write_lines
from trainyard.plan import Plan
from trainyard_plugins.export.sources import Sources
from trainyard_plugins.export.tokenizer import run_tokenizer, stop_token_ids

STORED_RUN = next((Path(__file__).parents[1] / "product" / "stored").glob("format-*")) / "run"
RIGHT = chat("q", "a", "r", "b")
MARKED = {"messages": [{**message, "loss": message["content"] == "b" or None} for message in RIGHT["messages"]]}
MARKED["messages"][1]["loss"] = False
# What that format gave for RIGHT, and for any record that adds to it what was not read then.
EARLIER_DIGEST = "a15b718d04191d19cce86df19a63eb2bda8ae1cc7fbb6566cac2140586d989fd"


def earlier_folder_name(path):
    keys = (
        f"Data(kind='chat', path={str(path)!r}, weights=(), column=None, encoding=None, token_dtype=None, seq_len=64, "
        "packing=True, tokenizer=None, chat_template=None, eval_path=None, eval_fraction=0.0, cache_dir=None, "
        "_target_=None, args={})"
    )
    stat = path.stat()
    stamp = (str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    return hashlib.sha256(f"(2, ({keys}, [[{stamp}], [], []], 'bytes'))".encode()).hexdigest()[:24]


@pytest.fixture
def earlier_run(tmp_path):
    """Gives the arguments that resume a run folder as that format left it for one record."""

    def make(record):
        shutil.copytree(STORED_RUN, folder := tmp_path / "run")
        right = write_lines(tmp_path / "right.jsonl", [RIGHT])
        plan_of("chat", right, "train.steps=100", seq_len=64).save(folder / "plan.json")
        path, plan = write_lines(tmp_path / "a.jsonl", [record]), json.loads((folder / "plan.json").read_text())
        plan["data"] = {"folder": f"/gone/{earlier_folder_name(path)}", "samples": 1, "vocab": 257}
        plan["data"]["digest"] = plan["learning"]["data.path"] = EARLIER_DIGEST
        del plan["course"], plan["chosen"], plan["config"]["data.keep_tail"], plan["config"]["data.allow_missing"]
        for key in ("data.split_turns", "data.added_tokens", "data.overlong", "data.isolate_held_out", "data.in_place"):
            del plan["learning"][key], plan["config"][key]
        (folder / "plan.json").write_text(json.dumps(plan))
        return "chat", path, f"run.dir={folder}"

    return make


def test_data_that_was_right_resumes(earlier_run):
    report = report_for(*earlier_run(RIGHT), seq_len=64)

    assert report.ok and report.draft.facts.run.saved_step == 3


@pytest.mark.parametrize("record", [MARKED, {**RIGHT, "label": False}], ids=["corrected", "refused"])
def test_a_run_whose_data_was_wrong_is_told_so_with_how_to_go_on(earlier_run, tmp_path, record):
    message = refusal(*earlier_run(record), seq_len=64)

    assert "earlier version of Trainyard" in message and "wrongly" in message and "were others" not in message
    assert f"run.dir=NEW_FOLDER train.init_from={tmp_path / 'run'}" in message


def test_files_that_changed_since_are_not_blamed_on_the_earlier_version_alone(earlier_run):
    kind, path, folder = earlier_run(RIGHT)
    write_lines(path, [chat("q", "another answer")])

    assert f"its tokens were others than those of {path}. If the data is the same" in refusal(
        kind, path, folder, seq_len=64
    )


def test_the_export_knows_the_stop_tokens_and_added_tokens_without_the_cache(tmp_path, make_tokenizer):
    folder, path = make_tokenizer(eos_token="<|endoftext|>"), write_lines(tmp_path / "a.jsonl", [chat("q", "<new>")])
    plan = plan_of(
        "chat", path, f"data.tokenizer={folder}", "data.added_tokens=['<new>']", "model.vocab=512", seq_len=64
    )
    plan.save(tmp_path / "plan.json")
    shutil.rmtree(plan.data.folder)
    stored = Plan.load(tmp_path / "plan.json")
    earlier = replace(stored, data=replace(stored.data, format=2, stop_tokens=[]))

    tokenizer = run_tokenizer(stored.config, Sources(None, str(folder), None))

    assert tokenizer.encode("<new>", add_special_tokens=False) == [plan.data.vocab - 1] == [len(tokenizer) - 1]
    assert stop_token_ids(stored, tokenizer) == stop_token_ids(earlier, tokenizer) == [2]
    assert stop_token_ids(plan_of("text", write_lines(path, [{"text": "x" * 99}])), tokenizer) == []
