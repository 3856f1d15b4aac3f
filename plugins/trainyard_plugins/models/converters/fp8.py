"""Makes linear layers multiply in fp8. The modules, their hooks and their parameters stay as they are."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, nn

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.plan.fp8 import ALIGNMENT, sort_layers
from trainyard.units import format_some
from trainyard.versions import install_command, installed
from trainyard_plugins.base.blueprint import Blueprint
from trainyard_plugins.models.custom import TaskNetwork, build_model
from trainyard_plugins.models.decoder.layers import Linear
from trainyard_plugins.models.linear import Multiply, linear_forward


def with_fp8(blueprint: Blueprint, plan: Plan) -> Blueprint:
    model = _whole_model(blueprint, plan)
    chosen = fp8_layers(model, plan)
    if not chosen and (plan.parallel.pp == 1 or isinstance(blueprint.network, TaskNetwork)):
        raise Refused(
            "precision.fp8 would change nothing. It converts each nn.Linear but the last, if both of its widths are "
            f"multiples of {ALIGNMENT}, and this model has no such layer. Set precision.fp8=none."
        )
    multiply = _multiply(plan)
    for layer in _on_this_stage(chosen, blueprint, plan):
        _convert(layer, multiply)
    return replace(blueprint, warnings=[*blueprint.warnings, *_left_out(model, chosen, plan)])


def fp8_layers(model: nn.Module, plan: Plan) -> dict[str, Any]:
    """Returns the layers that multiply in fp8, by name."""
    layers = _before_the_output(model, plan)
    converted, _ = sort_layers({name: layer.weight.shape for name, layer in layers.items()})
    return {name: layers[name] for name in converted if _is_plain(layers[name], plan)}


def stores_transposed(layer: nn.Module) -> bool:
    """Says whether the weight has a row for each input, as in GPT-2."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _before_the_output(model: Any, plan: Plan) -> dict[str, Any]:
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Linear) or stores_transposed(module)
    }
    output = None  # the built-in decoder's is not among them
    if plan.config.model.is_hugging_face:
        output = model.get_output_embeddings()
    elif layers and not plan.config.model.is_built_in:
        output = list(layers.values())[-1]
    return {name: layer for name, layer in layers.items() if layer is not output}


def _is_plain(layer: nn.Module, plan: Plan) -> bool:
    """A subclass may compute anything. So may a forward on the instance, unless it is ours and calls `product`."""
    if "forward" in vars(layer) and plan.config.model.is_custom:
        return False
    return type(layer) in (nn.Linear, Linear) or type(layer).__name__ == "FalconLinear" or stores_transposed(layer)


def _whole_model(blueprint: Blueprint, plan: Plan) -> nn.Module:
    """One stage of a user's model does not show which layer is the last, so such a model is built again."""
    if isinstance(blueprint.network, TaskNetwork):
        return build_model(plan) if plan.parallel.pp > 1 else blueprint.network.model
    return blueprint.network if blueprint.model is None else blueprint.model


def _on_this_stage(chosen: dict[str, Any], blueprint: Blueprint, plan: Plan) -> list[Any]:
    if plan.parallel.pp == 1 or not isinstance(blueprint.network, TaskNetwork):
        return list(chosen.values())
    weights = {weight for weight, part in blueprint.placements.items() if part.name.removesuffix(".weight") in chosen}
    layers = [layer for layer in blueprint.network.modules() if _is_plain(layer, plan)]
    return [layer for layer in layers if layer.weight in weights]


def _left_out(model: nn.Module, chosen: dict[str, Any], plan: Plan) -> Iterator[str]:
    """The check says as much of a model that it knows."""
    shapes = {name: layer.weight.shape for name, layer in _before_the_output(model, plan).items()}
    meant = set(chain(*sort_layers(shapes)))
    names = [name for name in shapes if name in meant and name not in chosen]
    if names and plan.config.model.is_custom:
        yield (
            f"These layers stay in bf16: {format_some(names)}. precision.fp8 converts an nn.Linear "
            f"that has no forward of its own, if both of its widths are multiples of {ALIGNMENT}."
        )


def _multiply(plan: Plan) -> Multiply:
    """An export builds the model and never runs it, so it does without torchao."""
    if not installed("torchao"):
        return _needs_torchao
    from trainyard_plugins.models.converters.fp8_product import Fp8Product

    return Fp8Product(plan.config.precision.fp8, emulate=plan.device == "cpu")


def _needs_torchao(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    raise Refused(f"precision.fp8 needs torchao. Run: {install_command('fp8')}")


def _convert(layer: Any, multiply: Multiply) -> None:
    layer.multiply = partial(_transposed, multiply) if stores_transposed(layer) else multiply
    if not isinstance(layer, Linear) and "forward" not in vars(layer):
        layer.forward = partial(linear_forward, layer)


def _transposed(multiply: Multiply, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return multiply(x, weight.t(), bias)
