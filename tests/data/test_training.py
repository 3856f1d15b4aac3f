"""Prepared rows under a real training process."""

import math
from pathlib import Path

import pytest

from tests.data.preparing import chat, corpus_of, everything, write_lines
from tests.support.commands import losses, metrics, succeeded, trainyard
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard_plugins.training.trainer import Trainer

pytestmark = pytest.mark.slow


def test_packing_changes_neither_the_loss_nor_the_gradient(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [chat("q" * n, "answer " * (1 + n % 3)) for n in range(1, 9)])
    asked = [*SMALL, "data=chat", f"data.path={path}", "data.seq_len=128", "train.steps=1", "batch.micro_size=1"]
    first_steps = {}
    for packing in ("data.packing=true", "data.packing=false"):
        rows = len(corpus_of("chat", path, packing, seq_len=128))
        succeeded(trainyard("train", *asked, packing, f"batch.global_size={rows}", f"run.dir={tmp_path / str(rows)}"))
        (step,) = metrics(tmp_path / str(rows))
        first_steps[rows] = (step["loss"], step["grad_norm"])

    assert first_steps[3] == pytest.approx(first_steps[8], rel=1e-5)


def test_a_micro_batch_with_no_counted_token_gives_no_nan(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [*[[7]] * 17, list(range(32))])
    assert (everything(corpus_of("tokens", path))["labels"][0] == -100).all()

    sizes = ["batch.global_size=3", "batch.micro_size=1", "train.steps=2"]
    succeeded(trainyard("train", *SMALL, *sizes, "data=tokens", f"data.path={path}", f"run.dir={tmp_path}/run"))

    assert [math.isfinite(loss) for loss in losses(tmp_path / "run")] == [True, True]
    assert not any(step["skipped"] for step in metrics(tmp_path / "run"))


def losses_and_widths(plan):
    trainer = Trainer(plan)
    found = [trainer.step()["loss"], trainer.step()["loss"], trainer.held_out_metrics()["eval_loss"]]
    trainer.close()
    return found, {batch["input_ids"].shape[1] for batch in trainer.batches}


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        "data=chat sharding.stage=3",
        "data=chat parallel.cp=2",
        "data=chat parallel.tp=2 parallel.sequence=true",
        "data=preference task=dpo",
        "data=preference task=reward",
    ],
)
def test_trimmed_padding_changes_no_loss(tmp_path, line):
    path = Path(__file__).parents[1] / "support" / ("chat.jsonl" if "chat" in line else "pairs.jsonl")
    words = [
        *SMALL,
        *line.split(),
        f"data.path={path}",
        "data.seq_len=1024",
        "data.packing=false",
        "data.eval_fraction=0.2",
    ]
    words += [
        "batch.global_size=4",
        "batch.micro_size=1",
        "cluster.procs_per_node=2",
        "optimizer=sgd",
        "optimizer.lr=0.3",
    ]

    whole, trimmed = (
        on_ranks(2, losses_and_widths, plan_for(*words, f"batch.trim_padding={on}"))[0] for on in (False, True)
    )

    assert trimmed[0] == pytest.approx(whole[0], rel=1e-5)
    assert max(trimmed[1]) < min(whole[1]) == 1024
