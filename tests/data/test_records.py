"""Whatever a file says about the loss is followed, refused or reported."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.preparing import chat, corpus_of, each_in_a_file, learned, refusal, report_for, shown, write_lines

WITH_CALLS = (
    "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
    "{% for call in m.tool_calls %}!{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{{ 'assistant:' if add_generation_prompt }}"
)
QUESTION, ANSWER = chat("q", "a")["messages"]
ONLY_THE_ANSWER = "user:\nq\nassistant:\n[a$]"


@pytest.fixture
def with_calls(tmp_path):
    (file := tmp_path / "calls.jinja").write_text(WITH_CALLS)
    return f"data.chat_template={file}"


def calling(name, **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [QUESTION, {"role": "assistant", "tool_calls": [call]}]}


def test_other_tools_marks_leave_an_answer_out(tmp_path):
    leave_out = [{"loss": False}, {"train": False}, {"training": "false"}, {"masked": True}, {"loss_mask": "0e0"}]
    keep = [{"loss": True}, {"weight": 1.0}, {"masked": False}, {"loss": None}]
    records = [{"messages": [QUESTION, {**ANSWER, **mark}, QUESTION, ANSWER]} for mark in (*leave_out, *keep)]

    documents, said = shown("chat", write_lines(tmp_path / "a.jsonl", records))

    assert [text.count("[a$]") for text in documents] == [1] * len(leave_out) + [2] * len(keep)
    assert said == ""


def test_a_mark_on_the_record_leaves_all_of_it_out(tmp_path):
    records = [
        {**chat("q", "a"), "mask": "User"},
        {**chat("q", "b"), "mask": "Assistant"},
        {**chat("q", "c"), "weight": 0},
    ]

    documents, said = shown("chat", write_lines(tmp_path / "a.jsonl", records))

    assert documents == [ONLY_THE_ANSWER]
    assert "2 of 3 records" in said


@pytest.mark.parametrize(
    ("record", "missing", "expected"),
    [
        ({"messages": [QUESTION, {**ANSWER, "weight": 0.01}]}, "marks", "the first is weight at"),
        ({"messages": [QUESTION, {**ANSWER, "weight": -1}]}, "marks", "the first is weight at"),
        ({"messages": [{**QUESTION, "train": True}, ANSWER]}, "marks", "the first is train at"),
        ({"messages": [QUESTION, {**ANSWER, "train_detail": [{"end_offset": 1}]}]}, "marks", "is train_detail at"),
        ({"messages": [QUESTION, {**ANSWER, "content": [{"text": "a", "loss": False}]}]}, "marks", "is loss at"),
        ({"messages": [QUESTION, ANSWER], "reasoning": "hm"}, "fields", "the first is reasoning at"),
        ({"system": "b", "messages": [{"role": "system", "content": "c"}, QUESTION, ANSWER]}, "fields", "is system at"),
        ({"messages": [QUESTION, {"role": "asistant", "content": "b"}, ANSWER]}, "roles", "unknown role"),
    ],
)
def test_what_cannot_be_followed_is_refused_with_its_place_and_the_key_that_allows_it(
    tmp_path, record, missing, expected
):
    path = write_lines(tmp_path / "a.jsonl", [chat("q", "a"), record])

    refused = refusal("chat", path, seq_len=400)
    _, said = shown("chat", path, f"data.allow_missing=[{missing}]")

    assert expected in refused and "a.jsonl:2" in refused and f"data.allow_missing=[{missing}]" in refused
    assert expected in said


def test_a_special_token_in_a_message_is_reported_with_its_place(tmp_path):
    _, said = shown("chat", write_lines(tmp_path / "a.jsonl", [chat("q", "a"), chat("q", "a<|endoftext|>")]))

    assert "special token in a message; the first is <|endoftext|> at" in said and "a.jsonl:2" in said


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({**chat("q", "a"), "chosen": [QUESTION, ANSWER], "rejected": [QUESTION, ANSWER]}, "data.column=chosen"),
        ({"prompt": "q", "completion": "a", "label": False}, "an answer to avoid"),
        ({**chat("<video>q", "a"), "videos": ["cat.mp4"]}, "holds 'videos'"),
        ({**chat("<image>q", "a"), "images": ["cat.png"]}, "Name a vision-language model"),
    ],
)
def test_a_record_for_another_task_is_refused_with_the_cause(tmp_path, record, expected, suffix):
    write_lines(tmp_path / "a.jsonl", [record])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")

    assert expected in refusal("chat", tmp_path / f"a.{suffix}")


def test_the_better_answers_of_pairs_can_be_chosen_and_keep_their_prompts(tmp_path):
    records = [
        {"prompt": "q", "chosen": "a", "rejected": "b"},
        {"prompt": [QUESTION], "chosen": [ANSWER], "rejected": [ANSWER]},
        {"prompt": "q", "chosen": [QUESTION, ANSWER], "rejected": [QUESTION, ANSWER]},
        {"conversations": [{"from": "human", "value": "q"}], "chosen": {"from": "gpt", "value": "a"}, "rejected": "b"},
    ]

    assert shown("chat", each_in_a_file(tmp_path, records), "data.column=chosen") == (
        [ONLY_THE_ANSWER] * 4,
        "",
    )


def test_function_turns_are_calls_in_the_form_of_the_template(tmp_path, with_calls):
    one, two = (json.dumps({"name": "f", "arguments": {"x": x}}) for x in (1, 2))
    forms = [
        [("function_call", f"[{one}, {two}]")],
        [("tool_call", one), ("tool_call", f"<tool_call>{two}</tool_call>")],
    ]
    turns = [[("human", "q"), *form, ("observation", "3"), ("gpt", "a")] for form in forms]
    records = [{"conversations": [{"from": speaker, "value": text} for speaker, text in turn]} for turn in turns]
    path = write_lines(tmp_path / "a.jsonl", records)

    documents, said = shown("chat", path, "data.allow_missing=tools")

    assert not report_for("chat", path, seq_len=400).ok
    assert shown("chat", path, with_calls) == ([f"user:q$assistant:[!{one}!{two}$]tool:3$assistant:[a$]"] * 2, "")
    assert f"[[{one}, {two}]$]" in documents[0] and "2 function turn(s) are learned as plain answers" in said


def test_parts_that_keep_their_text_in_another_field_are_read(tmp_path, with_calls):
    call = json.dumps({"name": "f", "arguments": {}})
    parts = [{"type": "text", "value": "a"}, {"type": "tool_call", "value": call}]
    record = {"messages": [{**QUESTION, "content": [{"type": "text", "content": "q"}]}, {**ANSWER, "content": parts}]}

    assert shown("chat", write_lines(tmp_path / "a.jsonl", [record]), with_calls) == (
        [f"user:q$assistant:[a!{call}$]"],
        "",
    )


def test_the_nulls_that_parquet_adds_are_not_learned_and_those_of_a_copy_are_reported(tmp_path, with_calls):
    records = [{**calling(name, **{name: 1}), "tools": [{"name": name, "parameters": {name: "int"}}]} for name in "fg"]
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")

    from_parquet = shown("chat", tmp_path / "a.parquet", with_calls)
    _, about_the_copy = shown("chat", write_lines(tmp_path / "copy.jsonl", table.to_pylist()), with_calls)

    assert from_parquet == shown("chat", write_lines(tmp_path / "a.jsonl", records), with_calls)
    assert "2 record(s) teach tool calls with null arguments" in about_the_copy


def test_a_null_that_the_tool_declares_is_learned(tmp_path, with_calls):
    record = {**calling("f", x=None), "tools": [{"name": "f", "parameters": {"properties": {"x": {"type": "null"}}}}]}

    (document,), said = shown("chat", write_lines(tmp_path / "a.jsonl", [record]), with_calls)

    assert document.endswith('{"x": null}}$]') and said == ""


def test_a_text_that_has_its_start_and_end_tokens_gets_no_second_ones(tmp_path, make_tokenizer):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "<|start|>the end<|stop|>"}, {"text": "the end"}])

    documents, said = shown("text", path, f"data.tokenizer={make_tokenizer()}")

    assert documents == ["<|start|>[the end<|stop|>]"] * 2
    assert "1 text(s) spell out a special token; the first is <|start|>" in said


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "loss_mask"])
def test_a_mask_beside_tokens_is_followed(tmp_path, name):
    record = {"input_ids": [1, 2, 3, 4, 5], "labels": [1, 2, 3, -100, 5], name: [0, 0, 1, 1, 1]}

    assert learned(corpus_of("tokens", write_lines(tmp_path / "a.jsonl", [record]))) == [3, 5]
