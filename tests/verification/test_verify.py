"""`verify` says yes to the product, and no to each fault that is planted in it."""

import json
import threading
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support.commands import succeeded, trainyard
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard import check
from trainyard.planner.scale_down import scale_down
from trainyard_plugins.engines.deepspeed.adapters import stage0 as replicated
from trainyard_plugins.step import step
from trainyard_plugins.training import trainer
from trainyard_plugins.verification.verdict import verify

TWO = [*SMALL, "cluster.procs_per_node=2"]
RACE = [*TWO, "precision=fp16", "precision.loss_scale.initial=1024", "precision.delay_scale=true"]
RACE += ["batch.accumulation=2", "sharding.stage=0", "sharding.overlap=true"]


def failed_passes(verdict):
    assert verdict["ok"] == (not any(part["faults"] for part in verdict["passes"]))
    return [part["name"] for part in verdict["passes"] if part["faults"]]


def counting_copies_twice(plan):
    honest = trainer.list_slices
    with mock.patch.object(trainer, "list_slices", lambda *a: [replace(held, copies=1) for held in honest(*a)]):
        return verify(plan)


def keeping_overflow_to_itself(plan):
    honest = step.Step.share_totals

    def share_only_if_finite(self):
        mine = self.totals[0].clone()
        self.totals[0] = mine.nan_to_num(0, 0, 0)
        honest(self)
        if not mine.isfinite():
            self.totals[0] = mine

    with mock.patch.object(step.Step, "share_totals", share_only_if_finite):
        return verify(plan)


def scaling_by_a_constant(plan):
    honest = step.Step.run

    def doubled(self, *arguments):
        (updater,) = self.updaters
        update = updater.kernel.update
        with mock.patch.object(updater, "kernel", mock.Mock(wraps=updater.kernel)) as kernel:
            kernel.update = lambda g, t, scaling, *rest: update(
                g, t, replace(scaling, unscale=2 * scaling.unscale), *rest
            )
            return honest(self, *arguments)

    with mock.patch.object(step.Step, "run", doubled):
        return verify(plan)


class SlowReduction(threading.Thread):
    """A real all-reduce whose result arrives late, as it does on a side stream."""

    def __init__(self, tensor, group):
        super().__init__()
        self.tensor, self.result = tensor, tensor.clone()
        dist.all_reduce(self.result, group=group)
        self.start()

    def run(self):
        time.sleep(0.3)
        self.tensor.copy_(self.result)

    wait = threading.Thread.join


def with_slow_reduction(plan):
    slow = mock.Mock(all_reduce=lambda tensor, group, async_op: SlowReduction(tensor, group))
    with mock.patch.object(replicated, "dist", slow):
        return verify(plan, steps=1)


def test_the_product_passes():
    verdict = on_ranks(2, verify, plan_for(*TWO, "parallel.tp=2"))[0]

    assert failed_passes(verdict) == []
    assert [len(part["steps"]) for part in verdict["passes"]] == [3, 3, 3, 0]


def test_a_replicated_parameter_counted_twice_is_found():
    # With the tied embedding on both stages, the copies hold enough of the norm to show in any precision.
    for layout in (["parallel.tp=2"], ["parallel.pp=2", "model.tie_embeddings=true", "precision=bf16"]):
        assert "SGD, clipped" in failed_passes(on_ranks(2, counting_copies_twice, plan_for(*TWO, *layout))[0])


def test_an_unshared_overflow_is_found():
    plan = plan_for(*TWO, "precision=fp16", "precision.loss_scale.initial=1024", "sharding.stage=2")

    assert failed_passes(on_ranks(2, keeping_overflow_to_itself, plan)[0]) == ["overflow on one rank"]


def test_a_wrong_scale_that_adam_and_clipping_hide_is_found():
    plan = plan_for(*TWO, "clipping.max_norm=0.1")

    assert failed_passes(on_ranks(2, scaling_by_a_constant, plan)[0]) == ["SGD, not clipped"]


def test_the_step_waits_for_a_slow_reduction_before_it_divides():
    plan = plan_for(*RACE)

    assert plan.wait_for_reduction
    assert failed_passes(on_ranks(2, with_slow_reduction, plan)[0]) == []


def test_dividing_before_a_slow_reduction_ends_is_found():
    plan = replace(plan_for(*RACE), wait_for_reduction=False)

    assert "SGD, not clipped" in failed_passes(on_ranks(2, with_slow_reduction, plan)[0])


@pytest.mark.parametrize("asked", [[], ["parallel.ep=4", "parallel.pp=8"], ["parallel.ep=8", "parallel.pp=1"]])
def test_stages_and_experts_are_thinned_out_to_a_few_processes(asked, machine, tmp_path):
    asked = ["experiment=mixtral_ep", *asked, "check.waive=[device-memory]"]

    overrides, _ = scale_down(check(asked).draft, tmp_path)

    degrees = check([*asked, *overrides]).draft.parallel
    assert degrees.ep > 1
    assert degrees.reducing * degrees.tp * degrees.pp <= 8


@pytest.mark.slow
def test_the_command_shrinks_a_large_run_and_says_so(tmp_path):
    asked = ["model=llama3_8b", "precision=bf16", "sharding.stage=3", "train.recompute=true"]
    asked += ["cluster.gpu=h100_80gb", "cluster.nodes=8", "cluster.procs_per_node=8"]

    text = succeeded(trainyard("verify", *asked, cwd=tmp_path)).stdout

    assert "shrunk from 8,030,261,248 parameters" in text
    assert "dp is shrunk from 64 to 2" in text
    assert "ZeRO stage 3" in text
    assert "Yes: this trains the same model" in text
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_command_exits_with_1_when_the_run_cannot_match(tmp_path):
    # A static scale this small flushes the gradients to zero.
    scale = ["precision=fp16", "precision.loss_scale.dynamic=false", "precision.loss_scale.initial=1e-6"]

    result = trainyard("verify", "--json", *SMALL, *scale, cwd=tmp_path)

    assert result.returncode == 1
    assert "SGD, not clipped" in failed_passes(json.loads(result.stdout))
