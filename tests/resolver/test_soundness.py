"""What the check accepts, trains."""

import math

import pytest
import torch

from tests.resolver.random_configs import accepted_config
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard.resolver.checker import Checker
from trainyard.resolver.deepspeed.policy import TUNING, ZERO
from trainyard_plugins.state.slices import WEIGHT
from trainyard_plugins.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("fresh_ranks")
CONFIGS = 200
EMBEDDING = "model.embed_tokens.weight"


def two_steps(plan):
    """Returns their records, and whether each part that this rank owns has moved."""
    trainer = Trainer(plan)

    def masters():
        return [torch.cat([values.flatten() for _, values in owned.boxes(WEIGHT)]) for owned in trainer.slices]

    before = masters()
    records = [trainer.step(), trainer.step()]
    parts = zip(trainer.slices, before, masters(), strict=True)
    moved = {owned.placement.name: not torch.equal(start, end) for owned, start, end in parts}
    trainer.close()
    return records, moved


def may_stay(name, overrides):
    """SGD has no decay here. A rank may own only rows of unseen tokens, and attention to one token has no choice."""
    has_no_say = "data.seq_len=1" in overrides and name.endswith(("q_proj.weight", "k_proj.weight"))
    return "optimizer=sgd" in overrides and (name == EMBEDDING or has_no_say)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(CONFIGS))
def test_an_accepted_config_trains_two_steps(seed):
    overrides = accepted_config(seed, Checker(launching=True))
    print("trainyard train", *overrides)
    plan = plan_for(*overrides)

    ranks = on_ranks(plan.world_size, two_steps, plan)

    assert any(moved.get(EMBEDDING) for _, moved in ranks)
    for records, moved in ranks:
        assert [name for name in moved if not moved[name] and not may_stay(name, overrides)] == []
        assert [record["loss"] for record in records] == [record["loss"] for record in ranks[0][0]]
        assert all(math.isfinite(record["loss"]) and not record["skipped"] for record in records)


TUNED = {
    2: {
        ZERO + "reduce_bucket_size": 700,
        ZERO + "use_multi_rank_bucket_allreduce": True,
        ZERO + "round_robin_gradients": True,
        "dump_state": True,
    },
    3: {
        ZERO + "sub_group_size": 1000,
        ZERO + "stage3_prefetch_bucket_size": 100,
        ZERO + "stage3_param_persistence_threshold": 2000,
        ZERO + "stage3_model_persistence_threshold": 3000,
        ZERO + "stage3_max_live_parameters": 0,
        ZERO + "stage3_max_reuse_distance": 0,
        ZERO + "stage3_allgather_sequential": True,
        ZERO + "offload_optimizer.pin_memory": True,
        ZERO + "offload_param.pin_memory": True,
        "comms_logger.enabled": True,
        "comms_logger.verbose": True,
    },
}


def two_steps_then_quiet(plan):
    import deepspeed.comm

    try:
        return two_steps(plan)
    finally:
        deepspeed.comm.configure(enabled=False, verbose=False)  # the logger outlives its engine


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_tuning_keys_leave_the_update_as_it_is(stage):
    assert {name for values in TUNED.values() for name in values} == set(TUNING)
    base = [*SMALL, "cluster.procs_per_node=2", f"sharding.stage={stage}", "batch.accumulation=2", "optimizer=sgd"]
    base += ["sharding.offload_optimizer=true", "sharding.offload_param=true"] * (stage == 3)
    tuning = [f"deepspeed.{name}={value}" for name, value in TUNED[max(stage, 2)].items()]

    plain, tuned = (on_ranks(2, two_steps_then_quiet, plan_for(*asked))[0][0] for asked in (base, base + tuning))

    for name in ("loss", "grad_norm"):
        assert [record[name] for record in tuned] == pytest.approx([record[name] for record in plain], rel=1e-6)
