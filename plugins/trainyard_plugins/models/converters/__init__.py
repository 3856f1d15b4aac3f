"""A converter takes a Blueprint whose parameters have no memory yet, and gives a changed one."""

from collections.abc import Callable
from pkgutil import resolve_name

from trainyard.config.schema import KEYS
from trainyard.plan import Plan
from trainyard_plugins.base.blueprint import Blueprint

Converter = Callable[[Blueprint, Plan], Blueprint]

# In the order in which they apply: the key that turns each on, and its function. Only those are imported.
CONVERTERS = {
    "lora.rank": "trainyard_plugins.models.converters.lora:with_adapters",
    "model.freeze": "trainyard_plugins.models.converters.freezing:with_frozen_parts",
    "model.train_only": "trainyard_plugins.models.converters.freezing:with_frozen_parts",
    "model.quantize": "trainyard_plugins.models.converters.quantized:with_quantized",
    "precision.fp8": "trainyard_plugins.models.converters.fp8:with_fp8",
}


def chosen_converters(plan: Plan) -> list[Converter]:
    paths = [path for key, path in CONVERTERS.items() if plan.config[key] != KEYS[key].default]
    return [resolve_name(path) for path in dict.fromkeys(paths)]
