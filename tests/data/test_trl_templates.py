"""Every chat template that TRL installs, judged by transformers' tokens and by the masks of TRL's training twins."""

import re
from datetime import datetime
from functools import cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard.plan.data import Notice, RecordCounts
from trainyard_plugins.data.prepare.documents import documents_of
from trainyard_plugins.data.prepare.image_sources import ImageSources
from trainyard_plugins.data.prepare.records import Record
from trainyard_plugins.data.rows import COUNTED, TOKEN
from trainyard_plugins.data.tokenizers import load_tokenizer

pytestmark = pytest.mark.slow
FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
TEMPLATES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
END = "<|the_end|>"
WRITTEN, GIVEN = re.compile(r"(?:Answer|Trace|Argument)\d"), re.compile(r"(?:System|Question|Result)\d")
LOSSES = (Notice.STRIPPED, Notice.DROPPED_ANSWER, Notice.DROPPED_REASONING, Notice.DROPPED_CALL)


def user(number):
    return {"role": "user", "content": f"Question{number}?"}


def answer(number, **fields):
    return {"role": "assistant", "content": f"Answer{number}.", **fields}


def calls(*numbers, **fields):
    functions = [{"name": "tide", "arguments": {"port": f"Argument{number}"}} for number in numbers]
    made = [{"type": "function", "id": f"call0000{n}", "function": f} for n, f in zip(numbers, functions, strict=True)]
    return {"role": "assistant", "tool_calls": made, **fields}


def result(number):
    return {"role": "tool", "name": "tide", "tool_call_id": f"call0000{number}", "content": f"Result{number}"}


def trace(number):
    return {"reasoning_content": f"Trace{number}."}


def inline(number):
    return {"role": "assistant", "content": f"<think>\nTrace{number}.\n</think>\n\nAnswer{number}."}


PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Gives the tide.", "parameters": PORT}}]
SYSTEM = {"role": "system", "content": "System1."}
RECORDS = {
    "plain": {"messages": [user(1), answer(1), user(2), answer(2)]},
    "system": {"messages": [SYSTEM, user(1), answer(1), user(2), answer(2)]},
    "reasoning": {"messages": [user(1), answer(1, **trace(1)), user(2), answer(2, **trace(2))]},
    "inline reasoning": {"messages": [user(1), inline(1), user(2), inline(2)]},
    "thinking on": {"messages": [user(1), answer(1, **trace(1))], "chat_template_kwargs": {"enable_thinking": True}},
    "thinking off": {"messages": [user(1), answer(1)], "chat_template_kwargs": {"enable_thinking": False}},
    "tools": {"messages": [user(1), calls(1, content=""), result(1), answer(1), user(2), answer(2)], "tools": TOOLS},
    "last call": {"messages": [user(1), calls(1)], "tools": TOOLS},
    "reasoned calls": {
        "messages": [user(1), calls(1, 2, content="", **trace(1)), result(1), result(2), answer(2, **trace(2))],
        "tools": TOOLS,
    },
    "words beside a call": {"messages": [user(1), calls(1, content="Answer1."), result(1), answer(2)], "tools": TOOLS},
}
SPLIT = ("reasoning", "inline reasoning", "tools", "reasoned calls")
TAKE_ONLY_PARTS = ("idefics", "llava", "smolvlm_training")


class Document(NamedTuple):
    tokens: list[int]
    counted: list[bool]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """One token a byte, and a special token for every tag of every template."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    tags = re.findall(r"<[^\s<>'{}]+>|\[/?[A-Z_]+\]", "".join(map(source_of, TEMPLATES)))
    backend.add_special_tokens(["<|the_start|>", END, *sorted(set(tags))])
    folder = tmp_path_factory.mktemp("tokenizer")
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(f'{{"bos_token": "<|the_start|>", "eos_token": "{END}"}}')
    return load_tokenizer(str(folder))


@pytest.fixture(scope="module")
def reference(tokenizer):
    from transformers import AutoTokenizer

    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2025, 1, 1)
        yield AutoTokenizer.from_pretrained(tokenizer.name)


@cache
def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def applied(reference, name, record, messages=None, **options):
    """Returns what transformers makes of a record, or None if it cannot render it."""
    arguments = {"tools": record.get("tools"), **record.get("chat_template_kwargs", {}), **options}
    try:
        return reference.apply_chat_template(messages or record["messages"], chat_template=source_of(name), **arguments)
    except Exception:
        return None


def prepared(tokenizer, name, record, split_turns=False):
    data = Data(kind="chat", chat_template=str(FOLDER / f"{name}.jinja"), split_turns=split_turns)
    counts = RecordCounts()
    images = ImageSources(Path(tokenizer.name), None)
    segments = documents_of(data, tokenizer, images)([Record(record, Path("chat.jsonl"), 1)], counts)
    documents = [Document((words & TOKEN).tolist(), (words & COUNTED != 0).tolist()) for words, *_ in segments]
    return documents, counts.notices


def learned_runs(tokenizer, document):
    runs = groupby(zip(*document, strict=True), lambda pair: pair[1])
    return [tokenizer.decode([token for token, _ in run]) for counted, run in runs if counted]


def check_what_is_learned(tokenizer, record, documents, notices):
    """The assistant alone is learned, through its stop token, and each text that is not is counted."""
    runs = [run for document in documents for run in learned_runs(tokenizer, document)]
    lost = set(WRITTEN.findall(str(record))) - set(WRITTEN.findall("".join(runs)))
    unstopped = [run for run in runs if not run.endswith(tuple(tokenizer.special_tokens))]

    assert not GIVEN.search("".join(runs))
    assert len(lost) == sum(notices.get(notice, 0) for notice in LOSSES), lost
    assert len(unstopped) <= notices.get(Notice.NO_STOP, 0), unstopped


def check_tokens_and_prompts(reference, name, record, document):
    """The tokens are transformers', and a turn that goes on from its prompt is learned from there."""
    theirs = applied(reference, name, record, tokenize=False)
    if not theirs or not GIVEN.search(theirs):
        return  # the template takes the record only in another form
    if document.tokens != reference.encode(theirs):
        assert document.tokens == reference.encode(theirs.rstrip() + END)
    if any(word in theirs for word in WRITTEN.findall(str(record["messages"][-1]))):
        rest = reference.decode(document.tokens[len(document.counted) - document.counted[::-1].index(True) :])
        prompted = applied(reference, name, record, record["messages"][:1], add_generation_prompt=True, tokenize=False)
        assert rest.strip() in ("", END) or prompted.endswith(rest), "the last turn is not learned to its end"
    for index, message in enumerate(record["messages"]):
        if any(word in theirs for word in WRITTEN.findall(str(message))):
            prompt = applied(reference, name, record, record["messages"][:index], add_generation_prompt=True)
            size = len(prompt["input_ids"])
            if document.tokens[:size] == prompt["input_ids"]:
                assert not document.counted[size - 1], index
                assert document.counted[size] or "endgeneration" in source_of(name), index


def check_against_twin(tokenizer, reference, name, record, document):
    """Returns whether the template has a twin that gives the same tokens, and so a mask to compare with."""
    twin = f"{name.removesuffix('_training')}_training"
    theirs = twin in TEMPLATES and applied(reference, twin, record, return_assistant_tokens_mask=True)
    if not theirs or document.tokens != theirs["input_ids"]:
        return False
    masked = learned_runs(tokenizer, Document(theirs["input_ids"], theirs["assistant_masks"]))
    # A twin also teaches what follows a stop token, and the empty turn that is left of a dropped call.
    pieces = [piece for run in masked for piece in run.replace("<turn|>\n", "<turn|>\0").split("\0")]
    expected = [re.sub(r"(<\|end\|>)\s*<\|the_end\|>", r"\1", run).rstrip() for run in pieces if WRITTEN.search(run)]
    runs = learned_runs(tokenizer, document)
    if name == twin:
        assert runs == expected
    else:  # twins differ among themselves on where a turn starts that does not go on from its prompt
        assert all(one.endswith(other) or other.endswith(one) for one, other in zip(runs, expected, strict=True))
    return True


def check_split_turns(tokenizer, reference, name, record):
    """All that the template shows of a last turn is learned, once, or is counted as outside its generation block."""
    documents, notices = prepared(tokenizer, name, record, split_turns=True)
    check_what_is_learned(tokenizer, record, documents, notices)
    words = WRITTEN.findall("".join(run for document in documents for run in learned_runs(tokenizer, document)))

    assert len(words) == len(set(words))
    assert Notice.STRIPPED not in notices and Notice.NO_STOP not in notices
    for index, message in enumerate(record["messages"]):
        missing = set(WRITTEN.findall(str(message))) - set(words)
        if missing and "endgeneration" not in source_of(name):
            text = applied(reference, name, record, record["messages"][: index + 1], tokenize=False)
            assert missing.isdisjoint(WRITTEN.findall(text or ""))


def test_there_are_many_templates():
    assert len(TEMPLATES) > 100


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_conversation_breaks_a_rule_with(tokenizer, reference, name):
    accepted, compared = [], []
    for title, record in RECORDS.items():
        print(title)  # names the record, if it fails
        try:
            documents, notices = prepared(tokenizer, name, record)
        except Refused:
            assert applied(reference, name, record) is None, "refused, though transformers renders it"
            continue
        accepted.append(title)
        check_what_is_learned(tokenizer, record, documents, notices)
        for document in documents:
            check_tokens_and_prompts(reference, name, record, document)
            compared.append(check_against_twin(tokenizer, reference, name, record, document))
        if title in SPLIT:
            check_split_turns(tokenizer, reference, name, record)

    assert "plain" in accepted
    assert any(compared) or not name.endswith("_training") or name.startswith(TAKE_ONLY_PARTS)
