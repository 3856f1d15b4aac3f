"""The shapes in which preference pairs come."""

import csv
import json

import pytest

from tests.data.preparing import each_in_a_file, refusal, report_for, shown, write_lines


def said(role, text):
    return {"role": role, "content": text}


WHY, YES, NO = said("user", "Why?"), said("assistant", "Yes"), said("assistant", "No")
AS_CHAT = ["user:\nWhy?\nassistant:\n[Yes$\n]", "user:\nWhy?\nassistant:\n[No$\n]"]
SHAPES = {
    "messages": {"prompt": [WHY], "chosen": [YES], "rejected": [NO]},
    "whole conversations": {"chosen": [WHY, YES], "rejected": [WHY, NO]},
    "the prompt again": {"prompt": [WHY], "chosen": [WHY, YES], "rejected": [WHY, NO]},
    "ultrafeedback": {"prompt": "Why?", "chosen": [WHY, YES], "rejected": [WHY, NO], "messages": [WHY, YES]},
    "orca": {"system": "", "question": "Why?", "chosen": "Yes", "rejected": "No"},
    "alpaca": {"Instruction": "Why?", "input": "", "chosen_response": "Yes", "rejected_response": "No"},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Why?"}],
        "chosen": {"from": "gpt", "value": "Yes"},
        "rejected": {"from": "gpt", "value": "No"},
    },
    "openai": {"input": {"messages": [WHY]}, "preferred_output": [YES], "non_preferred_output": [NO]},
}
TEXT = {"prompt": "Why? ", "chosen": "Yes", "rejected": "No"}


def pairs(tmp_path, records, *overrides):
    return shown("preference", write_lines(tmp_path / "pairs.jsonl", records), "task=dpo", *overrides)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_the_same_pair(tmp_path, shape):
    assert pairs(tmp_path, [SHAPES[shape]]) == (AS_CHAT, "")


def test_text_is_joined_as_it_is_and_ends_once(tmp_path):
    implicit = {"chosen": "Q: Why? A: Yes<|endoftext|>", "rejected": "Q: Why? A: No"}

    texts, findings = shown("preference", each_in_a_file(tmp_path, [TEXT, implicit]), "task=dpo")

    assert texts == ["Why? [Yes$]", "Why? [No$]", "Q: Why? A: [Yes$]", "Q: Why? A: [No$]"]
    assert "2 pair(s) are plain text" in findings
    assert pairs(
        tmp_path, [{"q": "Why?", "chosen": "Yes", "rejected": "No"}], "data.as_chat=true", "data.column=q"
    ) == (AS_CHAT, "")


def test_earlier_answers_are_part_of_the_prompt(tmp_path):
    texts, _ = pairs(tmp_path, [{"chosen": [WHY, NO, WHY, YES], "rejected": [WHY, NO, WHY, NO]}])

    assert texts == ["user:\nWhy?\nassistant:\nNo$\n" + text for text in AS_CHAT]


def test_a_table_holds_messages_as_json(tmp_path):
    with (tmp_path / "pairs.csv").open("w") as file:
        csv.writer(file).writerows([SHAPES["messages"], map(json.dumps, SHAPES["messages"].values())])

    assert shown("preference", tmp_path / "pairs.csv", "task=dpo") == (AS_CHAT, "")


def test_what_is_odd_is_reported(tmp_path):
    records = [
        SHAPES["messages"] | {"margin": 2},
        {"chosen": [WHY, YES], "rejected": [WHY, YES]},
        {"chosen": [WHY, YES], "rejected": [said("user", "How?"), NO]},
        SHAPES["messages"] | {"weight": 0},
        {"prompt": "Why? ", "chosen": "Yes" * 200, "rejected": "No"},
        {"prompt": "Why? " * 50, "chosen": "Yes", "rejected": "No"},
    ]

    texts, findings = shown(
        "preference", each_in_a_file(tmp_path, records), "task=dpo", "data.overlong=cut", "data.allow_missing=marks"
    )

    assert len(texts) == 8
    assert texts[-2:] == [f"Why? [{('Yes' * 200)[:387]}]", "Why? [No$]"]
    for words in ("margin at", "two equal sides", "unlike prompts", "2 of 6 records are longer", "1 of them keep no"):
        assert words in findings
    assert "data.seq_len=614 would hold" in findings


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "Why?", "chosen": "Yes"}, "no field rejected, and the file began with"),
        ({"messages": [WHY, YES]}, "no field chosen"),
        (TEXT | {"rejected": None}, "has no rejected answer"),
        (TEXT | {"prompt": None}, "have a prompt that is missing"),
        (TEXT | {"rejected": True}, "must be text or messages"),
        (TEXT | {"videos": ["a.mp4"]}, "holds 'videos'"),
        ([1], "is not a pair"),
    ],
)
def test_a_bad_record_is_named(tmp_path, record, words):
    message = refusal("preference", write_lines(tmp_path / "pairs.jsonl", [TEXT, record]), "task=dpo", seq_len=99)

    assert "pairs.jsonl:2" in message
    assert words in message


def test_the_command_shows_both_sides(tmp_path, cli):
    path = write_lines(tmp_path / "pairs.jsonl", [TEXT] * 2)

    _, printed, _ = cli("data", "data=preference", "task=reward", f"data.path={path}")

    assert "pair 2, chosen: 9 tokens, 4 counted\n[[Why? ]]Yes" in printed
    assert "pair 2, rejected: 8 tokens, 3 counted\n[[Why? ]]No" in printed
    assert report_for("preference", path, "task=dpo", seq_len=34).plan.data.samples == 1
