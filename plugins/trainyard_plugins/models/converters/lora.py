"""Low-rank adapters, through PEFT.

In checkpoints a frozen weight keeps the name that it has without adapters, and the two matrices of
LAYER are LAYER.lora_A.weight and LAYER.lora_B.weight, as in PEFT's own files.
"""

import copy
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from trainyard.config.sections.model import Lora
from trainyard.errors import Refused, did_you_mean
from trainyard.plan import Plan
from trainyard.plan.shape import names_layer
from trainyard.plan.survey import DOWN, UP
from trainyard.plan.trainable import lies_in, whole_modules
from trainyard.versions import install_command
from trainyard_plugins.base.blueprint import Blueprint
from trainyard_plugins.base.boxes import Box, Overlaid, Placement, TensorSource
from trainyard_plugins.base.seeds import derive_seed
from trainyard_plugins.models.converters.expert_adapters import multiply_apart
from trainyard_plugins.models.hf.anatomy import stacked_experts, tied_names
from trainyard_plugins.models.hf.architecture import parameters_on_meta
from trainyard_plugins.models.weights.adapter_file import AdapterFile


def with_adapters(blueprint: Blueprint, plan: Plan) -> Blueprint:
    """Adds the adapters to the blueprint's model, and freezes everything else."""
    assert blueprint.model is not None
    with parameters_on_meta():
        add_adapters(blueprint.model, plan.config.lora)
    for module in blueprint.model.modules():
        if isinstance(module, _peft().tuners.lora.ParamWrapper):
            multiply_apart(module)
    placements = {
        parameter: blueprint.placements.get(parameter) or Placement.whole(stored_name(name), parameter.shape)
        for name, parameter in blueprint.model.named_parameters()
    }
    if blueprint.split_adapters:
        blueprint.split_adapters(placements)
    shapes = {placement.name: placement.full_shape for placement in placements.values()}
    source: TensorSource = WithNewAdapters(blueprint.source, plan.config.train.seed, shapes)
    if plan.config.lora.init_from:
        trained = {part.name: part.full_shape for parameter, part in placements.items() if parameter.requires_grad}
        source = Overlaid(
            set(trained), AdapterFile(plan.config.lora.init_from, trained, tied_names(blueprint.model)), source
        )
    return replace(blueprint, placements=placements, source=source)


def alpha(lora: Lora) -> float:
    return lora.alpha or 2 * lora.rank


def adaptable_layers(model: Any) -> dict[str, Any]:
    """Returns the linear layers that train and that PEFT takes, of a model that has no adapters yet."""
    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    linear = {name: module for name, module in model.named_modules() if is_linear(module) and module not in heads}
    taken = [name for name, layer in linear.items() if layer.weight.requires_grad and _peft_takes(model, name)]
    return {name: linear[name] for name in names_in_adapter_files(model, taken)}


def names_in_adapter_files(model: Any, layers: Iterable[str]) -> dict[str, str]:
    """Returns the name under which PEFT would load each layer's adapter. A layer that has none is left out.

    PEFT puts an adapter's names through the family's renamings, which are meant for the names in its published files.
    """
    table = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [entry for entry in table if isinstance(entry, WeightRenaming)]

    def renamed(key: str, by: list[Any]) -> str:
        return rename_source_key(key, by, [])[0]

    names = {}
    for layer in layers:
        own = f"base_model.model.{layer}{DOWN}"
        stored = own
        if not own.endswith(renamed(own, renamings)):
            stored = renamed(own, [entry.reverse_transform() for entry in reversed(renamings)])
        if own.endswith(renamed(stored, renamings)):
            names[layer] = stored.removesuffix(DOWN)
    return names


def is_linear(module: nn.Module) -> bool:
    """A subclass may be a router or a grouped product. Falcon's only transposes in another place."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def _peft_takes(model: Any, name: str) -> bool:
    """Mamba's fused kernels read some layers' weights directly, and would pass their adapters by."""
    peft = _peft()
    try:
        peft.tuners.tuners_utils._check_lora_target_modules_mamba(peft.LoraConfig(), model, name.rpartition(".")[2])
    except ValueError:
        return False
    return True


def _peft() -> Any:
    try:
        import peft
    except ImportError as error:
        raise Refused(f"lora.rank needs peft. Run: {install_command('hf')}") from error
    return peft


def layer_widths(layer: Any) -> tuple[int, int]:
    """Returns the number of inputs, and that of outputs."""
    rows, columns = layer.weight.shape
    return (rows, columns) if isinstance(layer, Conv1D) else (columns, rows)


def adapted_layers(model: Any, lora: Lora) -> dict[str, Any]:
    """Returns the layers that get adapters, of a model that has none yet."""
    layers = adaptable_layers(model)
    for target in lora.targets:
        if not any(names_layer(target, layer) for layer in layers):
            names = sorted({layer.rpartition(".")[2] for layer in layers})
            raise Refused(
                f"lora.targets names {target}, and the blocks of this model have no such linear layer."
                f"{did_you_mean(target, names)} They have {', '.join(names)}."
            )
    whole = modules_trained_whole(model, lora)
    targets = [name for name in layers if not lora.targets or any(names_layer(target, name) for target in lora.targets)]
    return {name: layers[name] for name in targets if not lies_in(name, whole)}


def expert_adapters(model: Any, lora: Lora) -> dict[str, Any]:
    """Returns PEFT's layers for the stacked experts, by name, from a copy of a skeleton that has no adapters yet."""
    if not _adapted_stacks(model, lora):
        return {}
    adapted = copy.deepcopy(model)
    with parameters_on_meta():
        add_adapters(adapted, lora)
    return {
        name: module for name, module in adapted.named_modules() if isinstance(module, _peft().tuners.lora.ParamWrapper)
    }


def _adapted_stacks(model: Any, lora: Lora) -> list[str]:
    whole = modules_trained_whole(model, lora)
    return [name for name in stacked_experts(model) if lora.experts and not lies_in(name, whole)]


def peft_config(model: Any, layers: Collection[str], lora: Lora) -> Any:
    return _peft().LoraConfig(
        task_type="SEQ_CLS" if hasattr(model, "score") else "CAUSAL_LM",
        r=lora.rank,
        lora_alpha=alpha(lora),
        lora_dropout=lora.dropout,
        target_modules=_short_names(model, layers),
        target_parameters=_adapted_stacks(model, lora) or None,
        fan_in_fan_out=any(isinstance(model.get_submodule(layer), Conv1D) for layer in layers),
    )


def _short_names(model: Any, layers: Collection[str]) -> list[str]:
    """Returns the shortest ends of the names that match these layers alone. Servers expect short ones."""
    # PEFT takes the bare name of an MLP's layer, such as down_proj, to mean stacked experts too.
    has_stacks = any(parameter.ndim == 3 for parameter in model.parameters())
    fewest = 2 if has_stacks and not all("attn" in layer for layer in layers) else 1
    modules = [name for name, _ in model.named_modules()]
    for parts in range(fewest, max(layer.count(".") for layer in layers) + 1):
        ends = {_end_of(layer, parts) for layer in layers}
        if {name for name in modules if _end_of(name, parts) in ends} == set(layers):
            return sorted(ends)
    return list(layers)


def _end_of(name: str, parts: int) -> str:
    return ".".join(name.split(".")[-parts:])


def add_adapters(model: Any, lora: Lora) -> None:
    """Changes the model in place, and freezes everything else."""
    config, whole = peft_config(model, adapted_layers(model, lora), lora), trained_whole(model, lora)
    config.task_type = None  # or PEFT would train a copy of the score layer, under another name
    try:
        _peft().inject_adapter_in_model(config, model)
    except ValueError as error:
        raise Refused(f"PEFT cannot adapt this model: {str(error)[:400]} Name other layers in lora.targets.") from error
    for parameter in whole.values():
        parameter.requires_grad_(True)


def trained_whole(model: Any, lora: Lora) -> dict[str, nn.Parameter]:
    """Returns the parameters that train beside the adapters, of a model that has none yet."""
    whole = modules_trained_whole(model, lora)
    return {name: parameter for name, parameter in model.named_parameters() if lies_in(name, whole)}


def modules_trained_whole(model: Any, lora: Lora) -> list[str]:
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    return whole_modules(lora, trained, tied_names(model))


def stored_name(name: str) -> str:
    """Returns the name in checkpoints of the parameter that PEFT calls `name`."""
    if ".lora_" in name:  # two stacks of one module get nested wrappers, which only this tells apart
        return re.sub(r"(?<=\.lora_[AB])\.default", "", name)
    return re.sub(r"\.base_layer(?=\.)", "", name)


class WithNewAdapters:
    """PEFT's own start, a Kaiming-uniform A and a B of zeros, drawn from the seed and the name alone."""

    def __init__(self, frozen: TensorSource, seed: int, full_shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.frozen, self.seed, self.full_shapes = frozen, seed, full_shapes

    def read(self, name: str, box: Box) -> Tensor:
        if name.endswith(UP):
            return torch.zeros(box.shape)
        if not name.endswith(DOWN):
            return self.frozen.read(name, box)
        rank, inputs = self.full_shapes[name]
        generator, bound = torch.Generator().manual_seed(derive_seed(self.seed, name)), inputs**-0.5
        return torch.empty(rank, inputs).uniform_(-bound, bound, generator=generator)[box.slices()]
