import json
from dataclasses import replace

import pytest

from trainyard import check
from trainyard.config.sections.data import Data
from trainyard.migrations import (
    FORMAT_2,
    FORMAT_3,
    axis_read_as_numbers,
    cache_description,
    sweep_reads_text_as_numbers,
    value_read_as_number,
)
from trainyard.plan import Plan

AS_THEN = Data(
    kind="text",
    path="é.txt",
    in_place=False,
    overlong="cut",
    keep_tail=False,
    split_turns=False,
    isolate_held_out=False,
)
FIRST_KEYS = (
    "kind='text', path='\\xe9.txt', weights=(), column=None, encoding=None, token_dtype=None, seq_len=64, "
    "packing=True, tokenizer=None, chat_template=None"
)
KEYS_SINCE_FORMAT_3 = (
    ", split_turns=False, added_tokens=(), quoted=None, as_chat=False, dataset=None, subset=None, revision=None, "
    "split='train', eval_split=None, max_records=None"
)
LAST_KEYS = ", eval_path=None, eval_fraction=0.0, cache_dir=None, _target_=None, args={}"


@pytest.mark.parametrize(("format", "keys"), [(FORMAT_2, ""), (FORMAT_3, KEYS_SINCE_FORMAT_3)])
def test_a_cache_folder_is_named_as_its_format_named_it(format, keys):
    expected = f"({format}, (Data({FIRST_KEYS}{keys}{LAST_KEYS}), [1], 'bytes'))"

    assert cache_description(format, AS_THEN, [1], "bytes") == expected
    assert cache_description(format, replace(AS_THEN, keep_tail=True), [1], "bytes") == ""


def test_a_stored_plan_keeps_its_advice_and_its_fallbacks(tmp_path):
    check([]).plan.save(path := tmp_path / "plan.json")
    stored = json.loads(path.read_text())
    del stored["memory_fix"]
    stored["leaner"] = {"train.recompute": True}
    stored["fallbacks"] = [{"changes": {"train.recompute": True}, "leaner": {"sharding.stage": 3}}]
    path.write_text(json.dumps(stored))

    plan = Plan.load(path)

    assert (plan.memory_fix, plan.in_next_layout().memory_fix) == ({"train.recompute": True}, {"sharding.stage": 3})


def test_only_the_first_sweeps_read_text_as_numbers(tmp_path):
    assert sweep_reads_text_as_numbers(tmp_path, {"axes": []})
    assert not sweep_reads_text_as_numbers(tmp_path, {})
    assert not sweep_reads_text_as_numbers(tmp_path, {"axes": [], "chooses": True})
    (tmp_path / ".named-as-typed").touch()
    assert not sweep_reads_text_as_numbers(tmp_path, {"axes": []})

    assert value_read_as_number("cluster.env.A", "8.10") == "8.1"
    assert axis_read_as_numbers("cluster.env.A=8.10,9") == axis_read_as_numbers("cluster.env.A=8.1,9")
