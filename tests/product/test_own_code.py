"""Users' own models, optimizers and buffers get ZeRO, precision, checkpoints and verify with no extra work."""

import os
import random

import numpy as np
import pytest
import torch
from torch import nn

from tests.checkpoints.test_any_layout import column, go_on
from tests.support.commands import succeeded, trainyard
from tests.support.models import Mixer
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import RankFailed, on_ranks
from trainyard import check
from trainyard_plugins.base.blueprint import Blueprint, ModelBuilder, whole_placements
from trainyard_plugins.models.custom import TaskNetwork
from trainyard_plugins.models.weights.seeded import SeededWeights
from trainyard_plugins.optimizers.rules.rule import Coefficients, Rule
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import compare
from trainyard_plugins.verification.verdict import TOLERANCES, faults, verify

HERE = "tests.product.test_own_code"
MIXER = ["cluster.device=cpu", "model._target_=tests.support.models.Mixer", "data.seq_len=8", "batch.global_size=12"]
POINTS = [f"model._target_={HERE}.normalised", f"data._target_={HERE}.points", "task.kind=classification"]
POINTS += ["cluster.device=cpu", "batch.global_size=8", "batch.micro_size=4"]


def normalised():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


def points():
    inputs = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > 0).long())


class Noisy:
    """Draws from each global generator, as it is made and for each item. Labels go with the inputs' noise."""

    def __init__(self):
        self.shift = random.random() + np.random.rand() + torch.rand(())

    def __len__(self):
        return 8

    def __getitem__(self, index):
        inputs = torch.randn(3) + self.shift * (random.random() - np.random.rand())
        return inputs, int(inputs[0] > 0)


def two_layers():
    return nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 2))


def items(kind):
    return {
        "bare": [torch.ones(3)] * 4,
        "ragged": [(torch.ones(n), 0) for n in range(1, 5)],
        "text": [{"inputs": torch.ones(3), "labels": 0, "name": "a"}] * 4,
    }[kind]


@ModelBuilder
def own_part(plan, mesh, criterion):
    model = Mixer()
    source = SeededWeights(0, {name: tuple(parameter.shape) for name, parameter in model.named_parameters()})
    network = TaskNetwork(model, criterion, torch.float32, is_last=True)
    return Blueprint(network, whole_placements(model), source, [])


def adagrad_update(k, weight, grad, squares):
    grad = grad + weight * k.decay
    squares = squares + grad * grad
    return weight - k.lr * grad / (squares.sqrt() + k.floor), squares


ADAGRAD = Rule(
    "adagrad",
    ("sum",),
    lambda hyper, step: Coefficients(lr=hyper["lr"], floor=hyper["floor"], decay=hyper["weight_decay"]),
    adagrad_update,
    settings={"floor": 1e-10},
)


class Normalising(torch.optim.SGD):
    """Not element-wise: each parameter's gradient is given length 1."""

    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight.grad /= weight.grad.norm() + 1e-12
        super().step()


@pytest.mark.parametrize(
    "asked",
    [
        "sharding.stage=3 precision=bf16 train.recompute=true",
        "sharding.stage=2 precision=fp16 precision.level=O1",
        "parallel.pp=2 model.args.tied=true",
    ],
)
def test_verify_says_yes_to_a_users_model(asked):
    verdict = on_ranks(2, verify, plan_for(*MIXER, "cluster.procs_per_node=2", *asked.split()))[0]

    assert [part["faults"] for part in verdict["passes"]] == [[]] * 4


def test_verify_says_yes_to_a_model_that_builds_its_own_part():
    verdict = on_ranks(2, verify, plan_for(*MIXER, f"model._target_={HERE}.own_part", "cluster.procs_per_node=2"), 1)[0]

    assert [part["faults"] for part in verdict["passes"]] == [[]] * 4


def test_a_rule_of_the_users_takes_its_args_and_is_verified():
    asked = [*SMALL, "cluster.procs_per_node=2", "optimizer.lr=0.01"]
    own = plan_for(*asked, f"optimizer._target_={HERE}.ADAGRAD", "optimizer.args.floor=0.1")
    torchs = plan_for(*asked, "optimizer._target_=torch.optim.Adagrad", "optimizer.args.eps=0.1")

    torch.testing.assert_close(*(on_ranks(2, go_on, plan, 3)[0][1] for plan in (own, torchs)))
    assert faults(on_ranks(2, compare, own, 3, False)[0], TOLERANCES["fp32"], is_sgd=True) == []


def test_random_augmentation_is_the_same_on_every_layout_and_after_a_resume(tmp_path):
    asked = [*POINTS, f"model._target_={HERE}.two_layers", f"data._target_={HERE}.Noisy", "optimizer.lr=1e-9"]

    ((unbroken, _),) = on_ranks(1, go_on, plan_for(*asked), 4)
    before, _ = on_ranks(2, go_on, plan_for(*asked, "parallel.pp=2"), 2, None, tmp_path / "saved")[0]
    after, _ = on_ranks(2, go_on, plan_for(*asked, "parallel.dp=2"), 2, tmp_path / "saved")[0]

    assert column(before + after, "loss") == pytest.approx(column(unbroken, "loss"), rel=1e-5)
    assert len({round(loss, 4) for loss in column(unbroken, "loss")}) == 4  # each epoch draws anew


def test_a_model_that_lists_no_layers_is_told_how_to():
    plan = plan_for(*MIXER, "model._target_=tests.support.models.Branching", "model.args.when=never", "parallel.pp=2")

    with pytest.raises(RankFailed, match=r"Refused: parallel.pp=2 needs .*pipeline_layers"):
        on_ranks(2, go_on, plan, 1)


@pytest.mark.parametrize("name", ["Adagrad", "Adamax", "NAdam", "RMSprop"])
def test_an_element_wise_torch_optimizer_runs_sharded_and_resumes_on_another_layout(name, tmp_path):
    asked = [*SMALL, f"optimizer._target_=torch.optim.{name}", "optimizer.args.eps=1e-5", "clipping.max_norm=0.2"]
    two, three = (plan_for(*asked, f"cluster.procs_per_node={n}", f"sharding.stage={n}") for n in (2, 3))

    steps = on_ranks(2, compare, two, 3, False)[0]
    on_ranks(2, go_on, two, 1, None, tmp_path / "saved")
    resumed, _ = on_ranks(3, go_on, three, 2, tmp_path / "saved")[0]

    assert faults(steps, TOLERANCES["fp32"], is_sgd=True) == []
    assert column(resumed, "loss") == pytest.approx([step.loss.plain for step in steps[1:]], rel=1e-5)


def test_an_optimizer_that_needs_whole_parameters_is_refused_under_sharding_and_runs_without(tmp_path):
    asked = [*SMALL, "cluster.procs_per_node=2", "optimizer._target_=torch.optim.Adafactor", "optimizer.lr=0.01"]

    (finding,) = check([*asked, "sharding.stage=1"]).errors
    plan = plan_for(*asked)
    steps = on_ranks(2, compare, plan, 3, False)[0]
    on_ranks(2, go_on, plan, 1, None, tmp_path / "saved")
    resumed, _ = on_ranks(2, go_on, plan, 2, tmp_path / "saved")[0]

    assert finding.fix == ["sharding.stage=0"]
    assert faults(steps, TOLERANCES["fp32"], is_sgd=True) == []
    assert column(resumed, "loss") == pytest.approx([step.loss.plain for step in steps[1:]], rel=1e-5)


def test_the_workers_find_out_whether_an_unknown_optimizer_is_element_wise():
    with pytest.raises(RankFailed, match=r"Refused: .*Normalising needs whole parameters"):
        on_ranks(1, go_on, plan_for(*SMALL, f"optimizer._target_={HERE}.Normalising"), 1)


def buffers_after(plan, steps, source=None, target=None):
    from trainyard_plugins.checkpoints.reader import Checkpoint

    if target:
        go_on(plan, steps, None, target)
    trainer = Trainer(plan, source and Checkpoint(source))
    for _ in range(0 if source else steps):
        trainer.step()
    return trainer.buffers


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_running_statistics_are_in_the_checkpoint(precision, tmp_path):
    plan = plan_for(*POINTS, f"precision={precision}", "train.recompute=true")

    (trained,) = on_ranks(1, buffers_after, plan, 3, None, tmp_path / "saved")
    (loaded,) = on_ranks(1, buffers_after, plan, 0, tmp_path / "saved")

    assert trained["1.num_batches_tracked"] == 6
    torch.testing.assert_close(loaded, trained, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        (["model._target_=no_such_package.Net"], "no_such_package.Net could not be loaded: ModuleNotFoundError"),
        ([*MIXER, "model.args.depht=3"], "Mixer failed with TypeError: .*depht.*Check its args"),
        (["model._target_=builtins.dict"], "gave a dict. It must give an nn.Module"),
        ([*MIXER, "data._target_=builtins.list"], "builtins.list must have .* at least one item"),
        ([*POINTS, f"data._target_={HERE}.items", "data.args.kind=bare"], "is a Tensor. Give a dict"),
        ([*POINTS, f"data._target_={HERE}.items", "data.args.kind=ragged"], "stacked in their field inputs"),
        ([*POINTS, f"data._target_={HERE}.items", "data.args.kind=text"], "stacked in their field name"),
        ([*MIXER, f"optimizer._target_={HERE}.ADAGRAD", "optimizer.args.flor=1"], "Did you mean floor"),
        ([*MIXER, "optimizer._target_=builtins.list"], "must be a subclass of torch.optim.Optimizer"),
    ],
)
def test_a_broken_plugin_is_named(asked, words):
    with pytest.raises(RankFailed, match=f"Refused: .*{words}"):
        on_ranks(1, go_on, plan_for("cluster.device=cpu", *asked), 1)


def test_a_cluster_of_the_users_own_starts_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (tmp_path / "mine.py").write_text(
        "from trainyard.clusters.local import LocalCluster\n"
        "class Noting(LocalCluster):\n"
        "    def start(self, plan, folder):\n"
        "        (folder.path / 'note').write_text(str(plan.world_size))\n"
        "        return super().start(plan, folder)\n"
    )
    asked = [*SMALL, "train.steps=2", "cluster._target_=mine.Noting", f"run.dir={tmp_path / 'run'}"]

    succeeded(trainyard("train", *asked, *check(asked).fix))

    assert (tmp_path / "run/note").read_text() == "1"


def test_the_check_imports_nothing_that_a_config_names(tmp_path):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")

    result = trainyard("check", "model._target_=trap.Net", cwd=tmp_path)

    assert result.returncode == 0 and "Not checked: trap.Net" in result.stdout
