"""A file is read by one schema, in which every field is accounted for."""

import csv
import json
import math
import re
import shlex

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.preparing import chat, plan_of, refusal, shown, write_lines
from tests.resolver.asking import check, rules

WHY, YES, NO = (
    {"role": role, "content": text} for role, text in (("user", "Why?"), ("assistant", "Yes"), ("assistant", "No"))
)
ANSWERED = "user:\nWhy?\nassistant:\n[Yes$]"
PAIR = ["user:\nWhy?\nassistant:\n[Yes$\n]", "user:\nWhy?\nassistant:\n[No$\n]"]


def offered(message):
    """Returns the last mapping that a refusal spells out."""
    return shlex.split(re.findall(r"'?data\.fields\.\w+=[\w,\[\]]*[\w\]]'?", message)[-1])


@pytest.mark.parametrize(
    "record",
    [
        {"query": "Why?", "response": "Yes", "id": 7},
        {"problem": "Why?", "solution": "Yes"},
        {"inputs": "Why?", "targets": "Yes"},
        {"INSTRUCTION": "Why?", "RESPONSE": "Yes"},
        {"instruction": "", "input": "Why?", "output": "Yes"},
        {"system": math.nan, "instruction": "Why?", "input": math.nan, "output": "Yes"},
        {"prompt": "Why?", "question": "Why?", "answer": "Yes"},
        {"prompt": "Why?", "messages": [WHY, YES], "solution": "Another's"},
        {"conversation": [{"human": "Why?", "assistant": "Yes"}]},
        {"conversation": [{"system": "", "input": "Why?", "output": "Yes"}]},
    ],
    ids=lambda record: "+".join(record),
)
def test_the_shapes_of_other_tools_give_the_same_chat(tmp_path, record):
    assert shown("chat", write_lines(tmp_path / "a.jsonl", [record])) == ([ANSWERED], "")


@pytest.mark.parametrize(
    "record",
    [
        {"query": "Why?", "chosen": "Yes", "rejected": "No"},
        {"query": "Why?", "response": "Yes", "rejected_response": "No"},
        {"messages": [WHY, YES], "rejected_response": "No"},
        {"messages": [WHY, YES], "rejected_response": [NO]},
        {"messages": [WHY, YES], "rejected_messages": [WHY, NO]},
        {"prompt": "Why?", "messages": [WHY, YES], "chosen": [WHY, YES], "rejected": [WHY, NO]},
        {"system": "", "prompt": "Why?", "chosen": "Yes", "rejected": "No"},
    ],
    ids=lambda record: "+".join(record),
)
def test_and_the_same_pair(tmp_path, record):
    assert shown("preference", write_lines(tmp_path / "a.jsonl", [record]), "task=dpo") == (PAIR, "")


@pytest.mark.parametrize(
    ("kind", "record", "expected"),
    [
        ("chat", {"instruction": "Be brief.", "question": "Why?", "answer": "Yes"}, "Be brief.\n\nWhy?"),
        ("chat", {"question": "Why?", "solution": "Hence", "answer": "Yes"}, "[Yes\n\nHence$]"),
        ("chat", {"prompt": None, "frage": "Why?", "answer": "Yes"}, ANSWERED),
        ("chat", {"prompt": "Why?", "antwort": "Yes", "answer": math.nan}, ANSWERED),
        ("chat", {"messages": [WHY], "response": "Yes"}, ANSWERED),
        ("preference", {"id": "1", "frage": "Why? ", "chosen": "Yes", "rejected": "No"}, "Why? [Yes$]"),
        ("text", {"text": "Head", "body": "Rest"}, "ead\n\nRest"),
    ],
)
def test_a_doubt_is_refused_by_line_with_a_mapping_that_works(tmp_path, kind, record, expected):
    path, task = write_lines(tmp_path / "a.jsonl", [record]), ["task=dpo"] * (kind == "preference")

    message = refusal(kind, path, *task, seq_len=400)

    assert "a.jsonl:1" in message
    assert expected in shown(kind, path, *task, *offered(message))[0][0]


def test_choices_join_the_prompt_or_are_left_out_as_the_user_says(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"question": "Why?", "choices": ["Yes", "No"], "answer": "Yes"}])

    message = refusal("chat", path, seq_len=400)

    assert "data.fields.input=choices" in message and shown("chat", path, *offered(message))[0] == [ANSWERED]
    assert "Why?\n\nYes\nNo\n" in shown("chat", path, "data.fields.input=choices")[0][0]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"messages": [{"role": "user", "content": None}, YES]}, "a prompt that is missing"),
        ({"messages": [WHY, {"role": "assistant", "content": math.nan}, WHY, YES]}, "an answer that is missing"),
        ({"messages": None}, "an answer that is missing"),
        ({"instruction": "Why?", "output": "Yes"}, "do not fit the form"),
    ],
)
def test_a_later_record_must_fit_too(tmp_path, record, words):
    message = refusal("chat", write_lines(tmp_path / "a.jsonl", [chat("q", "a"), record]), seq_len=400)

    assert words in message and "a.jsonl:2" in message


def test_a_file_of_plain_pairs_takes_no_conversation(tmp_path):
    plain = {"prompt": "Why?", "chosen": "Yes", "rejected": "No"}
    path = write_lines(tmp_path / "a.jsonl", [plain, plain | {"system": "Be brief."}])

    assert "data.as_chat=true" in refusal("preference", path, "task=dpo", seq_len=400)


def test_a_side_that_is_a_record_brings_its_tools(tmp_path):
    (template := tmp_path / "t.jinja").write_text(
        "{{ tools[0].name }}{% for m in messages %}|{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}"
        "{{ '|assistant:' if add_generation_prompt }}"
    )
    sides = {
        name: {"messages": [WHY, last], "tools": [{"name": "tide"}]}
        for name, last in (("chosen", YES), ("rejected", NO))
    }

    texts, _ = shown(
        "preference", write_lines(tmp_path / "a.jsonl", [sides]), "task=dpo", f"data.chat_template={template}"
    )

    assert texts == ["tide|user:Why?$|assistant:[Yes$]", "tide|user:Why?$|assistant:[No$]"]


def test_an_empty_side_counts_its_stop_token(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"chosen": [WHY, YES], "rejected": [WHY, NO | {"content": ""}]}])

    assert shown("preference", path, "task=dpo")[0] == [PAIR[0], "user:\nWhy?\nassistant:\n[$\n]"]


def test_a_pair_is_not_cut_to_two_equal_sides(tmp_path):
    long = {"prompt": "Why? ", "chosen": "x" * 300 + "Yes", "rejected": "x" * 300 + "No"}
    path = write_lines(tmp_path / "a.jsonl", [long, long | {"chosen": "Yes", "rejected": "No"}])

    assert shown("preference", path, "task=dpo", "data.overlong=cut")[0] == ["Why? [Yes$]", "Why? [No$]"]


ROWS = [{"id": "007", "Frage": "Price?", "Antwort": "1.50"}, {"id": "8", "Frage": "Zip?", "Antwort": "02134"}]
MAPPED = ["data.fields.prompt=Frage", "data.fields.answer=Antwort"]


def as_csv(path):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([ROWS[0], *(row.values() for row in ROWS)])


WRITERS = {
    "csv": as_csv,
    "json": lambda path: path.write_text(json.dumps(ROWS)),
    "parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path),
}


@pytest.mark.parametrize("form", WRITERS)
def test_any_format_takes_a_mapping_shows_it_and_is_the_same_as_a_data_set(tmp_path, cli, form):
    (tmp_path / "set").mkdir()
    WRITERS[form](path := tmp_path / f"set/train.{form}")
    assert "data.fields.prompt=NAME data.fields.answer=NAME" in refusal("chat", path)

    by_path, by_name = (
        cli("data", "data=chat", f"{key}={path.parent}", "--samples=9", *MAPPED)[1]
        for key in ("data.path", "data.dataset")
    )

    assert "]]1.50<" in by_path and "]]02134<" in by_path
    assert "fields     answer=antwort, prompt=frage; unused: id" in by_path
    assert by_name.partition("cache")[0] == by_path.partition("cache")[0]
    assert "unused: id" in cli("check", "data=chat", f"data.path={path}", *MAPPED)[1]


@pytest.mark.parametrize("mapping", ["promt=a", "chosen=a", "prompt={a:b}"])
def test_a_mapping_names_a_role_of_this_kind_of_data(tmp_path, mapping):
    path = write_lines(tmp_path / "a.jsonl", [chat("q", "a")])

    assert rules(check(f"data=chat data.path={path} data.fields.{mapping}").errors) == ["field-roles"]


@pytest.mark.parametrize(
    "record",
    [
        chat("q", "a"),
        {"messages": [WHY, YES], "rejected_response": "No"},
        {"prompt": "Why?", "chosen": "Yes"},
        {"prompt": "Why?", "answer": "Yes", "rejected": "No"},
        {"text": "Yes", "label": 1},
    ],
    ids=lambda record: "+".join(record),
)
def test_a_kind_that_a_refusal_points_at_reads_the_file(tmp_path, record):
    path = write_lines(tmp_path / "a.jsonl", [record])

    def refusal_of(kind):
        try:
            plan_of(kind, path, *["task=dpo"] * (kind == "preference"), seq_len=99)
        except Exception as error:
            return str(error)
        return ""

    refusals = {kind: refusal_of(kind) for kind in ("text", "chat", "preference")}

    assert any(refusals.values())
    for message in refusals.values():
        assert [refusals[kind] for kind in re.findall(r"[Uu]se data=(\w+)", message) if refusals[kind]] == []
