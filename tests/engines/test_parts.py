"""The small pieces that every layout rests on."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.plans import SMALL
from trainyard import check
from trainyard.plan import BatchSizes
from trainyard.plan.course import Course
from trainyard.plan.schedules import learning_rate
from trainyard_plugins.base.boxes import Box
from trainyard_plugins.data.order import MOST_LISTED, Order, evaluation_rounds
from trainyard_plugins.objectives import cross_entropy as loss

seeded = settings(derandomize=True, deadline=None, database=None)


@seeded
@given(st.lists(st.integers(1, 4), max_size=4), st.data())
def test_a_flat_run_of_a_box_is_covered_in_order(shape, data):
    whole = torch.arange(math.prod(side + 2 for side in shape)).view([side + 2 for side in shape])
    box = Box((1,) * len(shape), tuple(shape))
    start, stop = sorted(data.draw(st.tuples(*[st.integers(0, box.size)] * 2)))

    parts = [whole[part.slices()].flatten().tolist() for part in box.cover(start, stop)]

    assert list(itertools.chain(*parts)) == whole[box.slices()].flatten()[start:stop].tolist()
    assert len(parts) <= max(1, 2 * len(shape) - 1)


def order_of(samples, seed=5, sizes=None):
    plan = check([*SMALL, f"train.seed={seed}"]).plan
    return Order(replace(plan, batch=sizes or plan.batch, course=Course()), samples)


@pytest.mark.parametrize(("dp", "micro"), [(1, 12), (1, 3), (2, 2), (3, 1), (4, 3)])
def test_the_order_of_samples_does_not_depend_on_the_layout(dp, micro):
    order = order_of(17, sizes=BatchSizes(12, micro, 12 // dp // micro))

    dealt = [order.micro_batches(step, rank) for step in range(3) for rank in range(dp)]

    flat = [index for batches in dealt for batch in batches for index in batch]
    assert flat == list(map(order_of(17).sample, range(36)))


@pytest.mark.parametrize("size", [17, MOST_LISTED + 3])
def test_each_epoch_holds_each_sample_once_in_an_order_that_the_seed_decides(size):
    order = order_of(size)

    first, second = list(map(order.sample, range(size))), list(map(order.sample, range(size, size + 17)))

    assert sorted(first) == list(range(size))
    assert len(set(second)) == 17
    assert second != first[:17] != list(map(order_of(size, seed=6).sample, range(17)))


def test_a_vast_corpus_is_shuffled_as_a_whole_and_as_it_always_was():
    order = order_of(10**10)

    drawn = np.array(list(map(order.sample, range(10_000))))

    assert np.histogram(drawn, 10, (0, 10**10))[0].min() > 900
    assert abs(np.corrcoef(drawn[:-1], drawn[1:])[0, 1]) < 0.04
    assert drawn[2:4].tolist() == [9817501273, 8613102704]  # stored runs resume into this order


@seeded
@given(st.integers(1, 700), st.integers(1, 5), st.integers(1, 4))
def test_evaluation_counts_each_sample_once_and_keeps_the_ranks_in_step(size, micro, ranks):
    rounds = [list(evaluation_rounds(size, micro, ranks, rank)) for rank in range(ranks)]

    counted = [index for mine in rounds for batches, counts in mine if counts for batch in batches for index in batch]
    assert sorted(counted) == list(range(size))
    assert len({str([list(map(len, batches)) for batches, _ in mine]) for mine in rounds}) == 1


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (["schedule=constant"], [0.5, 1, 1, 1, 1, 1]),
        (["schedule=linear", "schedule.final_fraction=0"], [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (["schedule=cosine", "schedule.final_fraction=0.2"], [0.5, 1, 1, 0.88284, 0.6, 0.31716]),
        (["schedule=wsd", "schedule.decay_fraction=0.34", "schedule.final_fraction=0"], [0.5, 1, 1, 1, 1, 0.5]),
    ],
)
def test_schedules(schedule, rates):
    plan = check([*schedule, "optimizer.lr=1", "train.steps=6", "schedule.warmup_steps=2", "batch.accumulation=2"]).plan

    assert [learning_rate(plan, done) for done in range(6)] == pytest.approx(rates, abs=1e-5)


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("counted", [0, 1, 11])
def test_the_chunked_loss_has_the_value_and_the_gradients_of_cross_entropy(counted, softcap, monkeypatch):
    monkeypatch.setattr(loss, "loss_chunk_tokens", lambda vocab, hidden: 4)
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, 7, 5, requires_grad=True), torch.randn(9, 5, requires_grad=True)
    labels = torch.randint(9, (14,)).masked_fill(torch.randperm(14) >= counted, -100).view(2, 7)
    logits = (hidden @ weight.T).flatten(0, 1)
    plain = F.cross_entropy(
        (logits / softcap).tanh() * softcap if softcap else logits, labels.flatten(), reduction="sum"
    )

    ours = loss.output_loss(hidden, weight, {"labels": labels}, 8.0, loss.Vocabulary(9, softcap=softcap), None)

    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(3 * value, [hidden, weight]) for value in (ours, plain)))
