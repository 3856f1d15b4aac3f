"""A new rule is one function, and gets every back end."""

import pytest
import torch

from tests.optimizers.arena import Arena
from trainyard_plugins.optimizers.kernels.source import trace
from trainyard_plugins.optimizers.rules.rule import Coefficients, Rule
from trainyard_plugins.optimizers.shards import Scaling


def use_every_operator(k, weight, grad, first, second, third):
    return weight - k.lr * (1 - grad.abs()), 2 / first.sqrt(), 0.5 + -second * grad.sign(), first


ODD = Rule("odd", ("a", "b", "c"), lambda hyper, step: Coefficients(lr=hyper["lr"] / step), use_every_operator)


def test_a_rule_with_three_states_and_every_operator(back_end):
    arena = Arena(back_end.device)
    shard, grad = arena.shard(ODD, 101), arena.tensor(101)
    weight, first, second = (array.double() for array in (shard.master, *shard.state[:2]))
    expected = [weight - 0.1 * (1 - abs(grad)), 2 * first**-0.5, 0.5 - second.copysign(grad), first]

    back_end.kernel(ODD, [shard]).update([grad], back_end.total(), Scaling(), {"lr": 0.2}, 2)

    actual = torch.stack([shard.master, *shard.state]).double()
    torch.testing.assert_close(actual, torch.stack(expected), rtol=1e-6, atol=0)


def test_a_rule_that_branches_is_refused():
    rule = Rule("branching", (), ODD.coefficients, lambda k, weight, grad: (weight if k.lr else grad,))
    with pytest.raises(TypeError, match="cannot branch"):
        trace(rule)
