"""Packing, held-out data and mixtures."""

import random
from collections import Counter

import numpy as np
import pytest

from tests.data.preparing import (
    END,
    IGNORED,
    chat,
    corpus_of,
    everything,
    learned,
    plan_of,
    refusal,
    report_for,
    spelt,
    write_lines,
)
from trainyard import check
from trainyard_plugins.data.corpus import Corpus
from trainyard_plugins.data.order import Order
from trainyard_plugins.data.prepare import packing


def letters(path, letter, records):
    """Each record fills one unpacked row of 16."""
    return write_lines(path, [{"text": f"{letter}{number:015}"} for number in range(records)])


@pytest.mark.parametrize("window", [7, packing.WINDOW_DOCUMENTS])
def test_packed_text_predicts_each_token_once_and_never_across_documents(tmp_path, monkeypatch, window):
    monkeypatch.setattr(packing, "WINDOW_DOCUMENTS", window)
    texts = ["^" + "abcdefghij"[n % 10] * (n % 37) for n in range(100)]
    corpus = corpus_of("text", write_lines(tmp_path / "a.jsonl", [{"text": text} for text in texts]))
    batch, whole = everything(corpus), "".join(text[1:] + "$" for text in texts)

    assert whole.startswith(spelt(learned(corpus)))
    assert len(whole) - len(learned(corpus)) < 16
    assert np.array_equal(batch["labels"] == IGNORED, batch["input_ids"] == END)
    assert np.array_equal(batch["position_ids"][:, 1:] == 0, batch["input_ids"][:, 1:] == ord("^"))
    assert set(np.diff(batch["position_ids"])[batch["position_ids"][:, 1:] > 0]) == {1}


def test_conversations_of_mixed_lengths_pack_tightly_and_stay_whole(tmp_path):
    chance = random.Random(0)
    pairs = [("q" * chance.randint(1, 60), f"{n}" + "a" * int(chance.expovariate(1 / 60) % 300)) for n in range(400)]
    path = write_lines(tmp_path / "a.jsonl", [chat(*pair) for pair in pairs])

    packed, padded = (corpus_of("chat", path, f"data.packing={on}", seq_len=400) for on in (True, False))

    inputs, starts = everything(packed)["input_ids"], everything(packed)["position_ids"] == 0
    assert sorted(spelt(learned(packed)).split("$")[:-1]) == sorted(answer for _, answer in pairs)
    assert spelt(learned(padded)) == "".join(answer + "$" for _, answer in pairs)
    assert len(padded) == len(pairs) == np.count_nonzero(inputs[starts] == ord("u"))
    assert np.count_nonzero(inputs) / inputs.size > 0.98


@pytest.fixture
def some_too_long(tmp_path):
    return write_lines(tmp_path / "a.jsonl", [chat("q", "fits"), chat("q", "x" * 99), chat("q" * 99, "a"), chat("q")])


def test_long_conversations_are_refused_with_the_length_that_holds_them(some_too_long):
    report = report_for("chat", some_too_long, seq_len=30)

    (error,) = report.errors
    assert "2 of 4 records are longer" in error.message and "a.jsonl:2" in error.message
    assert "data.overlong=drop" in error.message and error.fix == ["data.seq_len=118"]
    assert sorted(spelt(learned(corpus_of("chat", some_too_long, seq_len=118))).split("$")) == [
        "",
        "a",
        "fits",
        "x" * 99,
    ]


def test_long_conversations_are_cut_or_left_out_on_request(some_too_long):
    report = report_for("chat", some_too_long, "data.overlong=cut", seq_len=30)

    assert spelt(learned(corpus_of("chat", some_too_long, "data.overlong=cut", seq_len=30))) == "x" * 12 + "fits$"
    assert spelt(learned(corpus_of("chat", some_too_long, "data.overlong=drop", seq_len=30))) == "fits$"
    said = {finding.rule: finding.message for finding in report.findings}
    assert "2 of 4 records are longer" in said["overlong-records"]
    assert "1 of them keep no answer" in said["overlong-records"]
    assert "1 of 4 records are empty or have no answer" in said["records-lost"]
    assert "Raise data.seq_len" in refusal("chat", some_too_long, "data.overlong=cut", seq_len=8)


def test_the_end_of_a_text_is_learned_unless_it_is_to_be_left_over(tmp_path):
    (path := tmp_path / "a.txt").write_text("0123456789abcdefghij")

    assert spelt(learned(corpus_of("text", path))) == "123456789abcdefghij$"
    assert spelt(learned(corpus_of("text", path, "data.keep_tail=false"))) == "123456789abcdefg"
    assert "does not fill one sequence" in refusal("text", path, "data.keep_tail=false", seq_len=32)


def test_a_fraction_is_held_out_of_training(tmp_path):
    path = letters(tmp_path / "a.jsonl", "a", 50)

    corpus = corpus_of("text", path, "data.packing=false", "data.eval_fraction=0.2")

    train, held_out = (set(spelt(learned(part)).split("$")[:-1]) for part in (corpus, corpus.held_out))
    assert (len(train), len(held_out), len(train | held_out)) == (40, 10, 50)
    assert corpus_of("text", path).held_out is None
    assert "leaves nothing to evaluate" in refusal("text", path, "data.eval_fraction=0.001")
    assert "All of it is held out" in refusal("text", path, "data.eval_fraction=0.999")


def test_held_out_files_leave_the_training_tokens_as_they_are(tmp_path):
    alone = plan_of("text", letters(tmp_path / "train.jsonl", "a", 9))
    held = write_lines(tmp_path / "held.jsonl", [{"text": "short"}])
    asked = ("text", tmp_path, f"data.eval_path={held}")

    assert plan_of(*asked).learning == alone.learning
    assert plan_of(*asked).data.held_out_samples == 1
    assert spelt(learned(corpus_of(*asked).held_out)) == "hort$"
    assert "both name held-out data" in refusal(*asked, "data.eval_fraction=0.1")
    assert "is held out by data.eval_path" in refusal("text", held, f"data.eval_path={held}")


@pytest.mark.parametrize("in_place", ["data.in_place=true", "data.in_place=false"])
def test_a_mixture_has_its_weights_and_loses_no_row(tmp_path, in_place):
    paths = [letters(tmp_path / "a.jsonl", "a", 30), letters(tmp_path / "b.jsonl", "b", 4)]

    def an_epoch(weights):
        plan = plan_of("text", paths, "data.packing=false", f"data.weights={weights}", in_place)
        corpus = Corpus(plan)
        return corpus.batch(list(map(Order(plan, len(corpus)).sample, range(40))))["input_ids"].tolist()

    rows = an_epoch("[3,1]")

    assert Counter(spelt(row[:1]) for row in rows) == {"a": 30, "b": 10}
    assert sorted(Counter(map(spelt, rows)).values()) == [1] * 30 + [2, 2, 3, 3]
    assert rows == an_epoch("[6,2]") != an_epoch("[1,1]")
    assert "1 weight(s) for 2 path(s)" in refusal("text", paths, "data.weights=[1]", in_place)


def test_a_mixture_that_is_one_list_has_a_limit(tmp_path):
    paths = [letters(tmp_path / "a.jsonl", "a", 30), letters(tmp_path / "b.jsonl", "b", 4)]

    assert "too many to shuffle" in refusal("text", paths, "data.weights=[1e-12,1]", "data.in_place=false")


def test_your_own_dataset_is_left_to_the_workers():
    report = check(["data=text", "data._target_=mine.Images", "+data.args.size=3", "data.packing=false"])

    assert report.plan.data is None
    assert report.plan.learning["data.args"] == {"size": 3}
    assert [finding.keys for finding in report.findings if finding.rule == "no-effect"] == [["data.packing"]]
