import pickle
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.plans import SMALL, plan_for
from tests.support.ranks import on_ranks
from trainyard.errors import Refused
from trainyard_plugins.base.messages import decode, encode
from trainyard_plugins.training.trainer import Trainer
from trainyard_plugins.verification.comparison import gather_weights


def test_plain_data_and_tensors_arrive_as_they_were_sent():
    plain = {(1, "a"): [None, True, -2, 0.1, b"x", ()], 7: Path("/caf\udce9"), "inf": float("inf")}
    tensors = [torch.arange(6.0).view(2, 3).T.bfloat16(), torch.tensor(3), torch.zeros(0, 2), np.arange(5)[::2]]

    assert decode(encode(plain)) == plain
    torch.testing.assert_close(decode(encode(tensors)), tensors, rtol=0, atol=0)


def test_an_object_is_refused_and_a_pickle_is_not_run(tmp_path):
    @dataclass
    class Own:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(Refused, match="Own cannot be sent"):
        encode([Own()])
    with pytest.raises(ValueError, match="extra data"):
        decode(pickle.dumps(Own()))
    assert not (tmp_path / "ran").exists()


def steps_without_pickles(plan):
    with mock.patch("torch.distributed.distributed_c10d._tensor_to_object", side_effect=AssertionError):
        trainer = Trainer(plan)
        trainer.step()
        return len(gather_weights(trainer))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel.pp=2", "parallel.tp=2", "sharding.stage=3 optimizer=muon"])
def test_no_rank_unpickles_what_another_sent(layout):
    first, second = on_ranks(2, steps_without_pickles, plan_for(*SMALL, "cluster.procs_per_node=2", *layout.split()))

    assert first > second == 0
