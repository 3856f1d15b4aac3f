"""The mixture changes along a run, and each source goes on from its own place."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.preparing import corpus_of, everything, plan_of, refusal, spelt, write_lines
from tests.support.commands import metrics, succeeded, trainyard
from tests.support.plans import SMALL
from trainyard.plan.course import Phase
from trainyard_plugins.data.corpus import Corpus
from trainyard_plugins.data.order import Order

PHASED = ["data.weights=[3,1,0]", "data.phases=[{at:0.6,weights:[0,1,1]}]", "train.steps=10", "batch.global_size=12"]


@pytest.fixture
def paths(tmp_path):
    def records(letter, count):
        return [{"text": f"{letter}{number:04d}"} for number in range(count)]

    counts = {"a": 100, "b": 42, "c": 8}
    return [write_lines(tmp_path / f"{letter}.jsonl", records(letter, count)) for letter, count in counts.items()]


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(
    st.lists(st.sampled_from([0.0, 0.1, 1.0, 3.0, 77.7]), min_size=1, max_size=9).filter(any), st.integers(0, 10**12)
)
def test_each_source_keeps_to_its_share_and_skips_no_place(weights, start):
    phase = Phase(0, weights, [0] * len(weights))
    places = phase.places_at(start)

    for position in range(start, start + 60):
        source, place = phase.at(position)
        assert place == places[source]
        assert weights[source]
        places[source] += 1

    assert places == phase.places_at(start + 60)
    assert places == pytest.approx([(start + 60) * weight / sum(weights) for weight in weights], abs=2.1, rel=1e-15)


def test_a_phase_changes_the_shares_and_no_source_begins_anew(paths):
    plan = plan_of("text", paths, "data.packing=false", *PHASED)
    corpus = Corpus(plan)
    order = Order(plan, len(corpus))

    seen = [spelt(row[:5]) for step in range(10) for row in corpus.batch(order.batch(step))["input_ids"].tolist()]

    assert Counter(text[0] for text in seen[:72]) == {"a": 54, "b": 18}
    assert Counter(text[0] for text in seen[72:]) == {"b": 24, "c": 24}
    assert {(text[0], times) for text, times in Counter(seen).items()} == {("a", 1), ("b", 1), ("c", 3)}


def test_the_dry_run_shows_how_often_each_source_is_seen(paths):
    words = ["check", "data=text", f"data.path=[{','.join(map(str, paths))}]", "data.packing=false", *PHASED]

    assert json.loads(succeeded(trainyard(*words, "--json")).stdout)["plan"]["passes_by_source"] == [0.54, 1, 3]
    assert "c.jsonl" in succeeded(trainyard(*words)).stdout


@pytest.mark.parametrize(
    ("phases", "said"),
    [
        ("[{at:0.5,weights:[1,1]}]", "2 weight(s) for 3"),
        ("[{at:0.5,weights:[0,0,0]}]", "All weights are 0"),
        ("[{at:900,weights:[1,1,1]}]", "a share of the run"),
        ("[{at:0.5,weights:[1,1,1]},{at:0.2,weights:[1,1,1]}]", "above the one before"),
        ("[{at:0.5,weight:[1,1,1]}]", "weights"),
        ("[{at:0.5,weights:[1,-1,1]}]", "at least 0"),
    ],
)
def test_phases_that_cannot_be_followed_are_refused(paths, phases, said):
    assert said in refusal("text", paths, f"data.phases={phases}")


@pytest.mark.parametrize("packing", ["data.packing=true", "data.packing=false"])
def test_held_out_rows_know_their_source(paths, packing):
    held_out = everything(corpus_of("text", paths, "data.weights=[1,1,1]", "data.eval_fraction=0.25", packing).held_out)

    letters = [set(spelt(row)) & set("abc") for row in held_out["input_ids"].tolist()]

    pairs = {(source, letter) for source, some in zip(held_out["source"], letters, strict=True) for letter in some}
    assert pairs == {(0, "a"), (1, "b"), (2, "c")}


@pytest.mark.slow
def test_each_source_has_the_held_out_loss_that_it_would_have_alone(paths, tmp_path):
    held_out = [write_lines(tmp_path / f"held-{one}.jsonl", [{"text": one * 50}] * 3) for one in "a0"]
    words = [*SMALL, "data=text", f"data.path=[{paths[0]},{paths[1]}]", "data.weights=[1,1]", "train.steps=4"]
    words += [f"data.eval_path=[{held_out[0]},{held_out[1]}]", f"run.dir={tmp_path}/run", "cluster.procs_per_node=2"]

    succeeded(trainyard("train", *words))

    for number, path in enumerate(held_out, 1):
        alone = json.loads(succeeded(trainyard("eval", tmp_path / "run", f"data.eval_path={path}", "--json")).stdout)
        assert metrics(tmp_path / "run")[-1][f"eval_loss_source_{number}"] == pytest.approx(
            alone["eval_loss"], rel=1e-5
        )
