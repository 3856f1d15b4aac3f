"""CUDA's grouped product refuses a weight that starts between two 16-byte boundaries. The CPU would not notice."""

import pytest

from tests.support.hf_models import save_model
from tests.support.plans import plan_for
from tests.support.ranks import on_ranks
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import compare
from trainyard_plugins.verification.verdict import TOLERANCES, faults


def odd_plan(folder, ranks, layout):
    """The biases of its MLPs have 35 and 32 elements."""
    model = ["model=hf", f"model.path={save_model(folder, 'llama', intermediate_size=35, mlp_bias=True)}"]
    small = ["data.tokenizer=bytes", "data.seq_len=16", "batch.global_size=4", "batch.micro_size=1", "optimizer=sgd"]
    return plan_for(*model, *small, "cluster.device=cpu", f"cluster.procs_per_node={ranks}", *layout.split())


def remainders(plan):
    trainer, seen = Trainer(plan), set()

    def look(module, _inputs):
        seen.update(parameter.data_ptr() % 16 for parameter in module.parameters(recurse=False))

    for block in trainer.blueprint.blocks:
        for module in block.modules():
            module.register_forward_pre_hook(look)
    trainer.step()
    trainer.step()
    trainer.close()
    return seen


@pytest.mark.parametrize(("ranks", "stage"), [(1, 3), (2, 0), (2, 1), (2, 2), (2, 3)])
def test_every_weight_starts_on_a_boundary(tmp_path, ranks, stage):
    plan = odd_plan(tmp_path, ranks, f"sharding.stage={stage} precision=bf16")

    assert on_ranks(ranks, remainders, plan) == [{0}] * ranks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "sharding.stage=3"),
        (2, "sharding.stage=0 sharding.overlap=true"),
        (2, "sharding.stage=1"),
        (2, "sharding.stage=2 sharding.overlap=true"),
        (2, "sharding.stage=1 sharding.offload_optimizer=true"),
        (2, "sharding.stage=2 sharding.offload_optimizer=true"),
    ],
)
def test_the_gaps_change_no_update(tmp_path, ranks, layout):
    steps = on_ranks(ranks, compare, odd_plan(tmp_path, ranks, layout), 2)[0]

    assert faults(steps, TOLERANCES["fp32"], is_sgd=True) == []
