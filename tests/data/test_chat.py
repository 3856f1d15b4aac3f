"""Only the assistant's tokens are learned, its stop token among them, whatever the record's form and the template."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from tests.data.preparing import chat, corpus_of, everything, learned, plan_of, refusal, spelt, write_lines
from trainyard_plugins.data.tokenizers import load_tokenizer

TURNS = [("system", "Be brief."), ("user", "Add\n\n2 and 3"), ("assistant", "5"), ("user", "Où?"), ("assistant", "Là.")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}[role], "value": text} for role, text in TURNS[1:]]
FORMS = {
    "openai": {"messages": MESSAGES},
    "bare": MESSAGES,
    "cased": {"Messages": [{"Role": role.title(), "CONTENT": text} for role, text in TURNS]},
    "parts": {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]},
    "sharegpt": {"system": "Be brief.", "conversations": SHAREGPT},
    "json-in-a-cell": {"messages": json.dumps(MESSAGES)},
    "alpaca": {"system": "Be brief.", "history": [["Add\n\n2 and 3", "5"]], "instruction": "Où?", "output": "Là."},
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_record_gives_the_same_conversation(tmp_path, form):
    corpus = corpus_of("chat", write_lines(tmp_path / "a.jsonl", [FORMS[form]]), seq_len=99)

    assert spelt(everything(corpus)["input_ids"][0]).rstrip("\0") == (
        "system:\nBe brief.\nuser:\nAdd\n\n2 and 3\nassistant:\n5$\nuser:\nOù?\nassistant:\nLà.$"
    )
    assert spelt(learned(corpus)) == "5$Là.$"


def test_tables_hold_conversations_too(tmp_path):
    record = chat("Add\n\n2 and 3", "5")
    (tmp_path / "a.csv").write_text("Instruction;Input;Output\nAdd;2 and 3;5\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    paths = [tmp_path / "a.csv", tmp_path / "a.parquet", write_lines(tmp_path / "a.jsonl", [record])]

    assert len({plan_of("chat", path, seq_len=64).data.digest for path in paths}) == 1


def test_a_message_of_weight_zero_is_not_learned(tmp_path):
    record = chat("q", "wrong", "again", "right")
    record["messages"][1]["weight"] = 0

    assert spelt(learned(corpus_of("chat", write_lines(tmp_path / "a.jsonl", [record]), seq_len=99))) == "right$"


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": [{"content": "a"}]}, "message 1 has the role null"),
        ({"messages": [{"role": "user"}]}, "message 1 has no content"),
        ({"messages": [{"role": "user", "body": "q"}, {"role": "assistant", "content": "a"}]}, "attribute 'content'"),
        ({"messages": "hello"}, "the messages must be a list"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "message 1 holds 'video'"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]}, "a tool call with no name"),
        ({"text": "hello"}, "the file began with messages. Found: text."),
    ],
)
def test_a_broken_conversation_is_named_by_its_line(tmp_path, record, expected):
    message = refusal("chat", write_lines(tmp_path / "a.jsonl", [chat("q", "a"), record]))

    assert "a.jsonl:2: " in message
    assert expected in message


def each_message(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


PROMPT = "{% if add_generation_prompt %}<|start|>assistant:{% endif %}"
TEMPLATES = {
    "the tokenizer's": (None, " one <|stop|>two<|stop|>"),
    "trims": (each_message("<|start|>{{ m.role }}:{{ m.content | trim }}<|stop|>"), "one<|stop|>two<|stop|>"),
    "has a generation block": (
        each_message("{{ m.role }}{{ '\\n' }}{%- generation -%} {{ m.content }}<|stop|>{% endgeneration %}"),
        " one <|stop|>two<|stop|>",
    ),
    "moves the system prompt to the last question": (
        each_message(
            "{% if m.role == 'user' %}[{{ messages[0].content if loop.revindex < 3 }}{{ m.content }}]<|start|>"
            "{% elif m.role == 'assistant' %}{{ m.content }}<|stop|>{% endif %}"
        ),
        " one <|stop|>two<|stop|>",
    ),
    "opens an answer by what it holds": (
        each_message(
            "<|start|>{{ m.role }}:{{ '(none)' if m.role == 'assistant' and 'o' not in m.content }}"
            "{{ m.content }}<|stop|>"
        )
        + PROMPT,
        " one <|stop|>two<|stop|>",
    ),
    "has no stop token": (each_message("{{ m.role }}:{{ m.content | trim }};"), "onetwo<|stop|>"),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_answers_are_found_in_a_template_that(tmp_path, make_tokenizer, name):
    template, expected = TEMPLATES[name]
    folder = make_tokenizer(**({"chat_template": template} if template else {}))
    record = {"system": "S", **chat("one or two?", " one ", "two", "two")}

    path = write_lines(tmp_path / "a.jsonl", [record])

    corpus = corpus_of("chat", path, f"data.tokenizer={folder}", "data.split_turns=false", seq_len=200)

    assert load_tokenizer(str(folder)).decode(learned(corpus)) == expected


def test_tool_calls_are_learned_and_their_results_are_not(tmp_path):
    (template := tmp_path / "tools.jinja").write_text(
        "{{ tools | tojson }}"
        + each_message(
            "{{ m.role }}:{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}"
            "{{ eos_token }}"
        )
    )
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"é": 1}'}}]}
    question, answer = chat("q", "It is 7.")["messages"]
    record = {"tools": [{"name": "f"}], "messages": [question, call, {"role": "tool", "content": "7"}, answer]}

    corpus = corpus_of(
        "chat", write_lines(tmp_path / "a.jsonl", [record]), f"data.chat_template={template}", seq_len=200
    )

    assert spelt(everything(corpus)["input_ids"][0]).startswith('[{"name": "f"}]user:q$')
    assert spelt(learned(corpus)) == '{"name": "f", "arguments": {"é": 1}}$It is 7.$'


@pytest.mark.parametrize("form", ["openai", "sharegpt"])
def test_system_messages_are_left_out_when_that_is_asked(tmp_path, form):
    asked = corpus_of("chat", write_lines(tmp_path / "a.jsonl", [FORMS[form]]), "data.keep_system=false", seq_len=64)
    plain = corpus_of("chat", write_lines(tmp_path / "b.jsonl", [MESSAGES[1:]]), seq_len=64)

    assert everything(asked)["input_ids"].tolist() == everything(plain)["input_ids"].tolist()
    assert spelt(learned(asked)) == "5$Là.$"


def test_a_tokenizer_with_no_template_needs_one_named(tmp_path, make_tokenizer):
    folder, path = make_tokenizer(chat_template=None), write_lines(tmp_path / "a.jsonl", [chat("q", "the answer")])

    corpus = corpus_of("chat", path, f"data.tokenizer={folder}", "data.chat_template=plain", seq_len=64)

    assert "data.chat_template=plain" in refusal("chat", path, f"data.tokenizer={folder}")
    assert load_tokenizer(str(folder)).decode(learned(corpus)) == "the answer<|stop|>"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\n{% for %}", "mine.jinja:2: "),
        ("{{ strftime_now('%Y') }}\n{% for %}", "mine.jinja:2: "),
        ("{{ raise_exception('Roles must alternate') }}", "a.jsonl:1: the chat template refuses this record: Roles"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ messages[0].content }}", "leaves 1 answer(s) out of the loss"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused(tmp_path, source, expected):
    (template := tmp_path / "mine.jinja").write_text(source)
    path = write_lines(tmp_path / "a.jsonl", [chat("q", "a")])

    assert expected in refusal("chat", path, f"data.chat_template={template}")
