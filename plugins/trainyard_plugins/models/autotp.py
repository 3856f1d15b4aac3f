"""Tensor parallelism for Llama-like Hugging Face models, with the layers of DeepSpeed's AutoTP.

They are put in place while the weights are still on the meta device, so that no rank ever holds
a whole layer. The embedding and the output layer stay whole on every rank.
"""

from dataclasses import replace
from functools import partial
from typing import Any

from deepspeed.module_inject.layers import LinearAllreduce, LinearLayer, set_autotp_mode
from deepspeed.module_inject.tp_shard import AutoTPMeta
from torch import Tensor, nn

from trainyard_plugins.boxes import Placement
from trainyard_plugins.engines.patches import start_deepspeed
from trainyard_plugins.mesh import Axis, Mesh
from trainyard_plugins.models.blueprint import whole_placements
from trainyard_plugins.models.collectives import spread

COLUMNS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")
ROWS = ("o_proj", "down_proj")
PER_HEAD_NORMS = ("q_norm", "k_norm")


def split_with_autotp(model: Any, mesh: Mesh) -> dict[nn.Parameter, Placement]:
    start_deepspeed(mesh)  # its layers ask it for their rank
    tp, placements, meta = mesh.tensor, whole_placements(model), AutoTPMeta.from_model_config(model.config)
    set_autotp_mode(training=True)
    split = {}
    for path, module in list(model.named_modules()):
        leaf = path.rpartition(".")[2]
        if leaf in COLUMNS + ROWS:
            layer = LinearLayer if leaf in COLUMNS else LinearAllreduce
            model.set_submodule(path, layer(module, tp.group, name=path, tp_meta=meta))
            split[module.weight] = int(leaf in ROWS)
            if module.bias is not None and leaf in COLUMNS:
                split[module.bias] = 0
        elif leaf in PER_HEAD_NORMS:
            module.forward = partial(_norm_of_own_heads, module, tp)
    widths = tp.gather([parameter.shape[dim] for parameter, dim in split.items()])
    for index, (parameter, dim) in enumerate(split.items()):
        start = sum(earlier[index] for earlier in widths[: tp.rank])
        box = placements[parameter].box.narrow(dim, range(start, start + parameter.shape[dim]))
        placements[parameter] = replace(placements[parameter], box=box, split_by_tp=True)
    return placements


def _norm_of_own_heads(norm: Any, tp: Axis, x: Tensor) -> Tensor:
    """One gain serves all heads, so each rank finds only a part of its gradient."""
    unit = x.float() * (x.float().square().mean(-1, keepdim=True) + norm.variance_epsilon).rsqrt()
    return spread(norm.weight, tp) * unit.to(x.dtype)
