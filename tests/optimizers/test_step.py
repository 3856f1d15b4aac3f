"""Both passes on every back end, against float64."""

import itertools
import math

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.optimizers.arena import Arena
from tests.optimizers.back_ends import CPU, only_on
from tests.optimizers.reference import ADAMW, DTYPES, HYPER, LION, RULES, SGD, Reference
from trainyard_plugins.optimizers.kernels import cpu, cuda, torch_ops
from trainyard_plugins.optimizers.shards import Scaling, Shard

each_rule = pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.name)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
CLIPPED = Scaling(unscale=0.5, max_norm=3.0)


def step_and_compare(back_end, rule, shards, grads, scaling=CLIPPED):
    reference, kernel, total = Reference(rule, shards), back_end.kernel(rule, shards), back_end.total()
    kernel.sum_squares(grads, total)
    kernel.update(grads, total, scaling, HYPER, 2)
    assert total.item() == pytest.approx(reference.step(grads, scaling, HYPER, 2), rel=1e-6, abs=0)
    reference.assert_matched()


@only_on("cpu", "torch", "cuda")
@each_rule
def test_a_thousand_steps_follow_float64(back_end, rule):
    arena = Arena(back_end.device)
    shards = [arena.shard(rule, 131), arena.shard(rule, 70, offset=1, decays=False, norm_weight=0.5)]
    for shard in shards:
        for state in shard.state:
            state.zero_()
    reference, kernel, total = Reference(rule, shards), back_end.kernel(rule, shards), back_end.total()
    scaling = Scaling(unscale=1 / 128, max_norm=1.0)

    for step in range(1, 1001):
        size = 128.0 if step % 3 else 4.0  # clipped on two steps in three
        grads = [arena.tensor(len(shard.master), torch.bfloat16, low=-size, high=size) for shard in shards]
        hyper = {**HYPER, "lr": 1e-2 * (1 - step / 1100)}
        kernel.sum_squares(grads, total)
        kernel.update(grads, total, scaling, hyper, step)
        assert total.item() == pytest.approx(reference.step(grads, scaling, hyper, step), rel=1e-6)

    reference.assert_matched(tolerance=1e-5)


@each_dtype
def test_every_tail_length_at_every_phase(back_end, dtype):
    arena = Arena(back_end.device)
    cases = [*itertools.product(range(18), range(8)), *((size, 0) for size in range(18, 98))]
    shards = [arena.shard(ADAMW, n, dtype, offset=at, state_offset=at, half_offset=at) for n, at in cases]
    step_and_compare(back_end, ADAMW, shards, [arena.tensor(n, dtype, at) for n, at in cases])
    arena.assert_guards_intact()


@each_dtype
def test_arrays_that_are_aligned_differently(back_end, dtype):
    arena = Arena(back_end.device)
    cases = list(itertools.product(range(8), repeat=2))
    shards = [
        arena.shard(ADAMW, 43, dtype, offset=a, state_offset=(a + b) % 4, half_offset=(a * 3 + b) % 8) for a, b in cases
    ]
    step_and_compare(back_end, ADAMW, shards, [arena.tensor(43, dtype, b) for _, b in cases])
    arena.assert_guards_intact()


@each_rule
def test_mixed_shards_around_the_edges_of_tiles_and_chunks(back_end, rule):
    arena = Arena(back_end.device)
    edges = (cuda.TILE, cpu.TILE, torch_ops.CPU_CHUNK)
    sizes = [0, 0, *(edge + beyond for edge in edges for beyond in (-3, -1, 0, 1)), 0, 5, 0]
    halves = itertools.cycle([*DTYPES, None])
    shards = [
        arena.shard(rule, size, next(halves), offset=i % 5, decays=i % 3 > 0, norm_weight=1 / (1 + i % 4))
        for i, size in enumerate(sizes)
    ]
    step_and_compare(back_end, rule, shards, [arena.tensor(size, torch.bfloat16)[None] for size in sizes])
    arena.assert_guards_intact()


@pytest.mark.parametrize(
    "scaling",
    [Scaling(), Scaling(unscale=0.25), Scaling(max_norm=1e3), CLIPPED, Scaling(0.5, max_value=0.1)],
    ids=["as stored", "unscaled", "norm under the limit", "clipped by norm", "clipped by value"],
)
def test_scaling_shows_in_sgd(back_end, scaling):
    arena = Arena(back_end.device)
    step_and_compare(back_end, SGD, [arena.shard(SGD, 1000)], [arena.tensor(1000)], scaling)


def test_shards_that_are_all_empty(back_end):
    arena = Arena(back_end.device)
    kernel, total = back_end.kernel(ADAMW, [arena.shard(ADAMW, 0)]), back_end.total(7.0)
    kernel.sum_squares([arena.tensor(0)], total)
    kernel.update([arena.tensor(0)], total, CLIPPED, HYPER, 1)
    assert total.item() == 0
    arena.assert_guards_intact()


@only_on("cpu", "torch")
def test_no_shards(back_end):
    kernel, total = back_end.kernel(ADAMW, []), back_end.total(7.0)
    kernel.sum_squares([], total)
    kernel.update([], total, CLIPPED, HYPER, 1)
    assert total.item() == 0


@each_dtype
@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan])
def test_a_non_finite_gradient_changes_nothing(back_end, dtype, poison):
    arena = Arena(back_end.device)
    shards = [arena.shard(ADAMW, 20_003, offset=3), arena.shard(ADAMW, 9, norm_weight=0.0)]
    kernel, total = back_end.kernel(ADAMW, shards), back_end.total()
    for shard, index in [(0, 0), (0, 9_000), (0, -1), (1, 4)]:
        grads = [arena.tensor(20_003, dtype), arena.tensor(9, dtype)]
        grads[shard][index] = poison
        before = arena.snapshot()
        kernel.sum_squares(grads, total)
        kernel.update(grads, total, Scaling(max_value=1.0), HYPER, 1)
        assert not total.isfinite()
        assert torch.equal(arena.snapshot(), before)


def test_the_update_obeys_the_total_as_other_ranks_left_it(back_end):
    arena = Arena(back_end.device)
    shard, grad = arena.shard(SGD, 50, decays=False), arena.tensor(50)
    kernel = back_end.kernel(SGD, [shard])
    total = torch.tensor([0.0, 5.0], dtype=torch.float64, device=back_end.device)
    kernel.sum_squares([grad], total)
    assert total[1] == 5

    total[0] = 100.0**2
    kernel.update([grad], total, Scaling(max_norm=1.0), {**HYPER, "momentum": 0.0}, 1)
    torch.testing.assert_close(shard.state[0], grad / 100, rtol=1e-6, atol=0)


@pytest.mark.parametrize("size", [1e19, 1e30, 3e38])
def test_huge_finite_gradients_are_clipped_and_not_skipped(back_end, size):
    arena = Arena(back_end.device)
    shard = arena.shard(SGD, 5000, decays=False)
    shard.state[0].zero_()
    grad = (arena.tensor(5000) * size).bfloat16()
    step_and_compare(back_end, SGD, [shard], [grad], Scaling(max_norm=1e-3))
    assert shard.state[0].norm().item() == pytest.approx(1e-3, rel=1e-5)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.float32, 1e-21), (torch.float32, 1e-40), (torch.bfloat16, 1e-39), (torch.float16, 1e-6)],
)
def test_tiny_and_denormal_gradients_count(back_end, dtype, size):
    arena = Arena(back_end.device)
    shard = arena.shard(SGD, 3000, decays=False)
    shard.state[0].zero_()
    grad = (arena.tensor(3000).double() * size).to(dtype)
    grad[:1100] = 0
    step_and_compare(back_end, SGD, [shard], [grad], Scaling())
    assert grad.any() and torch.equal(shard.state[0], grad.float())


@pytest.mark.parametrize("rule", [ADAMW, LION], ids=lambda rule: rule.name)
def test_a_zero_gradient_leaves_undecayed_weights(back_end, rule):
    weights = torch.linspace(-1, 1, 99, device=back_end.device)
    shard = Shard(weights.clone(), tuple(weights * 0 for _ in rule.state_names), None, decays=False)
    step_and_compare(back_end, rule, [shard], [torch.zeros_like(weights)])
    assert torch.equal(shard.master, weights)


@only_on("grid", "cuda")
@each_rule
def test_cuda_updates_to_the_same_bits_as_cpu(back_end, rule):
    def after_ten_steps(back_end, offset):
        arena = Arena(back_end.device)
        shard = arena.shard(rule, 30_001, offset=offset)
        kernel = back_end.kernel(rule, [shard])
        for step in range(1, 11):
            kernel.update([arena.tensor(30_001, torch.float16)], back_end.total(99.0), CLIPPED, HYPER, step)
        return torch.stack([shard.master, *shard.state, shard.half.float()]).cpu()

    assert torch.equal(after_ten_steps(back_end, offset=3), after_ten_steps(CPU, offset=0))


@only_on("cpu", "grid", "cuda")
def test_the_norm_depends_on_neither_threads_nor_where_gradients_lie(back_end):
    arena = Arena(back_end.device)
    kernel, values = back_end.kernel(SGD, [arena.shard(SGD, 200_001)]), arena.tensor(200_001)
    totals, threads_before = set(), torch.get_num_threads()
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            kernel.sum_squares([arena.tensor(200_001, offset=threads).copy_(values)], total := back_end.total())
            totals.add(total.item())
    finally:
        torch.set_num_threads(threads_before)
    assert len(totals) == 1


@only_on("cpu", "torch")
def test_no_temporary_is_the_size_of_the_parameters(back_end):
    size, arena = 2_000_000, Arena()
    kernel, total = back_end.kernel(ADAMW, [arena.shard(ADAMW, size)]), back_end.total()
    grads = [arena.tensor(size, torch.bfloat16)]
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        kernel.sum_squares(grads, total)
        kernel.update(grads, total, CLIPPED, HYPER, 1)
    assert max((event.self_cpu_memory_usage for event in trace.events()), default=0) < size
