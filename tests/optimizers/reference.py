"""The optimizers as their papers state them, in float64. Nothing here comes from the rules under test."""

import math

import torch

from trainyard_plugins.optimizers.rules import Rule
from trainyard_plugins.optimizers.rules.adamw import ADAMW
from trainyard_plugins.optimizers.rules.lion import LION
from trainyard_plugins.optimizers.rules.rule import Coefficients
from trainyard_plugins.optimizers.rules.sgd import SGD

HYPER = {"lr": 1e-2, "weight_decay": 0.1, "betas": (0.9, 0.99), "eps": 1e-8, "momentum": 0.8}
RULES = [ADAMW, LION, SGD]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]

# A rule from outside the package, with no state.
DESCENT = Rule(
    "descent",
    (),
    lambda hyper, step: Coefficients(lr=hyper["lr"]),
    lambda k, weight, grad: (weight - k.lr * grad,),
)


def adamw(w, g, m, v, *, step, lr, weight_decay, betas, eps, **_):
    m = betas[0] * m + (1 - betas[0]) * g
    v = betas[1] * v + (1 - betas[1]) * g**2
    m_hat, v_hat = m / (1 - betas[0] ** step), v / (1 - betas[1] ** step)
    return [w * (1 - lr * weight_decay) - lr * m_hat / (v_hat.sqrt() + eps), m, v]


def lion(w, g, m, *, lr, weight_decay, betas, **_):
    direction = torch.sign(betas[0] * m + (1 - betas[0]) * g)
    return [w * (1 - lr * weight_decay) - lr * direction, betas[1] * m + (1 - betas[1]) * g]


def sgd(w, g, buffer, *, lr, weight_decay, momentum, **_):
    buffer = momentum * buffer + g + weight_decay * w
    return [w - lr * buffer, buffer]


class Reference:
    """Follows a list of shards from their present values."""

    def __init__(self, rule, shards):
        self._update = {"adamw": adamw, "lion": lion, "sgd": sgd}[rule.name]
        self._shards = shards
        self.arrays = [[array.cpu().double() for array in (shard.master, *shard.state)] for shard in shards]

    def step(self, grads, scaling, hyper, step):
        """Returns the sum of squares of the stored gradients."""
        grads = [grad.cpu().double().flatten() for grad in grads]
        pairs = list(zip(self._shards, grads, strict=True))
        total = math.fsum(shard.norm_weight * float(grad @ grad) for shard, grad in pairs)
        clip = min(1.0, scaling.max_norm / (math.sqrt(total) * scaling.unscale + 1e-6))
        for index, (shard, grad) in enumerate(pairs):
            true_grad = (grad * scaling.unscale * clip).clamp(-scaling.max_value, scaling.max_value)
            options = {**hyper, "weight_decay": hyper["weight_decay"] * shard.decays}
            weight, *state = self.arrays[index]
            self.arrays[index] = self._update(weight, true_grad, *state, step=step, **options)
        return total

    def assert_matched(self, tolerance=1e-6):
        """Each array is within `tolerance` of its largest value, and each half is its master, rounded."""
        for shard, arrays in zip(self._shards, self.arrays, strict=True):
            for actual, expected in zip((shard.master, *shard.state), arrays, strict=True):
                if len(expected):
                    assert (actual.cpu() - expected).abs().max() <= tolerance * expected.abs().max()
            if shard.half is not None:
                assert torch.equal(shard.half, shard.master.to(shard.half.dtype))
