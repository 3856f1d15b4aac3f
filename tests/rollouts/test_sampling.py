"""How a token is drawn, and how completions are packed."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trainyard_plugins.base.generation import Decoding, Request
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.models.attention import Documents
from trainyard_plugins.rollouts.groups import Group
from trainyard_plugins.rollouts.packing import own_rows, row_batch
from trainyard_plugins.training.generation.wave import Wave

TOKENS = st.lists(st.integers(1, 99), min_size=1, max_size=6)


def test_tokens_come_as_often_as_their_probability_at_the_temperature():
    logits, count = torch.randn(11, generator=torch.Generator().manual_seed(0)), 4000
    wave = Wave([Request([0], list(range(count)), 1)], Decoding((), 0.7))

    tokens, log_probs = wave.draw(logits.expand(count, -1), range(count))

    expected = (logits / 0.7).softmax(0)
    assert ((tokens.bincount(minlength=11) - count * expected) ** 2 / (count * expected)).sum() < 30  # p = 0.001
    torch.testing.assert_close(log_probs, expected.log()[tokens])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(TOKENS, st.lists(TOKENS, min_size=1, max_size=4)), min_size=1, max_size=4), st.integers(1, 3))
def test_attention_sees_each_completion_once_after_its_whole_prompt(drawn, ranks):
    groups = [Group(0, prompt, completions, {}) for prompt, completions in drawn]

    rows = [own_rows(groups, 16, True, Axis(rank, ranks)) for rank in range(ranks)]

    seen = []
    for batch in (row_batch(row, lambda *_: {}, []) for own in rows for row in own if row):
        documents = Documents.of(batch)
        inputs, labels = (
            batch[name][0][documents.spread[0] if documents.spread else ...] for name in ("input_ids", "labels")
        )
        for some, last in zip(inputs.split(documents.lengths()), labels.split(documents.lengths()), strict=True):
            seen.append([*some.tolist(), int(last[-1])])
        assert batch["input_ids"].numel() <= 16
    assert sorted(seen) == sorted(group.prompt + tokens for group in groups for tokens in group.completions)
    assert len(set(map(len, rows))) == 1
