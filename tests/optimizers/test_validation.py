"""Arguments that would corrupt memory are refused."""

import pytest
import torch

from tests.optimizers.back_ends import only_on
from tests.optimizers.reference import HYPER, SGD
from trainyard_plugins.optimizers.shards import Scaling, Shard

pytestmark = only_on("cpu", "torch")


def shard(**changes):
    return Shard(**{"master": torch.ones(4), "state": (torch.zeros(4),), "half": None, **changes})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": ()}, "momentum_buffer"),
        ({"state": (torch.zeros(3),)}, "4 elements"),
        ({"master": torch.ones(4).half()}, "float32"),
        ({"master": torch.ones(8)[::2]}, "contiguous"),
        ({"half": torch.ones(4).double()}, "half must have"),
        ({"half": torch.ones(4, device="meta")}, "on meta"),
    ],
)
def test_a_wrong_shard(back_end, changes, message):
    with pytest.raises(ValueError, match=message):
        back_end.kernel(SGD, [shard(**changes)])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ([], "1 gradients for 2 shards"),
        ([torch.ones(3)], "Gradient 1 must have 4 elements"),
        ([torch.ones(4).half()], "Gradient 1 .*float16"),
        ([torch.ones(2, 2).T], "Gradient 1 must be contiguous"),
        ([torch.ones(4, device="meta")], "Gradient 1 .*on meta"),
    ],
)
def test_wrong_gradients(back_end, second, message):
    kernel, grads = back_end.kernel(SGD, [shard(), shard()]), [torch.ones(4), *second]
    with pytest.raises(ValueError, match=message):
        kernel.sum_squares(grads, back_end.total())
    with pytest.raises(ValueError, match=message):
        kernel.update(grads, back_end.total(), Scaling(), HYPER, 1)


def test_a_total_in_fp32(back_end):
    with pytest.raises(ValueError, match="float64"):
        back_end.kernel(SGD, [shard()]).sum_squares([torch.ones(4)], torch.zeros(1))
