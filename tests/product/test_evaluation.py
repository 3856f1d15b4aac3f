"""Held-out evaluation, the best checkpoint, epochs and traces."""

import json
import math

import pytest
import torch

from tests.support.commands import metrics, succeeded, trainyard
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import gather_weights
from trainyard_plugins.verification.reference import Reference


def ours_and_plain(plan):
    trainer = Trainer(plan)
    trainer.step()
    ours = trainer.held_out_metrics()["eval_loss"]
    weights = gather_weights(trainer)
    next_loss = trainer.step()["loss"]
    if not weights:
        return None
    batch = trainer.samples.held_out.batch(range(len(trainer.samples.held_out)))
    with torch.no_grad():
        return ours, float(Reference(plan, weights).loss_sum(batch) / trainer.objective.count(batch)), next_loss


def second_loss(plan):
    trainer = Trainer(plan)
    return [trainer.step()["loss"] for _ in range(2)][1]


@pytest.mark.parametrize(
    ("world", "layout"),
    [(3, "sharding.stage=3"), (4, "parallel.pp=2 parallel.ep=2"), (4, "parallel.tp=2 sharding.stage=2")],
)
def test_evaluation_sees_each_held_out_token_once_without_dropout_and_leaves_training_alone(world, layout):
    asked = ["model=tiny_moe", *SMALL, "model.aux_loss_weight=0", "model.dropout=0.5", "data.eval_fraction=0.045"]
    plan = plan_for(*asked, "batch.micro_size=2", f"cluster.procs_per_node={world}", *layout.split())

    ours, plain, next_loss = on_ranks(world, ours_and_plain, plan)[0]

    assert plan.data.held_out_samples % (2 * plan.parallel.dp)
    assert ours == pytest.approx(plain, rel=1e-5)
    assert next_loss == on_ranks(world, second_loss, plan)[0]


@pytest.mark.slow
def test_a_run_by_epochs_keeps_its_best_checkpoint_and_traces_a_step(tmp_path):
    (tmp_path / "train.txt").write_text("abcdefgh" * 96 + "a")
    (tmp_path / "held.txt").write_text("hgfedcba" * 8)  # first helped by the letters, then hurt by their order
    data = ["data=text", "data.path=train.txt", "data.eval_path=held.txt", "data.keep_tail=false", "optimizer.lr=1e-2"]
    course = ["train.epochs=10", "train.eval_every=4", "train.profile_step=2", "checkpoint.keep=1"]

    result = succeeded(trainyard("train", *SMALL, *data, *course, "run.dir=run", cwd=tmp_path))

    records = metrics(tmp_path / "run")
    evaluated = {record["step"]: record["eval_loss"] for record in records if "eval_loss" in record}
    best = min(evaluated, key=evaluated.get)
    assert len(records) == 10 * 48 // 12
    assert list(evaluated) == list(range(4, 41, 4)) and best < 40
    assert records[-1]["eval_perplexity"] == pytest.approx(math.exp(evaluated[40]))
    assert (tmp_path / "run/checkpoints/best").resolve().name == f"step-{best:08d}"
    assert {path.name for path in (tmp_path / "run/checkpoints").iterdir()} == {
        "best",
        f"step-{best:08d}",
        "step-00000040",
    }
    assert "held-out loss" in result.stdout
    trace = json.loads((tmp_path / "run/profile/step-2-rank-0.json").read_text())
    assert any(event.get("name") == "aten::mm" for event in trace["traceEvents"])
