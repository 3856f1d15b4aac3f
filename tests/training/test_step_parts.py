"""A step's time, by where it went. Each test plants a wait, which a slow machine can only make longer."""

import time

import pytest
import torch.distributed as dist

from tests.support.commands import metrics, succeeded, trainyard
from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard.runs.step_parts import MEASURED, slow_part
from trainyard_plugins.training.trainer import Trainer

WAIT = 0.5
EVEN = {"data": 0.0, "forward": 1.0, "backward": 2.0, "communication": 0.5, "update": 0.1}
ESTIMATE = {"compute": 3.0, "communication": 0.5, "update": 0.1}


def with_a_slow_second_rank(plan):
    trainer = Trainer(plan)
    trainer.step()
    if dist.get_rank() == 1:
        trainer.blueprint.blocks[0].register_forward_hook(lambda *_: time.sleep(WAIT), prepend=True)
    record = trainer.step()
    trainer.close()
    return record


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        *(f"sharding.stage={n} sharding.overlap={on}" for n in range(4) for on in ("true", "false")),
        "parallel.tp=2",
        "parallel.pp=2",
    ],
)
def test_one_ranks_slow_forward_is_the_others_communication(layout):
    waiting, slow = on_ranks(2, with_a_slow_second_rank, plan_for(*SMALL, "cluster.procs_per_node=2", *layout.split()))

    assert slow["forward_seconds"] >= WAIT
    assert waiting["communication_seconds"] >= 0.8 * WAIT
    for record in (waiting, slow):
        assert sum(record[f"{part}_seconds"] for part in MEASURED) <= record["step_seconds"]
    assert (waiting["tokens"], waiting["epoch"] > 0) == (2 * 12 * 16, True)


@pytest.mark.parametrize(
    ("changes", "estimate", "named"),
    [
        ({}, ESTIMATE, None),
        ({"backward": 4.0}, ESTIMATE, None),
        ({"backward": 9.0}, ESTIMATE, "compute"),
        ({"communication": 5.0}, ESTIMATE, "communication"),
        ({"update": 5.0}, ESTIMATE, "update"),
        ({"data": 2.0}, ESTIMATE, "data"),
        ({"backward": 9.0}, None, None),
    ],
)
def test_the_part_that_exceeds_its_estimate_is_named(changes, estimate, named):
    assert (slow_part(EVEN | changes, estimate) or [None])[0] == named


SLOW_DATA = """
import time, torch
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 99
    def __getitem__(self, index):
        time.sleep(0.04)
        return {"input_ids": torch.arange(16), "labels": torch.arange(16)}
"""


@pytest.mark.slow
def test_a_run_that_waits_for_data_says_so_once(tmp_path, monkeypatch):
    (tmp_path / "slow_data.py").write_text(SLOW_DATA)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    words = [*SMALL, "data._target_=slow_data.Slow", "train.steps=6", f"run.dir={tmp_path}/run"]

    done = succeeded(trainyard("train", *words))

    assert done.stdout.count("This run is slow. Waiting for data") == 1
    assert metrics(tmp_path / "run")[2]["data_seconds"] >= 12 * 0.04
