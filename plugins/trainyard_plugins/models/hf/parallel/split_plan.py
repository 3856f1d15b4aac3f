"""Reads a family's own plans for tensor and expert parallelism. What lies outside the blocks stays whole."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from trainyard_plugins.models.hf.anatomy import text_blocks

# How a linear layer is split, in transformers' words.
COLUMNS = "colwise"  # its output is a part
ROWS = "rowwise"  # its input is a part
COLUMNS_GATHERED = "colwise_gather_output"
ROWS_OF_WHOLE = "rowwise_split_input"
CUT_DIMENSION = {COLUMNS: 0, COLUMNS_GATHERED: 0, ROWS: 1, ROWS_OF_WHOLE: 1}

_SYNONYMS = {"unit_colwise": COLUMNS, "unit_rowwise": ROWS}  # they differ only with more ranks than heads
# These leave a module whole, or ask for a sum of gradients that every split module gets here.
_NO_CUT = ("replicated_with_grad_allreduce", "mla_kv_a_proj", "local_params", "replicate", "embedding_")
_EXPERTS_WEIGHT, _EXPERTS_MODULE = "grouped_gemm", "moe_tp_experts"


@dataclass
class SplitPlan:
    """All by their names in the model."""

    layers: dict[str, str] = field(default_factory=dict)  # linear ones, with their styles
    vectors: list[str] = field(default_factory=list)  # parameters with an entry for each head, such as sinks
    experts: list[str] = field(default_factory=list)  # modules that hold stacks of matrices
    unknown: list[str] = field(default_factory=list)  # what the plan for tp asks, and we cannot do

    @property
    def regions(self) -> list[str]:
        """Lists the modules, such as an attention or an MLP, inside which each rank computes only its part."""
        return list(dict.fromkeys(parent(name) for name, style in self.layers.items() if style == COLUMNS))


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def read_plan(model: Any) -> SplitPlan:
    parts = dict(_parts_of_blocks(model))
    for_tp, for_ep = _styles(model._tp_plan, parts), _styles(model._ep_plan, parts)
    stacks = [parent(name) for name, style in for_ep.items() if style == _EXPERTS_WEIGHT and parts[name].ndim == 3]
    stacks += [name for name, style in for_tp.items() if style == _EXPERTS_MODULE]
    plan = SplitPlan(experts=list(dict.fromkeys(stacks)))
    within_experts = tuple(f"{name}." for name in plan.experts)
    for name, style in for_tp.items():
        part = parts[name]
        if f"{name}.".startswith(within_experts) or style.startswith(_NO_CUT):
            continue
        if style in CUT_DIMENSION and type(part) is nn.Linear:
            plan.layers[name] = style
        elif style == COLUMNS and isinstance(part, nn.Parameter):
            plan.vectors.append(name)
        else:
            plan.unknown.append(f"{style} for {name.rpartition('.')[2]}, a {type(part).__name__}")
    return plan


def _parts_of_blocks(model: Any) -> Iterator[tuple[str, Any]]:
    blocks = set(text_blocks(model))
    for name, module in model.named_modules():
        if module in blocks:
            yield from module.named_modules(prefix=name)
            yield from module.named_parameters(prefix=name)


def _styles(plan: Mapping[str, str] | None, parts: Mapping[str, Any]) -> dict[str, str]:
    """A plan has a star in place of each index."""
    plan, styles = plan or {}, {}
    for name in parts:
        style = plan.get(name) or plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
        if style:
            styles[name] = _SYNONYMS.get(style, style)
    return styles
