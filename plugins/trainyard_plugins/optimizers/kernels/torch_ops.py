"""Runs the step in plain torch ops, in chunks so that no temporary is the size of the parameters."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..rules.rule import Coefficients, Hyper, Rule
from ..shards import Scaling, Shard
from .validation import ShardLayout

# A CPU wants temporaries that stay in its cache; a GPU wants few launches.
CPU_CHUNK = 1 << 16
GPU_CHUNK = 1 << 22

Writes = list[tuple[Tensor, Tensor]]  # targets, each with its new content


def chunks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts tensors of one shape along their first dimension, and yields the matching views."""
    first = tensors[0]
    limit = CPU_CHUNK if first.is_cpu else GPU_CHUNK
    if first.numel() <= limit:
        yield tensors
    else:
        rows = max(1, limit * len(first) // first.numel())
        yield from zip(*(tensor.split(rows) for tensor in tensors), strict=True)


class TorchKernel:
    name = "torch"

    def __init__(self, rule: Rule, shards: Sequence[Shard]) -> None:
        self._rule = rule
        self._layout = ShardLayout(rule, shards)
        self._shards = list(shards)

    @torch.no_grad()
    def sum_squares(self, grads: Sequence[Tensor], total: Tensor) -> None:
        self._layout.check_step(grads, total)
        result = total[0].zero_()
        for shard, grad in zip(self._shards, grads, strict=True):
            for (chunk,) in chunks(grad.view(-1)):
                result += chunk.double().square().sum() * shard.norm_weight

    @torch.no_grad()
    def update(self, grads: Sequence[Tensor], total: Tensor, scaling: Scaling, hyper: Hyper, step: int) -> None:
        self._layout.check_step(grads, total)
        coefficients = self._rule.coefficients_by_decay(hyper, step)
        finite = total[0].isfinite()  # selected on, never branched on: that would wait for the device
        norm = total[0].sqrt() * scaling.unscale
        factor = scaling.unscale * (scaling.max_norm / (norm + 1e-6)).clamp(max=1)

        def scaled(stored: Tensor) -> Tensor:
            # The factor that clips a huge gradient can be too small for fp32.
            return (stored.double() * factor).clamp_(-scaling.max_value, scaling.max_value).float()

        for shard, grad in zip(self._shards, grads, strict=True):
            if self._layout.formats:
                parts = self._with_small_moments(shard, grad.view(-1), scaled, coefficients[shard.decays], step)
            else:
                parts = self._with_fp32_state(shard, grad.view(-1), scaled, coefficients[shard.decays])
            for writes in parts:
                selected = [torch.where(finite, new.to(old.dtype), old) for old, new in writes]
                for (target, _), value in zip(writes, selected, strict=True):
                    target.copy_(value)

    def _with_fp32_state(
        self, shard: Shard, grad: Tensor, scaled: Callable[[Tensor], Tensor], k: Coefficients
    ) -> Iterator[Writes]:
        outputs = [shard.master, *shard.state] + ([] if shard.half is None else [shard.half])
        for stored, *targets in chunks(grad, *(tensor.view(-1) for tensor in outputs)):
            weight, *state = targets[: 1 + len(shard.state)]
            results = self._rule.update(k, weight, scaled(stored), *state)
            yield list(zip(targets, (*results, results[0]), strict=False))  # a half takes the weight again

    def _with_small_moments(
        self, shard: Shard, grad: Tensor, scaled: Callable[[Tensor], Tensor], k: Coefficients, step: int
    ) -> Iterator[Writes]:
        for spans in zip(*(moment.spans() for moment in shard.small_moments()), strict=True):
            where, moments = spans[0][0], [moment for _, moment in spans]
            state = [moment.decoded() for moment in moments]
            weight, *state = self._rule.update(k, shard.master[where], scaled(grad[where]), *state)
            writes = [(target[where], weight) for target in (shard.master, shard.half) if target is not None]
            for place, (moment, values) in enumerate(zip(moments, state, strict=True), 1):
                writes += moment.encoded(values, moment.noise(shard.seed, step, place))
            yield writes
