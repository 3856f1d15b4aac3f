"""The kernels' own conversions between fp32 and half precision, for every half value."""

import pytest
import torch

from tests.optimizers.back_ends import only_on
from tests.optimizers.reference import DESCENT
from trainyard_plugins.optimizers.shards import Scaling, Shard

pytestmark = [
    only_on("cpu", "grid", "cuda"),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str),
]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def test_every_half_value_is_read_exactly(back_end, dtype):
    grad = every_value(dtype).to(back_end.device)
    shard = Shard(torch.zeros_like(grad, dtype=torch.float32), (), None)
    back_end.kernel(DESCENT, [shard]).update([grad], back_end.total(), Scaling(), {"lr": -1.0}, 1)
    torch.testing.assert_close(shard.master, grad.float(), rtol=0, atol=0, equal_nan=True)


def test_weights_round_as_in_torch_at_and_around_every_tie(back_end, dtype):
    exact = every_value(dtype).double()
    top = torch.finfo(dtype).max
    overflow_tie = top + (top - exact[exact < top].max()) / 2
    ties = torch.cat([(exact[:-1] + exact[1:]) / 2, torch.stack([overflow_tie, -overflow_tie])]).float()
    extremes = torch.tensor([3.4e38, -3.4e38, 1e5, 1e-45, -1e-45])
    weights = torch.cat([exact.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), extremes])
    master = weights.to(back_end.device, copy=True)
    shard = Shard(master, (), torch.zeros_like(master, dtype=dtype))

    kernel = back_end.kernel(DESCENT, [shard])
    kernel.update([torch.zeros_like(master)], back_end.total(), Scaling(), {"lr": 1.0}, 1)

    numbers = ~weights.isnan()
    assert torch.equal(shard.half.cpu().isnan(), ~numbers)
    assert torch.equal(shard.half.cpu().view(torch.int16)[numbers], weights.to(dtype).view(torch.int16)[numbers])
