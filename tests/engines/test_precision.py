"""Each precision option has its effect."""

from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.commands import metrics, trainyard
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard import check
from trainyard.config.sections.numerics import CASTABLE_OPS, LossScale, Precision
from trainyard_plugins.engines.autocast import FUNCTIONS
from trainyard_plugins.step.scaler import LossScaler
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import compare
from trainyard_plugins.verification.overflow import all_skip_together

PLAIN_SGD = ["optimizer=sgd", "clipping=none", "schedule=constant", "schedule.warmup_steps=0"]
OWN_MODEL = ["cluster.device=cpu", "model._target_=tests.support.models.Mixer", "data.seq_len=8", "batch.global_size=4"]


class KernelDtypes(TorchDispatchMode):
    """Below autocast and our casts: the dtypes that the kernels were really given."""

    def __init__(self):
        super().__init__()
        self.seen = defaultdict(set)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) else result
        if isinstance(first, torch.Tensor):
            self.seen[function.__name__.split(".")[0]].add(first.dtype)
        return result


def dtypes_of_a_step(plan):
    trainer = Trainer(plan)
    with KernelDtypes() as recorder:
        trainer.step()
    weights = {parameter.dtype for parameter in trainer.engine.placements}
    return dict(recorder.seen), weights, trainer.autocast.never_ran


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("name", "half"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_ops_run_in_the_format_that_their_list_says(name, half, recompute):
    asked = [*OWN_MODEL, f"precision={name}", "precision.level=O1", f"train.recompute={recompute}"]
    lists = ["precision.half_ops=[gelu,conv]", "precision.fp32_ops=[layer_norm,softmax]"]
    swapped = ["precision.fp32_ops=[gelu,linear]", "precision.half_ops=[layer_norm,softmax]"]

    ((seen, weights, never_ran),) = on_ranks(1, dtypes_of_a_step, plan_for(*asked, *lists))
    ((other, _, _),) = on_ranks(1, dtypes_of_a_step, plan_for(*asked, *swapped))

    assert weights == {torch.float32}
    assert never_ran == {"conv"}
    assert [seen[op] for op in ("gelu", "addmm", "native_layer_norm", "_softmax")] == [{half}] * 2 + [
        {torch.float32}
    ] * 2
    assert [other[op] for op in ("gelu", "addmm", "native_layer_norm", "_softmax")] == [{torch.float32}] * 2 + [
        {half}
    ] * 2


def test_every_op_that_the_check_accepts_can_be_cast():
    assert set(FUNCTIONS) == set(CASTABLE_OPS)


@pytest.mark.parametrize(
    ("lists", "words"),
    [
        (["precision.half_ops=[gleu]"], "Did you mean gelu?"),
        (["precision.half_ops=[gelu]", "precision.fp32_ops=[gelu]"], "gelu cannot run both"),
    ],
)
def test_an_unknown_or_doubly_listed_op_is_refused(lists, words):
    asked = ["precision=bf16", "precision.level=O1", *lists]

    (finding,) = check(asked).errors

    assert words in finding.message
    assert check([*asked, *finding.fix]).ok


def error_of_one_step(*overrides):
    (step,) = on_ranks(2, compare, plan_for(*SMALL, "cluster.procs_per_node=2", *PLAIN_SGD, *overrides), 1)[0]
    return step.distance


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_main_grad_is_closer_to_fp32_at_accumulation_64(stage):
    asked = [
        "precision=bf16",
        f"sharding.stage={stage}",
        "model.layers=1",
        "batch.global_size=128",
        "batch.accumulation=64",
    ]

    assert error_of_one_step(*asked) < 0.7 * error_of_one_step(*asked, "precision.main_grad=false")


@pytest.mark.parametrize("stage", [0, 2])
def test_delay_scale_keeps_small_fp16_gradients(stage):
    tiny_scale = ["precision=fp16", "precision.loss_scale.dynamic=false", "precision.loss_scale.initial=0.002"]
    asked = [*tiny_scale, f"sharding.stage={stage}", "batch.global_size=32", "batch.accumulation=16"]

    eager, delayed = error_of_one_step(*asked), error_of_one_step(*asked, "precision.delay_scale=true")

    assert eager > 0.1
    assert delayed < eager / 5


def test_the_wait_for_an_overlapped_reduction_is_a_note_and_not_a_ban():
    asked = ["precision=fp16", "precision.delay_scale=true", "batch.accumulation=4", "sharding.overlap=true"]
    asked += ["cluster.device=cpu", "cluster.procs_per_node=2"]
    static = ["precision.loss_scale.dynamic=false", "precision.loss_scale.initial=32768"]

    report = check(asked)

    assert report.ok and report.plan.wait_for_reduction
    assert [f.severity for f in report.findings if f.rule == "delayed-division-waits"] == ["note"]
    assert [finding.rule for finding in check([*asked, *static]).warnings] == ["delay-scale-headroom"]
    assert check([*asked, *static, "precision.loss_scale.initial=128"]).warnings == []


@pytest.mark.parametrize("victim", [0, -1])
@pytest.mark.parametrize(
    "layout",
    [
        "sharding.stage=0",
        "sharding.stage=2 sharding.offload_optimizer=true precision.level=O1",
        "sharding.stage=3 parallel.tp=2",
        "parallel.pp=2 parallel.tp=2",
        "parallel.pp=2 parallel.ep=2 precision.loss_scale.dynamic=false precision.loss_scale.initial=256",
    ],
)
def test_an_overflow_on_one_rank_makes_all_skip(layout, victim):
    plan = plan_for("model=tiny_moe", *SMALL, "cluster.procs_per_node=4", "precision=fp16", *layout.split())

    assert on_ranks(4, all_skip_together, plan, victim) == [True] * 4


def records_of(plan):
    trainer = Trainer(plan)
    return [trainer.step() for _ in range(plan.steps)]


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_scale_that_starts_too_high_falls_and_leaves_the_schedule_and_the_state_alone(stage):
    asked = [*SMALL, "cluster.procs_per_node=2", f"sharding.stage={stage}", "precision=fp16", "batch.accumulation=2"]
    plan = plan_for(*asked, "precision.loss_scale.initial=4194304", "train.steps=12", "schedule.warmup_steps=10")

    records, other_rank = on_ranks(2, records_of, plan)
    steps = on_ranks(2, compare, plan, 3, False)[0]

    skips = [record["skipped"] for record in records].index(False)
    assert skips > 1
    assert [record["loss_scale"] for record in records[: skips + 1]] == [2.0 ** (22 - n) for n in range(skips + 1)]
    assert [record["loss_scale"] for record in records] == [record["loss_scale"] for record in other_rank]
    assert {record["lr"] for record in records[: skips + 1]} == {3e-4 / 10}
    assert max(step.change.error for step in steps) < 5e-3  # bias correction has not moved either


def test_the_scale_follows_its_window_hysteresis_and_floor():
    scaler = LossScaler(Precision(dtype="fp16", loss_scale=LossScale(initial=8, minimum=4, window=2, hysteresis=2)))
    scales = []
    for overflow in [False, False, True, False, True, True, True, True, True]:
        scaler.update(overflow)
        scales.append(scaler.state.scale)

    assert scales == [8, 16, 16, 16, 16, 8, 8, 4, 4]
    assert scaler.hopeless_skips == 1


@pytest.mark.parametrize(("dtype", "steps"), [("fp16", 2 + 3), pytest.param("bf16", 3, marks=pytest.mark.slow)])
def test_a_run_that_can_only_skip_ends_and_says_what_to_try(dtype, steps, tmp_path, importable_tests):
    scale = ["precision.loss_scale.initial=4"] if dtype == "fp16" else []
    asked = [*OWN_MODEL, "model.args.poisoned=true", f"precision={dtype}", *scale, "precision.max_skips=3"]

    result = trainyard("train", *asked, f"run.dir={tmp_path}")

    assert result.returncode == 1
    assert "3 steps in a row had non-finite gradients" in result.stderr and "optimizer.lr" in result.stderr
    assert "was skipped" in result.stdout
    assert [(record["skipped"], record["grad_norm"]) for record in metrics(tmp_path)] == [(True, None)] * steps
