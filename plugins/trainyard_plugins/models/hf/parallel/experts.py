"""A transformers model's stacked experts, shared out over ep and cut along their inner width by tp."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainyard_plugins.base.blueprint import Placements
from trainyard_plugins.base.collectives import spread, sum_parts
from trainyard_plugins.base.mesh import ALONE, Axis
from trainyard_plugins.models.decoder.grouped import grouped_linear
from trainyard_plugins.models.expert_parallel import visit_experts
from trainyard_plugins.models.hf.anatomy import text_blocks
from trainyard_plugins.models.hf.parallel.cutting import cut, halves

_KNOWN = {f"{name}{end}" for name in ("gate_up_proj", "up_proj", "down_proj") for end in ("", "_bias")}


def is_standard(experts: Any) -> bool:
    """Says whether the module is two products around a gate, and describes itself to transformers' kernels."""
    return hasattr(experts, "has_gate") and {name for name, _ in experts.named_parameters()} <= _KNOWN


def expert_stacks(model: Any) -> dict[str, tuple[Any, str]]:
    """Returns the stacks of matrices that `run_grouped` can take, by name: each with its module, and its name there."""
    modules = ((path, module) for path, module in model.named_modules() if "has_gate" in vars(module))
    in_blocks = {module for block in text_blocks(model) for module in block.modules()}
    return {
        f"{path}.{name}": (experts, name)
        for path, experts in modules
        if experts in in_blocks and is_standard(experts)
        for name, stack in experts.named_parameters()
        if stack.ndim == 3
    }


def inner_width(experts: Any) -> int:
    """Returns the width that tp cuts, or 0 if the experts stay whole on the ranks of tp."""
    if not is_standard(experts) or experts.has_bias or not experts.is_concatenated:
        return 0
    return experts.down_proj.shape[1 if experts.is_transposed else 2]


def split_experts(experts: Any, placements: Placements, ep: Axis, tp: Axis) -> None:
    if not inner_width(experts):
        tp = Axis()
    if ep.size == tp.size == 1:
        return
    if ep.size > 1:
        for parameter in experts.parameters():
            cut(placements, parameter, 0, ep, by_ep=True)
    first_names = ["gate_up_proj" if experts.has_gate else "up_proj"]
    if tp.size > 1:
        outputs, inputs = (2, 1) if experts.is_transposed else (1, 2)
        if experts.has_gate:  # a rank needs its part of the gate and of the other half, which lie apart
            experts.gate_half, experts.up_half = halves(placements, experts.gate_up_proj, outputs)
            del experts.gate_up_proj
            first_names = ["gate_half", "up_half"]
        for name in first_names:
            cut(placements, getattr(experts, name), outputs, tp)
        cut(placements, experts.down_proj, inputs, tp)
    run_grouped(experts, first_names, ep, tp)


def run_grouped(experts: Any, first_names: Sequence[str] = (), ep: Axis = ALONE, tp: Axis = ALONE) -> None:
    """Gives the module our forward, once. A converter may then replace each of its `products`."""
    if hasattr(experts, "products"):
        return
    first_names = first_names or ["gate_up_proj" if experts.has_gate else "up_proj"]
    experts.products = {name: partial(_product, experts, name) for name in (*first_names, "down_proj")}
    experts.added_products = {}  # of adapters
    experts.forward = partial(_forward, partial(_apply_local, experts, first_names), len(experts.down_proj), ep, tp)


def _product(experts: Any, name: str, rows: Tensor, ends: Tensor) -> Tensor:
    weight = getattr(experts, name)
    return grouped_linear(rows, weight.mT if experts.is_transposed else weight, ends)


def _forward(apply_local: Any, local_experts: int, ep: Axis, tp: Axis, *args: Tensor, **kwargs: Tensor) -> Tensor:
    tokens, chosen, shares = (*args, *kwargs.values())  # each family has its own names for them
    visits = chosen.flatten()
    counts = visits.new_zeros(local_experts * ep.size).scatter_add_(0, visits, torch.ones_like(visits))
    by_expert = visits.argsort(stable=True)
    rows = spread(tokens, tp).index_select(0, by_expert // chosen.shape[-1])
    results = visit_experts(rows, counts, ep, apply_local).index_select(0, by_expert.argsort())
    weighted = results.unflatten(0, chosen.shape) * spread(shares, tp).to(results.dtype).unsqueeze(-1)
    return sum_parts(weighted.sum(dim=1), tp).to(tokens.dtype)


def _apply_local(experts: Any, first_names: Sequence[str], rows: Tensor, counts: Tensor) -> Tensor:
    ends = counts.cumsum(0, dtype=torch.int32)

    def linear(x: Tensor, name: str) -> Tensor:
        result = experts.products[name](x, ends)
        if name in experts.added_products:
            result = result + experts.added_products[name](x, ends)
        if not experts.has_bias:
            return result
        bias = getattr(experts, f"{name}_bias").to(result.dtype)
        return result + bias.repeat_interleave(counts, dim=0, output_size=len(x))

    parts = [linear(rows, name) for name in first_names]
    inner = torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]
    return linear(experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner), "down_proj")
