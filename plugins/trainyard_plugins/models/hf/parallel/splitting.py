"""Makes a skeleton one rank's part of the model."""

from typing import Any

from trainyard_plugins.base.blueprint import AdapterSplitter, Placements, whole_placements
from trainyard_plugins.base.mesh import Mesh
from trainyard_plugins.models.hf.parallel.experts import split_experts
from trainyard_plugins.models.hf.parallel.split_plan import read_plan
from trainyard_plugins.models.hf.parallel.tensor_parallel import TensorSplit


def split_model(model: Any, mesh: Mesh, splits_stream: bool) -> tuple[Placements, AdapterSplitter | None]:
    placements = whole_placements(model)
    if mesh.tensor.size == mesh.expert.size == 1:
        return placements, None
    plan = read_plan(model)
    for name in plan.experts:
        split_experts(model.get_submodule(name), placements, mesh.expert, mesh.tensor)
    split = TensorSplit(model, plan, placements, mesh.tensor, splits_stream) if mesh.tensor.size > 1 else None
    # ZeRO fills its buckets in this order.
    return {
        parameter: placements[parameter] for parameter in model.parameters()
    }, split.split_adapters if split else None
