"""The shapes that chat templates take: what is learned with each, and what the user is told."""

import json
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.preparing import chat, corpus_of, everything, plan_of, refusal, shown, write_lines
from trainyard.config.sections.data import Data
from trainyard_plugins.data.prepare.chat.samples import SampleMaker
from trainyard_plugins.data.prepare.chat.template import ChatTemplate
from trainyard_plugins.data.prepare.records import BadRecord
from trainyard_plugins.data.tokenizers import load_tokenizer

TOKENS = "data.added_tokens=['<u>','<a>','<t>','<end>','<call>','<done>']"
HEADING = "<{{ m.role[0] }}>"
CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
TRACE = "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
LAST_TRACE = "{% if loop.last %}" + TRACE + "{% endif %}"
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"x": 2}}}]}


def template(body, prompt="<a>"):
    return "{% for m in messages %}" + body + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"


def reasoned(*turns):
    record = chat(*turns)
    for message in record["messages"][1::2]:
        message["reasoning_content"] = f"why {message['content']}"
    return record


def with_a_call(call=CALL, outcome="4"):
    first, *rest = chat("q", "Four.", "Sure?", "Yes.")["messages"]
    return {"messages": [first, call, {"role": "tool", "content": outcome}, *rest]}


# Gives calls, earlier answers and the last answer a stop token each, and ends the reasoning with one of them.
THREE_ENDINGS = template(
    HEADING + "{% if m.reasoning_content %}{{ m.reasoning_content }}<end>{% endif %}{{ m.content }}" + CALLS
    + "{{ '<call>' if m.tool_calls else '<done>' if loop.last and m.role == 'assistant' else '<end>' }}"
)  # fmt: skip
SHAPES = {
    "several endings": (
        THREE_ENDINGS,
        with_a_call(),
        '<u>q<end><a>[add{"x": 2}<call>]<t>4<end><a>[Four.<end>]<u>Sure?<end><a>[Yes.<done>]',
    ),
    "no ending": (
        template(HEADING + TRACE + "{{ m.content }}" + CALLS),
        with_a_call({**CALL, "reasoning_content": "hm"}),
        '<u>q<a>[(hm)add{"x": 2}<t>]4<a>[Four.<u>]Sure?<a>[Yes.$]',
    ),
    "two tokens in its ending": (
        template(HEADING + "{{ m.content }}{{ '<done>' if m.role == 'assistant' }}<end> "),
        chat("q", "a"),
        "<u>q<end> <a>[a<done><end>]",
    ),
    "a prompt that always follows": (
        "{% for m in messages %}<call>" + HEADING + "{{ '<done>' if m.role == 'assistant' }}"
        "{{ m.content }}<end>{% endfor %}<call><a>",
        chat("q", "a"),
        "<call><u>q<end><call><a>[<done>a<end>]",
    ),
    "words between the prompt and the answer": (
        template(HEADING + "{{ '(no thought)' if m.role == 'assistant' }}{{ m.content }}<end>"),
        chat("q", "a"),
        "<u>q<end><a>[(no thought)a<end>]",
    ),
    "a prompt that opens the reasoning": (
        template(HEADING + "{{ m.content }}<end>", prompt="<a><think>"),
        chat("q", "<think>hm</think>a", "r", "b"),
        "<u>q<end><a><think>[hm</think>a<end>]<u>r<end><a>[b<end>]",
    ),
    "a switch after the last question alone": (
        template(HEADING + "{{ m.content }}{{ ' /fast' if loop.last and m.role == 'user' }}<end>"),
        chat("q", "a"),
        "<u>q<end><a>[a<end>]",
    ),
    "the question repeated in the answer": (
        template(HEADING + "{{ 'On ' + loop.previtem.content + ': ' if m.role == 'assistant' }}{{ m.content }}<end>"),
        chat("q", "a"),
        "<u>q<end><a>On q[: a<end>]",
    ),
    "a test of how a text ends": (
        template(HEADING + "{{ m.content }}{{ '!' if not m.content.endswith('!') }}<end>"),
        chat("one!", "two!", "a question that is long enough!", "four"),
        "<u>one!<end><a>[two!<end>]<u>a question that is long enough!<end><a>[four!<end>]",
    ),
    "escaped texts": (
        template(HEADING + "{{ m.content | upper | tojson(ensure_ascii=True) }}<end>"),
        chat("q", "é\n."),
        '<u>"Q"<end><a>["\\u00c9\\n."<end>]',
    ),
    "a block that leaves words out": (
        template(
            HEADING + "{% if m.role == 'assistant' %}Well, {% generation %}{{ m.content }}{% endgeneration %}"
            "{% else %}{{ m.content }}{% endif %}<end>"
        ),
        chat("q", "a"),
        "<u>q<end><a>Well, [a<end>]",
    ),
    "a block around everything": (
        template("{% generation %}" + HEADING + "{{ m.content }}<end> {% endgeneration %}"),
        chat("q", "a", "r", "b"),
        "<u>q<end> <a>[a<end>] <u>r<end> <a>[b<end>]",
    ),
    "calls without their names": (
        template(HEADING + "{{ m.content }}" + CALLS.replace("{{ c.function.name }}", "") + "<end>"),
        {"messages": [chat("q")["messages"][0], CALL]},
        '<u>q<end><a>[{"x": 2}<end>]',
    ),
    "arguments as text": (
        template(HEADING + "{{ m.content }}" + CALLS.replace("| tojson", "+ ';'") + "<end>"),
        [*chat("q")["messages"], {"role": "assistant", "function_call": {"name": "f", "arguments": '{"x":2}'}}],
        '<u>q<end><a>[f{"x":2};<end>]',
    ),
    "content as parts": (
        template(HEADING + "{% for part in m.content %}{{ part.text }}{% endfor %}<end>"),
        chat("q", "a"),
        "<u>q<end><a>[a<end>]",
    ),
    "the date, and the record's own arguments": (
        "{{ strftime_now('%-d %b %Y') }} {{ mood }} {{ documents[0].text }}"
        + template(HEADING + "{{ m.content }}{{ m.Tone }}<end>"),
        {
            "messages": [{"role": "user", "content": "q", "Tone": "?"}, {"role": "assistant", "content": "a"}],
            "chat_template_kwargs": {"mood": "calm"},
            "documents": [{"text": "doc"}],
        },
        "1 Jan 2025 calm doc<u>q?<end><a>[a<end>]",
    ),
}


@pytest.fixture
def files(tmp_path):
    def write(source, *records):
        (file := tmp_path / "mine.jinja").write_text(source)
        return "chat", write_lines(tmp_path / "a.jsonl", records), f"data.chat_template={file}"

    return write


@pytest.mark.parametrize("name", SHAPES)
def test_a_turn_is_learned_from_its_prompt_through_its_stop_token_in_a_template_with(files, name):
    source, record, expected = SHAPES[name]

    assert shown(*files(source, record), TOKENS, "data.split_turns=false") == ([expected], "")


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking"])
def test_reasoning_reaches_the_template_under_each_of_its_names(files, field):
    record = chat("q", "a")
    record["messages"][1][field] = "hm"
    source = template(HEADING + TRACE + "{{ m." + field + " }}{{ m.content }}<end>")

    assert shown(*files(source, record), TOKENS) == (["<u>q<end><a>[(hm)hma<end>]"], "")


def test_reasoning_that_earlier_turns_lose_is_counted_and_split_turns_keeps_it(files):
    data = files(
        template(HEADING + LAST_TRACE + "{{ m.content }}<end>"), reasoned("q", "a", "r", "b", "s", "c"), chat(*"qarb")
    )

    _, warned = shown(*data, TOKENS, "data.split_turns=false")
    documents, said = shown(*data, TOKENS)

    assert "strips 2 reasoning trace(s)" in warned and "a.jsonl:1" in warned and "data.split_turns=true" in warned
    assert said == ""
    assert documents == [
        "<u>q<end><a>[(why a)a<end>]",
        "<u>q<end><a>a<end><u>r<end><a>[(why b)b<end>]",
        "<u>q<end><a>a<end><u>r<end><a>b<end><u>s<end><a>[(why c)c<end>]",
        "<u>q<end><a>[a<end>]<u>r<end><a>[b<end>]",
    ]


def test_answers_with_no_stop_token_are_counted_and_split_turns_gives_them_one(files):
    data = files(template("{{ m.role[0] }}: {{ m.content }}; ", prompt="a: "), chat(*"qarb"))

    assert "no stop token after 1 answer(s)" in shown(*data, "data.split_turns=false")[1]
    assert shown(*data) == (["u: q; a: [a$]", "u: q; a: a; u: r; a: [b$]"], "")


@pytest.mark.parametrize(
    ("body", "record", "expected"),
    [
        ("{{ m.content }}", reasoned(*"qarb"), "leaves 2 reasoning trace(s)"),
        ("{{ m.content.split('</think>')[-1] }}", chat("q", "<think>a</think>a"), "leaves 1 reasoning trace(s)"),
        ("{{ m.content }}", with_a_call(), "leaves 1 tool call(s)"),
        ("{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}", with_a_call(), "leaves 1 tool call(s)"),
        (
            "{{ m.content if not m.tool_calls }}" + CALLS,
            with_a_call({**CALL, "content": "Wait."}),
            "leaves 1 answer(s)",
        ),
        ("{{ m.content if m.role != 'tool' }}" + CALLS, with_a_call(), "the first is a tool message at"),
        ("{{ m.content }}", {**chat("q", "a"), "tools": [{"name": "f"}]}, "the first is the field tools at"),
        (TRACE + "{% generation %}{{ m.content }}{% endgeneration %}", reasoned("q", "a"), "leaves 1 reasoning"),
    ],
)
def test_what_a_template_drops_is_refused_with_the_fix(files, body, record, expected):
    data = files(template(HEADING + body + "<end>"), record)

    said = refusal(*data, TOKENS, seq_len=400)
    (allowance,) = shlex.split(said.rpartition(": ")[2])

    assert expected in said and "data.chat_template" in said and "split_turns" not in said
    assert expected in shown(*data, TOKENS, allowance)[1]


def test_a_turn_far_into_a_conversation_is_split_where_its_history_is_rewritten(files):
    marks_last_question = "{{ '!' if m.role == 'user' and loop.revindex <= 2 }}"
    data = files(template(HEADING + marks_last_question + "{{ m.content }}<end>"), chat(*"qa" * 20))

    documents, _ = shown(*data, TOKENS)

    assert documents == ["<u>q<end><a>a<end>" * turn + "<u>!q<end><a>[a<end>]" for turn in range(20)]


def test_a_stop_token_that_the_tokenizer_lacks_is_refused_and_the_fix_works(files):
    data = files(template("<|go|>{{ m.role }} {{ m.content }}<|halt|>", "<|go|>assistant "), chat("q", "Hello."))

    message = refusal(*data, seq_len=99)
    (fix,) = shlex.split(message.rpartition(": ")[2])
    prepared = plan_of(*data, fix, seq_len=99).data

    assert "<|halt|>, which is not one token" in message
    assert shown(*data, fix) == (["<|go|>user q<|halt|><|go|>assistant [Hello.<|halt|>]"], "")
    assert (prepared.vocab, prepared.stop_tokens) == (259, [257])


def test_a_record_with_tools_gets_the_template_that_transformers_picks(tmp_path, make_tokenizer):
    from transformers import AutoTokenizer

    usual = template("<|start|>{{ m.role }}:{{ m.content }}<|stop|>", "<|start|>assistant:")
    named = {"default": usual, "tool_use": "{{ tools | tojson }}" + usual}
    folder = make_tokenizer(chat_template=[{"name": name, "template": text} for name, text in named.items()])
    records = [chat("q", "a"), {**chat("q", "a"), "tools": [{"name": "f"}]}]
    path = write_lines(tmp_path / "a.jsonl", records)

    rows = everything(corpus_of("chat", path, f"data.tokenizer={folder}", "data.packing=false", seq_len=64))[
        "input_ids"
    ]

    for row, record in zip(rows.tolist(), records, strict=True):
        theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(record["messages"], record.get("tools"))
        assert row[: len(theirs["input_ids"])] == theirs["input_ids"]


def test_a_token_that_reaches_from_the_question_into_the_answer_is_not_learned(files, make_tokenizer):
    data = files(template("{{ m.content }}{{ eos_token if m.role == 'assistant' }}", ""), chat("1 t", "he 2"))

    assert shown(*data, f"data.tokenizer={make_tokenizer()}")[0] == ["1 the[ 2<|stop|>]"]


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    (file := tmp_path_factory.mktemp("template") / "mine.jinja").write_text(
        template(HEADING + "{{ m.content | trim }}" + CALLS + "{{ eos_token }}")
    )
    return SampleMaker(Data(kind="chat", chat_template=str(file)), load_tokenizer("bytes"))


def samples_of(sampler, record):
    return sampler.samples(record, [], lambda conversation, _, notices: sampler.of_conversation(conversation, notices))


QUOTING = st.lists(st.sampled_from(["a", " ", "\n", "7", "é", "<a>", "<u>", "<|endoftext|>", '"']), max_size=5).map(
    "".join
)
FIELDS = st.sampled_from([
    "messages", "role", "content", "tool_calls", "function", "name", "arguments", "tools", "type", "text", "value",
    "reasoning", "weight", "prompt", "chosen", "completion", "system", "chat_template_kwargs", "function_call", "mask",
])  # fmt: skip
WORDS = st.sampled_from(["user", "assistant", "tool", "function_call", "developer", "text", "", "{}", '{"name": "f"}'])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(["user", "assistant", "tool"]), QUOTING), max_size=6))
def test_exactly_the_answers_are_learned_however_the_messages_quote_the_template(sampler, turns):
    messages = [{"role": role, "content": text} for role, text in turns]

    learned = [sample.text[start:end] for sample in samples_of(sampler, messages) for start, end in sample.learned]

    assert learned == [f"{text.strip()}<|endoftext|>" for role, text in turns if role == "assistant" and text.strip()]


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.dictionaries(FIELDS, JSON, max_size=2), WORDS, st.dictionaries(FIELDS, JSON, max_size=3))
def test_a_strange_record_is_refused_or_leaves_its_question_unlearned(sampler, fields, role, message):
    question, answer = chat("Why?", "Because.")["messages"]
    try:
        samples = samples_of(sampler, {"messages": [question, {"role": role, **message}, answer], **fields})
    except BadRecord:
        return

    assert not any("Why?" in sample.text[start:end] for sample in samples for start, end in sample.learned)


def test_the_work_grows_as_the_conversation_does(tmp_path, monkeypatch):
    """A result that is no text differs in each turn, so nothing that was learned of the template can be reused."""
    (file := tmp_path / "mine.jinja").write_text(template(HEADING + "{{ m.content }}" + CALLS + "{{ eos_token }}"))
    rendered, render = [], ChatTemplate.render
    monkeypatch.setattr(ChatTemplate, "render", lambda *a, **k: rendered.append(len(a[1])) or render(*a, **k))

    def messages_rendered(turns):
        steps = [message for n in range(turns) for message in (CALL, {"role": "tool", "content": {"sum": n}})]
        rendered.clear()
        sampler = SampleMaker(Data(kind="chat", chat_template=str(file)), load_tokenizer("bytes"))
        (sample,) = samples_of(sampler, {"messages": [*chat("q")["messages"], *steps]})
        assert {sample.text[start:end] for start, end in sample.learned} == {f"add{json.dumps({'x': 2})}<|endoftext|>"}
        assert len(sample.learned) == turns
        return sum(rendered)

    assert messages_rendered(400) <= 10 * messages_rendered(40)


def test_the_stop_tokens_leave_out_one_that_also_ends_the_reasoning(files):
    plan = plan_of(*files(THREE_ENDINGS, with_a_call()), TOKENS, seq_len=99)

    assert load_tokenizer("bytes", plan.config.data.added_tokens).decode(plan.data.stop_tokens) == "<call><done>"
