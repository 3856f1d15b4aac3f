"""One shard of more than 2^31 elements."""

import re
from pathlib import Path

import pytest
import torch

from tests.optimizers.reference import ADAMW, DESCENT, HYPER, adamw
from trainyard_plugins.optimizers.shards import Scaling, Shard

pytestmark = pytest.mark.huge

BOUNDARY, BEYOND = 2**31, 100_003
SIZE = BOUNDARY + BEYOND
HEADROOM_BYTES = 3 * 2**30


def available_bytes(device):
    if device == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    return 1024 * int(re.search(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[1])


def expected_weight(rule, grad):
    if rule is DESCENT:
        return 1 - HYPER["lr"] * grad
    return adamw(*torch.tensor([1, grad, 0, 1], dtype=torch.float64), step=1, **HYPER)[0].item()


@pytest.mark.parametrize("rule", [DESCENT, ADAMW], ids=lambda rule: rule.name)
def test_the_norm_and_the_update_past_two_to_the_31(back_end, rule):
    needed = SIZE * (6 + 4 * len(rule.state_names))
    if available_bytes(back_end.device) < needed + HEADROOM_BYTES:
        pytest.skip(f"needs {needed / 1e9:.0f} GB of free memory")
    master = torch.ones(SIZE, device=back_end.device)
    state = tuple(torch.full_like(master, start) for start, _ in enumerate(rule.state_names))  # 0, then 1
    grad = torch.ones_like(master, dtype=torch.bfloat16)
    grad[BOUNDARY:] = -128
    # The half weights overwrite the gradient, which saves 4 GB.
    kernel, total = back_end.kernel(rule, [Shard(master, state, half=grad)]), back_end.total()

    kernel.sum_squares([grad], total)
    assert total.item() == BOUNDARY + BEYOND * 128**2

    kernel.update([grad], total, Scaling(), HYPER, 1)
    for part, stored in ((slice(BOUNDARY), 1), (slice(BOUNDARY, None), -128)):
        lowest, highest = master[part].aminmax()
        assert lowest.item() == highest.item() == pytest.approx(expected_weight(rule, stored), rel=1e-6)
        assert [bound.item() for bound in grad[part].aminmax()] == [lowest.bfloat16().item()] * 2
