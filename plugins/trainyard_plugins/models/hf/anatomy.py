"""Finds the parts of a transformers model: its blocks, and the towers for images and sound."""

import re
from collections.abc import Collection
from typing import Any

from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

_NOT_TEXT = re.compile("vision|visual|image|video|audio|speech")
_OF_SOUND = re.compile("audio|speech|sound")
_PROJECTS = re.compile("merger|projector|connector|aligner")


def text_blocks(model: Any) -> list[nn.Module]:
    """Returns the repeated layers of the text side."""
    in_towers = {module for tower in towers(model) for module in tower.modules()}
    modules = [module for module in model.modules() if module not in in_towers]
    blocks = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
    if not blocks:
        depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
        blocks = [
            block for stack in modules if isinstance(stack, nn.ModuleList) and len(stack) == depth for block in stack
        ]
    nested = {module for block in blocks for module in block.modules() if module is not block}
    return [block for block in blocks if block not in nested]


def towers(model: Any) -> list[nn.Module]:
    """Returns the largest modules that serve other input than text."""
    config = model.config
    others = [getattr(config, name, None) for name in config.sub_configs if _NOT_TEXT.search(name)]
    other_types = tuple(type(other) for other in others if isinstance(other, PreTrainedConfig))
    if not other_types:
        return []
    # Where the text side is a model of its own, all that lies outside it is a tower or its projector.
    decoder = model.get_decoder() if config.get_text_config() is not config else None
    text = {decoder, model.get_input_embeddings(), model.get_output_embeddings()}

    def inside(module: nn.Module) -> list[nn.Module]:
        parts = list(module.modules())
        if module in text:
            return []
        if not text.isdisjoint(parts):
            return [tower for child in module.children() for tower in inside(child)]
        serves_others = any(isinstance(getattr(part, "config", None), other_types) for part in parts)
        return [module] if decoder is not None or serves_others else []

    return inside(model)


def output_layer_names(model: Any) -> list[str]:
    """Returns the names of the output layer's parameters, but for one that is tied to the embedding."""
    head = model.get_output_embeddings()
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module is head)
    return [name for name, _ in model.named_parameters() if name.startswith(prefixes)]


def tied_names(model: Any) -> dict[str, str]:
    """Maps each further name of a tied parameter to its first."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in every if name != first[parameter]}


def stacked_experts(model: Any) -> list[str]:
    """Returns the names of the parameters that hold a matrix for each expert."""
    stacks = [name for name, parameter in model.named_parameters() if parameter.ndim == 3 and parameter.requires_grad]
    return [name for name in stacks if name.split(".")[-2] == "experts"]


def vision_parts(model: Any) -> dict[str, list[str]]:
    """Returns the names of the modules of the tower for images, and of its projector, which may lie within it."""
    names = {module: name for name, module in model.named_modules()}
    found = [module for module in towers(model) if list(module.parameters()) and not _OF_SOUND.search(names[module])]
    encoders = [module for module in found if _layers_in(module) and not _PROJECTS.search(names[module])]
    inner = [names[child] for encoder in encoders for name, child in encoder.named_children() if _PROJECTS.search(name)]
    outer = [names[module] for module in found if module not in encoders]
    return {"tower": [names[module] for module in encoders], "projector": [*inner, *outer]} if found else {}


def _layers_in(module: nn.Module) -> list[nn.Module]:
    layers = [part for part in module.modules() if isinstance(part, GradientCheckpointingLayer)]
    lists = (part for part in module.modules() if isinstance(part, nn.ModuleList) and hasattr(module, "config"))
    layers = layers or list(max(lists, key=len, default=[]))
    nested = {part for layer in layers for part in layer.modules() if part is not layer}
    return [layer for layer in layers if layer not in nested]


def tower_blocks(model: Any) -> list[nn.Module]:
    return [block for name in vision_parts(model).get("tower", ()) for block in _layers_in(model.get_submodule(name))]


def freeze_towers(model: Any, trained: Collection[str] = ()) -> None:
    """`trained` names parts of `vision_parts`."""
    for tower in towers(model):
        tower.requires_grad_(False)
    for part, modules in vision_parts(model).items() if trained else ():
        for name in modules:
            model.get_submodule(name).requires_grad_(part in trained)


def runs_every_layer(model: Any) -> bool:
    """Says whether every module runs whatever the data. Experts that are modules of their own do not."""
    if getattr(model.config.get_text_config(), "layerdrop", 0):
        return False
    containers = (nn.ModuleList, nn.ModuleDict)
    return not any(isinstance(module, containers) for block in text_blocks(model) for module in block.modules())


def names_within(model: Any, whole: Any) -> dict[str, str]:
    """Maps the names of a model's modules to those in `whole`, which is that model or has its parts among others."""
    if type(whole) is type(model):
        return {name: name for name, _ in model.named_modules()}
    names: dict[str, str] = {}
    for child_name, child in model.named_children():
        if child is not model.get_output_embeddings():
            there = next(name for name, module in whole.named_modules() if type(module) is type(child))
            names |= {name: there + name.removeprefix(child_name) for name, _ in child.named_modules(prefix=child_name)}
    return names
