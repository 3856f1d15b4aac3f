"""Every pair of settings that the resolver can choose, under the compiler."""

from functools import partial
from unittest import mock

import pytest
import torch

from tests.support.chosen_settings import CASES, plan_of
from tests.support.compiling import only_blocks_compiled
from tests.support.device import PACKED
from tests.support.hf_models import save_model
from tests.support.plans import plan_for
from tests.support.ranks import on_ranks
from trainyard_plugins.verification.comparison import compare
from trainyard_plugins.verification.verdict import plan_faults

pytestmark = pytest.mark.slow


def traced(plan):
    """Traces and partitions as a run does, and leaves out only the writing of kernels."""
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    without_kernels = partial(torch.compile, backend="aot_eager_decomp_partition")
    with only_blocks_compiled(), mock.patch.object(torch, "compile", without_kernels):
        return compare(plan, 2), counters["stats"]["unique_graphs"], list(counters["graph_break"])


@pytest.mark.parametrize("case", CASES)
def test_compiled_blocks_share_their_graphs_and_train_the_plain_model(case, tmp_path):
    plan = plan_of(case, tmp_path, "train.compile=true")

    steps, graphs, breaks = on_ranks(2, traced, plan)[0]

    assert len(steps) == 2 and plan_faults(steps, plan) == []
    if "3_5" not in case["model"]:  # the first block may have its own, as its input is of another kind
        assert 1 <= graphs <= 2 and breaks == []


@pytest.mark.parametrize("recompute", [False, "selective"])
def test_around_the_layers_with_a_state_depth_adds_no_graph(recompute, tmp_path):
    case = CASES[0].values[0] | {"model": "hf qwen3_5_text", "train.recompute": recompute}
    plans = (plan_of(case, tmp_path / str(layers), "train.compile=true", layers=layers) for layers in (4, 8))

    shallow, deep = (on_ranks(2, traced, plan)[0][1] for plan in plans)

    assert 0 < shallow == deep


@pytest.mark.parametrize("recompute", ["selective", "true"])
def test_the_routers_logits_leave_a_compiled_block_for_the_balancing_loss(recompute, tmp_path):
    model = save_model(tmp_path, "qwen3_moe", router_aux_loss_coef=1.0)
    words = ["model=hf", f"model.path={model}", *PACKED, "cluster.device=cpu", "batch.global_size=2", "optimizer=sgd"]
    plan = plan_for(*words, "train.compile=true", f"train.recompute={recompute}", "schedule.warmup_steps=0")

    steps, graphs, _ = on_ranks(1, traced, plan)[0]

    assert len(steps) == 2 and plan_faults(steps, plan) == []
    assert graphs >= 1
