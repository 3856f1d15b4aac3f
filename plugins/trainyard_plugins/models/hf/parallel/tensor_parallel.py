"""Tensor parallelism for the linear layers that a family's plan names.

A *region* is a module with column-parallel layers. Its input is spread once, and up to its row-parallel layer every
gradient in it is only this rank's part. So the gradients of its whole parameters are summed over the ranks.
"""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from trainyard_plugins.base.blueprint import Placements
from trainyard_plugins.base.boxes import share
from trainyard_plugins.base.collectives import (
    gather_and_spread,
    gather_sequence,
    scatter_sequence,
    spread,
    sum_and_scatter,
    sum_parts,
)
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.models.hf.anatomy import text_blocks
from trainyard_plugins.models.hf.parallel.cutting import cut
from trainyard_plugins.models.hf.parallel.sequence_parallel import Collective, before, members, split_stream
from trainyard_plugins.models.hf.parallel.split_plan import (
    COLUMNS_GATHERED,
    CUT_DIMENSION,
    ROWS,
    ROWS_OF_WHOLE,
    SplitPlan,
    parent,
)
from trainyard_plugins.models.linear import product


class TensorSplit:
    """Splits the model in place, and notes the cuts in `placements`."""

    def __init__(self, model: Any, plan: SplitPlan, placements: Placements, tp: Axis, splits_stream: bool) -> None:
        self.model, self.plan, self.tp = model, plan, tp
        blocks = text_blocks(model)
        self.regions = {model.get_submodule(name) for name in plan.regions}
        self.on_stream: set[nn.Module] = set()  # the regions that get and give a part of each sequence
        self.on_parts: list[nn.Parameter] = []
        self.complete: set[nn.Parameter] = set()  # the parameters of regions whose gradients need no sum
        if splits_stream:
            self.on_stream = self.regions & {member for block in blocks for member in members(block)}
            self.on_parts = split_stream(blocks, self.on_stream, tp)
        for region in self.regions:
            before(region, gather_and_spread if region in self.on_stream else spread, tp)
        for name in plan.vectors:
            self._cut(placements, model.get_parameter(name), 0)
        for name in plan.layers:
            layer = model.get_submodule(name)
            self._split(placements, name, layer)
            if layer.bias is not None and CUT_DIMENSION[plan.layers[name]] == 1:
                self._follows_the_sum(name, layer.bias)
        # Only then do the parameters have memory, and all converters have run.
        self.first_pass = model.register_forward_pre_hook(self._sum_partial_gradients)

    def split_adapters(self, placements: Placements) -> None:
        """Of an adapter's two matrices, the one that has its layer's cut dimension is split as that layer is."""
        for name, style in self.plan.layers.items():
            layer = self.model.get_submodule(name)
            for adapter in getattr(layer, "lora_A", ()):
                down, up = layer.lora_A[adapter], layer.lora_B[adapter]
                if CUT_DIMENSION[style] == 0:
                    self._split(placements, name, up)
                    continue
                self._split(placements, name, down)
                self._follows_the_sum(name, up.weight)
                dropout = layer.lora_dropout[adapter]
                if style == ROWS and isinstance(dropout, nn.Dropout):
                    dropout.forward = partial(_dropout_of_part, dropout, down.in_features, self.tp)  # type: ignore[method-assign]

    def _split(self, placements: Placements, name: str, layer: Any) -> None:
        style, owner = self.plan.layers[name], self.model.get_submodule(parent(name))
        self._cut(placements, layer.weight, CUT_DIMENSION[style])
        if layer.bias is not None and CUT_DIMENSION[style] == 0:
            self._cut(placements, layer.bias, 0)
        if style == ROWS:
            layer.forward = partial(_rows, layer, sum_and_scatter if owner in self.on_stream else sum_parts, self.tp)
        elif style == ROWS_OF_WHOLE:
            layer.forward = partial(_rows_of_whole, layer, self.tp)
        elif style == COLUMNS_GATHERED:
            layer.forward = partial(_columns_gathered, layer, owner in self.regions, self.tp)

    def _cut(self, placements: Placements, parameter: nn.Parameter, dim: int) -> None:
        cut(placements, parameter, dim, self.tp)
        self.complete.add(parameter)

    def _follows_the_sum(self, name: str, parameter: nn.Parameter) -> None:
        if self.model.get_submodule(parent(name)) not in self.on_stream:
            self.complete.add(parameter)

    def _sum_partial_gradients(self, _model: nn.Module, _args: Any) -> None:
        self.first_pass.remove()
        in_regions = {parameter for region in self.regions for parameter in region.parameters()}
        for parameter in (in_regions - self.complete).union(self.on_parts):
            if parameter.requires_grad:
                parameter.register_hook(partial(_summed, self.tp))


def _summed(tp: Axis, gradient: Tensor) -> Tensor:
    return tp.sum_(gradient.contiguous().clone())


def _rows(layer: nn.Linear, add_up: Collective, tp: Axis, x: Tensor) -> Tensor:
    total = add_up(product(layer, x), tp)
    return total if layer.bias is None else total + layer.bias.to(total.dtype)


def _rows_of_whole(layer: nn.Linear, tp: Axis, x: Tensor) -> Tensor:
    return _rows(layer, sum_parts, tp, _along_width(scatter_sequence, x, tp))


def _columns_gathered(layer: nn.Linear, in_region: bool, tp: Axis, x: Tensor) -> Tensor:
    if in_region:
        return _along_width(gather_and_spread, product(layer, x, layer.bias), tp)
    return _along_width(gather_sequence, product(layer, spread(x, tp), layer.bias), tp)


def _along_width(collective: Collective, x: Tensor, tp: Axis) -> Tensor:
    """The collectives work along dimension 1, which of a matrix is the width."""
    return collective(x.flatten(0, -2), tp).unflatten(0, x.shape[:-1])


def _dropout_of_part(dropout: nn.Dropout, width: int, tp: Axis, x: Tensor) -> Tensor:
    """Draws the mask of the whole width, so that the ranks' parts differ and their generators stay in step."""
    if not (dropout.training and dropout.p):
        return x
    own = share(width, tp.size, tp.rank)
    mask = F.dropout(x.new_ones(*x.shape[:-1], width), dropout.p)
    return x * mask[..., own.start : own.stop].contiguous()
