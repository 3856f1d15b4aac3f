"""The user's own model: any nn.Module, with its task."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.registry import call_plugin
from trainyard_plugins.base.batch import Batch
from trainyard_plugins.base.blueprint import Blueprint, Output, persistent_buffers
from trainyard_plugins.base.boxes import Placement, TensorsInMemory
from trainyard_plugins.base.dtypes import DTYPES
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.base.seeds import seed_generators
from trainyard_plugins.models.hidden_matrices import hidden_matrices
from trainyard_plugins.objectives.criterion import Criterion
from trainyard_plugins.objectives.predictions import ModelOutput


class TaskNetwork(nn.Module):
    def __init__(self, model: nn.Module, criterion: Criterion, dtype: torch.dtype, is_last: bool) -> None:
        super().__init__()
        self.model, self.criterion, self.dtype, self.is_last = model, criterion, dtype, is_last

    def forward(self, batch: Batch, incoming: Tensor | None, loss_weight: float) -> Output:
        inputs = self.criterion.objective.inputs(batch) if incoming is None else incoming
        output = self.model(inputs.to(self.dtype) if inputs.is_floating_point() and incoming is None else inputs)
        if not self.is_last:
            return Output(output, None)
        return Output(None, self.criterion(ModelOutput(output), batch, loss_weight))


def build_model(plan: Plan) -> nn.Module:
    """Builds the same model on every rank, as its initial weights are drawn from the seed alone."""
    asked = plan.config.model
    seed_generators(plan.config.train.seed, "weights")
    model = call_plugin("models", asked.kind, asked._target_, **asked.args)
    if not isinstance(model, nn.Module):
        raise Refused(f"{asked._target_ or asked.kind} gave a {type(model).__name__}. It must give an nn.Module.")
    return model.float()


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Returns modules that make up the model when they are called in order, or none if it does not say."""
    if isinstance(model, nn.Sequential):
        return list(model)
    listed = getattr(model, "pipeline_layers", None)
    return list(listed()) if callable(listed) else []


def _stages(layers: Sequence[nn.Module], count: int) -> list[nn.Sequential]:
    """Cuts before layers that have something to train, as near as it can to equal parameter counts."""
    sizes = [sum(parameter.numel() for parameter in layer.parameters() if parameter.requires_grad) for layer in layers]
    places, before = [index for index, size in enumerate(sizes) if size][1:], [0, *accumulate(sizes)]
    if len(places) < count - 1:
        raise Refused(
            f"parallel.pp={count} needs that many layers with parameters. Make the model an nn.Sequential, "
            "or give it a method pipeline_layers() that lists them, or lower parallel.pp."
        )
    cuts = [0]
    for stage in range(1, count):
        open_places = [place for place in places[: len(places) - (count - 1 - stage)] if place > cuts[-1]]
        cuts.append(min((abs(before[place] - before[-1] * stage / count), place) for place in open_places)[1])
    return [nn.Sequential(*layers[start:stop]) for start, stop in zip(cuts, [*cuts[1:], len(layers)], strict=True)]


def custom_blueprint(plan: Plan, mesh: Mesh, criterion: Criterion) -> Blueprint:
    model, dtype = build_model(plan), DTYPES[plan.config.precision.weights]
    stages: Sequence[nn.Module] = _stages(layers_of(model), mesh.pipe.size) if mesh.pipe.size > 1 else [model]
    part, placements = stages[mesh.pipe.rank], {}
    held = [set(stage.parameters()) for stage in stages]
    for name, parameter in model.named_parameters():
        holders = [index for index, members in enumerate(held) if parameter in members]
        if len(holders) != 1 and holders != [0, len(stages) - 1]:
            raise Refused(f"{name} must be in one pipeline layer, or in the first and the last. Or set parallel.pp=1.")
        if mesh.pipe.rank in holders:
            whole = Placement.whole(name, parameter.shape)
            placements[parameter] = Placement(name, whole.full_shape, whole.box, tied_across_stages=len(holders) > 1)
    source = TensorsInMemory({place.name: parameter.detach().clone() for parameter, place in placements.items()})
    for module in part.modules():
        if isinstance(module, nn.modules.batchnorm._NormBase):  # its kernels want statistics like their gains
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(dtype) if buffer.is_floating_point() else buffer)
    own_buffers = set(part.buffers())
    buffers = {name: buffer for name, buffer in persistent_buffers(model).items() if buffer in own_buffers}
    lists = [module for module in part.modules() if isinstance(module, nn.ModuleList)]
    units = layers_of(part) or (list(lists[0]) if lists else list(part.children()))
    # Recomputing a layer with running statistics would update them twice.
    blocks = [unit for unit in units if list(unit.parameters()) and not persistent_buffers(unit)]
    network = TaskNetwork(part, criterion, dtype, mesh.is_last_stage)
    return Blueprint(
        network, placements, source, blocks, buffers, hidden_matrices=hidden_matrices(model, layers_of(model))
    )
