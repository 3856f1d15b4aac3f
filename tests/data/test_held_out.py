"""Held-out data is never trained on, however it is named."""

import os

import pytest

from tests.data.preparing import chat, corpus_of, learned, refusal, report_for, spelt, write_lines
from tests.resolver.asking import found
from tests.support.plans import plan_for
from trainyard_plugins.data.corpus import Corpus


def chats(path, letters):
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_lines(path, [chat("Why?", letter) | {"id": f"{path.name} {letter}"} for letter in letters])


def letters(samples):
    return "".join(sorted({*spelt(learned(samples))} - {"$"}))


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl"),
        ("train/a.jsonl", "dev/a.jsonl"),
        ("tides_train.jsonl", "tides.eval.jsonl"),
    ],
)
def test_a_folders_other_splits_are_left_out(tmp_path, names):
    for name, some in zip(names, ("ab", "x"), strict=True):
        chats(tmp_path / "test" / name, some)

    for named in (tmp_path / "test", tmp_path / "test/**/*.jsonl"):
        assert letters(corpus_of("chat", named, seq_len=64)) == "ab"
    assert letters(Corpus(plan_for("data=chat", f"data.dataset={tmp_path / 'test'}"))) == "ab"
    assert letters(corpus_of("chat", [tmp_path / "test" / name for name in names], seq_len=64)) == "abx"


def test_beside_no_training_split_the_name_is_in_doubt(tmp_path):
    chats(tmp_path / "set/chats.jsonl", "ab")
    other = chats(tmp_path / "set/web-dev.jsonl", "x")

    assert "web-dev.jsonl" in refusal("chat", tmp_path / "set", seq_len=64)
    assert letters(corpus_of("chat", tmp_path / "set", f"data.eval_path={other}", seq_len=64)) == "ab"


def test_a_folder_of_code_keeps_its_tests(tmp_path):
    (tmp_path / "code").mkdir()
    for name, text in (("train.py", "aaa"), ("test_train.py", "xxx")):
        (tmp_path / "code" / name).write_text(text)

    assert letters(corpus_of("text", tmp_path / "code")) == "ax"


def test_a_copy_of_a_held_out_record_is_not_trained_on(tmp_path):
    train, held_out = chats(tmp_path / "set/train.jsonl", "xaby"), chats(tmp_path / "held.jsonl", "xy")

    report = report_for("chat", train, f"data.eval_path={held_out}", seq_len=64)
    sliced = Corpus(plan_for("data=chat", f"data.dataset={train.parent}", "data.eval_split='train[:50%]'"))

    assert letters(Corpus(report.plan)) == "ab" and "2 record(s)" in found(report, "held-out-copies").message
    assert (letters(sliced), letters(sliced.held_out)) == ("by", "ax")


def test_evaluating_on_all_of_the_training_data_is_called_that(tmp_path):
    train, copy = (chats(tmp_path / name, "ab") for name in ("a.jsonl", "b.jsonl"))

    report = report_for("chat", train, f"data.eval_path={copy}", seq_len=64)

    assert "is a training loss" in found(report, "held-out-copies").message and letters(Corpus(report.plan)) == "ab"


@pytest.mark.parametrize("seq_len", [8, 64])
def test_a_fraction_holds_out_whole_texts_whatever_the_length_of_a_sequence(tmp_path, seq_len):
    path = write_lines(tmp_path / "a.jsonl", [{"text": letter * 30} for letter in "abcdefgh"])

    corpus = corpus_of("text", path, "data.eval_fraction=0.25", seq_len=seq_len)

    assert (letters(corpus), letters(corpus.held_out)) == ("acdegh", "bf")


def test_and_all_turns_of_a_conversation(tmp_path):
    (template := tmp_path / "t.jinja").write_text(  # it rewrites earlier turns, so each gets a sample
        "{% for m in messages %}{{ m.role }}:{{ m.content if loop.last or m.role == 'user' else '-' }}{{ eos_token }}"
        "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    path = write_lines(tmp_path / "a.jsonl", [chat("?", letter, "?", letter) for letter in "ABCD"])

    corpus = corpus_of("chat", path, "data.eval_fraction=0.25", f"data.chat_template={template}", seq_len=64)

    assert (letters(corpus), spelt(learned(corpus.held_out))) == ("ACD", "B$B$")


def test_a_data_set_is_read_again_after_an_edit_that_keeps_its_date(tmp_path):
    for answer in "ab":
        os.utime(chats(tmp_path / "set/train.jsonl", answer), (1e9, 1e9))

        assert letters(Corpus(plan_for("data=chat", f"data.dataset={tmp_path / 'set'}"))) == answer
