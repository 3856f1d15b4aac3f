"""The fp8 product against torchao's own layer, and against what a GPU's kernel asks of its operands."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainyard_plugins.engines.blocks import compiled, recomputed

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])]


def fp8_product(recipe, emulate=True):
    from trainyard_plugins.models.converters.fp8_product import Fp8Product

    return Fp8Product(recipe, emulate)


def operands(tokens, device="cpu"):
    torch.manual_seed(0)
    layer = nn.Linear(32, 48, dtype=torch.bfloat16, device=device)
    x = torch.randn(2, tokens, 32, dtype=torch.bfloat16, device=device, requires_grad=True)
    return layer, x, torch.randn(2, tokens, 48, dtype=torch.bfloat16, device=device)


def with_gradients(result, gradient, x, layer):
    inputs = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    return [result, *torch.autograd.grad(result, inputs, gradient)]


@pytest.mark.parametrize("tokens", [8, 5], ids=["aligned", "padded"])
@pytest.mark.parametrize("trains", [True, False], ids=["trained", "frozen"])
def test_it_is_torchaos_layer(recipe, tokens, trains):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layer, x, gradient = operands(tokens)
    layer.requires_grad_(trains)
    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    theirs = with_gradients(convert_to_float8_training(layer, config=config)(x), gradient, x, layer)

    ours = with_gradients(fp8_product(recipe)(x, layer.weight, layer.bias), gradient, x, layer)

    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=0)  # a sum in another order may round the other way
    assert 0.01 < (ours[0] - layer(x)).norm() / layer(x).norm() < 0.06


def test_no_tokens_give_a_gradient_of_zero(recipe):
    layer, x, gradient = operands(0)

    found = with_gradients(fp8_product(recipe)(x, layer.weight, layer.bias), gradient, x, layer)

    assert found[0].shape == (2, 0, 48)
    assert not found[2].any()


class Products(TorchDispatchMode):
    """Notes the operands of each call of the fp8 kernel."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # torchao's tensor goes first, and what it calls comes here
        if op.name() == "aten::_scaled_mm":
            self.calls.append(args[:2])
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize(("trains", "products"), [(True, 3), (False, 2)])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_kernel_gets_what_a_gpu_takes(recipe, trains, products, transposed, monkeypatch):
    """On the meta device no value can be read, so nothing here waits for a GPU either."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)  # which does not know that device
    layer, x, gradient = operands(5, "meta")
    weight = layer.weight.detach().t().contiguous().t() if transposed else layer.weight.detach()

    with Products() as seen:
        fp8_product(recipe, emulate=False)(x, weight.requires_grad_(trains)).backward(gradient)

    assert len(seen.calls) == products
    for left, right in seen.calls:
        assert left.dtype.itemsize == right.dtype.itemsize == 1
        assert left.is_contiguous() and right.t().is_contiguous()
        assert [size % 16 for size in right.shape] == [0, 0]


@pytest.mark.parametrize(("recompute", "products"), [(True, 4), ("selective", 3)])
@pytest.mark.parametrize("wrap", [recomputed, compiled])
def test_selective_recomputation_repeats_no_product(recipe, wrap, recompute, products, monkeypatch):
    if recipe == "rowwise" and torch.__version__ < "2.13":
        pytest.skip("this torch may have no rowwise kernel for the CPU")
    torch.compiler.reset()
    original = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: original(function, backend="aot_eager", fullgraph=True))
    (layer, x, gradient), multiply = operands(8), fp8_product(recipe, emulate=False)
    block = wrap(lambda x: multiply(x, layer.weight).sin(), recompute, torch.enable_grad)
    block(x).backward(gradient)

    with torch.profiler.profile() as profile:
        block(x).backward(gradient)

    assert sum(event.name == "aten::_scaled_mm" for event in profile.events()) == products
