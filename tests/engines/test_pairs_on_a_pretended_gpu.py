"""Every pair of settings that the resolver can choose, on a pretended GPU."""

from functools import partial

import pytest

from tests.support.chosen_settings import CASES, LAYERS, PASSES, plan_of
from tests.support.pretend_gpu import pretend_gpu
from tests.support.ranks import on_ranks
from trainyard_plugins.training.trainer import Trainer

pytestmark = pytest.mark.slow


def on_the_pretended_gpu(plan):
    with pretend_gpu() as gpu:
        trainer, addresses = Trainer(plan), set()
        for block in trainer.blueprint.blocks:
            note = partial(note_addresses, addresses)
            block.register_forward_pre_hook(note)
        for _ in range(2):
            trainer.step()
        gpu.waits.clear()
        trainer.step()
        waits = dict(gpu.waits)
        trainer.close()
    return waits, dict(gpu.errors), addresses


def note_addresses(addresses, block, _inputs):
    addresses.update(weight.data_ptr() % 16 for weight in block.parameters())


@pytest.mark.parametrize("case", CASES)
def test_tensors_are_where_they_belong_and_the_host_runs_ahead(case, tmp_path):
    """docs/limits.md lists the waits beyond a step's two."""
    most = 2 + PASSES * ("3_5" in case["model"])
    if "parallel.ep" in case["split"]:
        most += PASSES * LAYERS * (2 if case["train.recompute"] else 1)

    for waits, errors, addresses in on_ranks(2, on_the_pretended_gpu, plan_of(case, tmp_path)):
        assert errors == {}
        assert addresses == {0}
        assert case["offload"] or sum(waits.values()) <= most, waits
