"""Which parameters are gains, biases or other vectors, found without the blueprint that the run goes by."""

import re
from collections.abc import Mapping

from torch import Tensor

from trainyard.plan import Plan
from trainyard_plugins.models.build import chosen_builder
from trainyard_plugins.models.custom import build_model


def vector_names(plan: Plan, weights: Mapping[str, Tensor]) -> set[str]:
    flat = {
        name for name, weight in weights.items() if weight.ndim < 2 or (".experts." in name and name.endswith("_bias"))
    }
    if plan.roles_by_shape:
        return flat
    classes = (
        {} if chosen_builder(plan) else {name: type(one).__name__ for name, one in build_model(plan).named_modules()}
    )
    for name, weight in weights.items():
        path, _, leaf = name.rpartition(".")
        is_gain = re.search("[Nn]orm(?![a-z])", classes.get(path, path.rpartition(".")[2]))
        has_spare_axes = leaf != "weight" and weight.ndim > 2 and weight.squeeze().ndim < 2
        if is_gain or has_spare_axes or leaf.endswith("bias") or leaf == "A_log":
            flat.add(name)
    return flat
