"""What a model plugin gives the engine."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainyard.plan import Plan
from trainyard_plugins.base.boxes import Placement, TensorSource
from trainyard_plugins.base.mesh import Mesh

Placements = dict[nn.Parameter, Placement]
AdapterSplitter = Callable[[Placements], None]


class Output(NamedTuple):
    hidden: Tensor | None  # for the next stage; None on the last
    loss_sum: Tensor | None  # this stage's share of the loss


@dataclass
class Blueprint:
    """`network(batch, incoming, loss_weight)` gives an Output.

    `incoming` is the previous stage's hidden state, and `loss_weight` the gradient that backward
    will bring to the loss. Parameters may be on the meta device: the engine allocates them, and
    reads from `source` only the boxes that this rank keeps.
    """

    network: nn.Module
    placements: Placements
    source: TensorSource
    blocks: Sequence[nn.Module]  # the units of recomputation
    buffers: dict[str, Tensor] = field(default_factory=dict)  # those that a checkpoint must hold
    same_path_on_all_ranks: bool = False  # every rank runs every layer, whatever its data
    blocks_run_whole: bool = False  # a block's parameters are used only while the block itself is called
    attends_only: bool = False  # tokens meet in our attention function alone, so it can cache them and share prompts
    # Gives a model of transformers as that library's generation expects it.
    for_generation: Callable[[], AbstractContextManager[Any]] | None = None
    attention_kernels: Collection[str] = ()  # complete once the network has run
    model: nn.Module | None = None  # the part of the network whose names the placements have, for converters
    warnings: Sequence[str] = ()  # for the user, about how the model will run
    split_adapters: AdapterSplitter | None = None  # cuts the adapters that `model` has got, as their layers are cut
    keep_stage: Callable[["Blueprint"], "Blueprint"] | None = None  # cuts it for a pipeline, after the converters
    hidden_matrices: Collection[str] | None = None  # for Muon. None: those with a block's number in their names
    # For a frozen parameter that is kept in another form: from its values and the weights' dtype, to that form.
    encoders: Mapping[nn.Parameter, Callable[[Tensor, torch.dtype], Tensor]] = field(default_factory=dict)


@dataclass(frozen=True)
class ModelBuilder:
    """As a decorator, declares a function of `(plan, mesh)` that builds this rank's part of a model by itself.

    If it has a third parameter, `criterion`, it is handed the run's objective. Otherwise it brings its own loss.
    """

    build: Callable[..., Blueprint]

    def __call__(self, plan: Plan, mesh: Mesh, criterion: object = None) -> Blueprint:
        if "criterion" in inspect.signature(self.build).parameters:
            return self.build(plan, mesh, criterion=criterion)
        return self.build(plan, mesh)


def whole_placements(model: nn.Module) -> Placements:
    return {parameter: Placement.whole(name, parameter.shape) for name, parameter in model.named_parameters()}


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    saved = model.state_dict(keep_vars=True)
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}
