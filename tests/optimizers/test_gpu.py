"""What only a real device can show: streams, waiting, contexts and full grids."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.optimizers.arena import Arena
from tests.optimizers.back_ends import CUDA, BackEnd, needs_gpu
from tests.optimizers.reference import ADAMW, HYPER, Reference
from trainyard_plugins.optimizers.shards import Scaling

pytestmark = [pytest.mark.gpu, needs_gpu]

CLIPPED = Scaling(max_norm=1.0)


class Trial:
    def __init__(self, size=10_001, back_end=CUDA):
        self.size, self.arena = size, Arena(back_end.device)
        shards = [self.arena.shard(ADAMW, size, offset=1)]
        self.reference, self.kernel = Reference(ADAMW, shards), back_end.kernel(ADAMW, shards)
        self.total = back_end.total()

    def gradient(self):
        return self.arena.tensor(self.size, torch.bfloat16)

    def step(self, grad, step=1):
        self.kernel.sum_squares([grad], self.total)
        self.kernel.update([grad], self.total, CLIPPED, HYPER, step)

    def assert_followed(self, *grads):
        torch.cuda.synchronize(self.total.device)
        for step, grad in enumerate(grads, 1):
            total = self.reference.step([grad], CLIPPED, HYPER, step)
        assert self.total.item() == pytest.approx(total, rel=1e-6)
        self.reference.assert_matched()
        self.arena.assert_guards_intact()


def test_more_tiles_than_blocks():
    trial = Trial(30_000_003)
    trial.step(grad := trial.gradient())
    trial.assert_followed(grad)


def test_steps_queue_on_the_current_stream_without_waiting():
    trial = Trial()
    grads = [trial.gradient() for _ in range(3)]
    late_grads = [torch.full_like(grad, torch.nan) for grad in grads]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # a kernel on any other stream would run first, and see NaN
        torch.cuda.set_sync_debug_mode("error")
        try:
            for step, (grad, late) in enumerate(zip(grads, late_grads, strict=True), 1):
                trial.step(late.copy_(grad), step)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    trial.assert_followed(*grads)


def test_a_step_allocates_nothing_on_the_device():
    trial = Trial()
    grad = trial.gradient()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    trial.step(grad)
    assert torch.cuda.max_memory_allocated() == before


def test_the_last_device_from_a_thread_that_has_not_used_cuda():
    trial = Trial(back_end=BackEnd("cuda", f"cuda:{torch.cuda.device_count() - 1}"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(trial.step, grad := trial.gradient()).result()
    trial.assert_followed(grad)
