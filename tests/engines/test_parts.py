"""The small pieces that every layout rests on."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from trainyard import check
from trainyard.plan import BatchSizes
from trainyard_plugins.base.boxes import Box
from trainyard_plugins.data.order import evaluation_rounds, micro_batch_indices, sample_indices
from trainyard_plugins.objectives import cross_entropy as loss
from trainyard_plugins.step.schedules import learning_rate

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


@pytest.mark.parametrize(("dp", "micro"), [(1, 12), (1, 3), (2, 2), (3, 1), (4, 3)])
def test_the_order_of_samples_does_not_depend_on_the_layout(dp, micro):
    sizes = BatchSizes(12, micro, 12 // dp // micro)

    dealt = [micro_batch_indices(5, 17, sizes, step, rank) for step in range(3) for rank in range(dp)]

    assert [index for batches in dealt for batch in batches for index in batch] == sample_indices(5, 17, range(36))


def test_each_epoch_holds_each_sample_once_in_an_order_that_the_seed_decides():
    first, second = sample_indices(5, 17, range(17)), sample_indices(5, 17, range(17, 34))

    assert sorted(first) == sorted(second) == list(range(17))
    assert second != first != sample_indices(6, 17, range(17))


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
