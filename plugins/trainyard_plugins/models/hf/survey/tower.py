"""The sizes of a tower for images. They go by its modules, as configs have many names for them."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from trainyard_plugins.models.hf.anatomy import tower_blocks, vision_parts
from trainyard_plugins.models.hf.survey.kept import give_shapes_alone, storage_of
from trainyard_plugins.models.hf.swaps import swap_in

PATCHES = 8


def tower_sizes(model: Any) -> dict[str, int]:
    """Returns the fields of the estimates' `Tower` that the model decides."""
    blocks, parts = tower_blocks(model), vision_parts(model)
    if not blocks:
        return {}
    tower = model.get_submodule(parts["tower"][0])
    convolutions = (part for part in tower.modules() if isinstance(part, nn.Conv2d | nn.Conv3d))
    first = next(convolutions, None) or next(part for part in tower.modules() if isinstance(part, nn.Linear))
    hidden, outputs = len(first.weight), _output_widths(blocks)
    return {
        "layers": len(blocks),
        "hidden": hidden,
        "parameters": sum(parameter.numel() for block in blocks for parameter in block.parameters()),
        "patch": first.weight[0].numel(),
        "kept": _kept(copy.deepcopy(blocks[0]).requires_grad_(), hidden),  # as if it trained
        "products": sum(outputs) // len(blocks),
        "widest": max(outputs, default=hidden),
        "projector_layers": len(_output_widths(map(model.get_submodule, parts["projector"]))),
    }


def _output_widths(modules: Iterable[nn.Module]) -> list[int]:
    """Subclasses of nn.Linear count too, unlike for adapters: they keep as much."""
    return [part.out_features for module in modules for part in module.modules() if isinstance(part, nn.Linear)]


def _kept(block: nn.Module, hidden: int) -> int:
    """Attention takes other arguments in each family, so it is counted. The other parts run on shapes alone."""
    swap_in(block.modules())
    total = 0
    with FakeTensorMode(allow_non_fake_inputs=True):
        give_shapes_alone(block, torch.float32)
        for part in block.children():
            attends = "Attention" in type(part).__name__
            measured = None if attends else _measured(part, hidden)
            total += _counted(part, hidden) if measured is None else measured
    return total


def _counted(part: nn.Module, hidden: int) -> int:
    """Its input and its products. Where those are one tensor, the values keep the unturned queries and keys alive."""
    outputs = _output_widths([part])
    return hidden + sum(outputs) + 2 * hidden * (3 * hidden in outputs)


def _measured(part: nn.Module, hidden: int) -> int | None:
    saved: dict[int, Any] = {}

    def note(tensor: Tensor) -> None:
        saved.update([storage_of(tensor)])

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, torch.as_tensor):
            part(torch.empty(1, PATCHES, hidden, requires_grad=True))
    except Exception:  # a part that needs more than its input may fail in any way
        return None
    weights = dict(map(storage_of, part.parameters()))
    return sum(storage.nbytes() for key, storage in saved.items() if key not in weights) // (
        torch.float32.itemsize * PATCHES
    )
