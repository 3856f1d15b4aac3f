"""Frozen linear layers and experts in 4 or 8 bits, as in QLoRA.

A layer's codes and scales lie in one flat parameter, whose bytes are labelled as the run's format for weights. ZeRO
then shards, gathers and offloads it like any other frozen weight, and never computes with it.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainyard.plan import Plan
from trainyard_plugins.base.blueprint import Blueprint
from trainyard_plugins.base.dtypes import autocast_dtype
from trainyard_plugins.models.converters.lora import is_linear, layer_widths
from trainyard_plugins.models.converters.weight_formats import decode, encode
from trainyard_plugins.models.decoder.grouped import grouped_linear
from trainyard_plugins.models.hf.anatomy import towers
from trainyard_plugins.models.hf.parallel.experts import expert_stacks, run_grouped
from trainyard_plugins.models.linear import products, shaped_like


def with_quantized(blueprint: Blueprint, plan: Plan) -> Blueprint:
    """Comes after the adapters, as PEFT takes only layers that it knows."""
    assert blueprint.model is not None
    encoders: dict[nn.Parameter, Any] = {}
    kind = plan.config.model.quantize
    for name, layer in linear_layers(blueprint.model).items():
        if not layer.weight.requires_grad:
            quantized = QuantizedLinear(layer, kind)
            blueprint.model.set_submodule(name, quantized)
            encoders[quantized.packed] = quantized.encode
    for experts, name in expert_stacks(blueprint.model).values() if plan.quantizes_experts else ():
        if not getattr(experts, name).requires_grad:
            run_grouped(experts)
            experts.products[name] = stack = QuantizedStack(experts, name, kind)
            encoders[getattr(experts, name)] = stack.encode
    return replace(blueprint, encoders=encoders)


def linear_layers(model: Any) -> dict[str, Any]:
    """Returns those that are quantised if they are frozen: all of the text side but its output layer."""
    others = {model.get_output_embeddings(), *(module for tower in towers(model) for module in tower.modules())}
    return {name: module for name, module in model.named_modules() if is_linear(module) and module not in others}


def rounded(layer: Any, kind: str, weight: Tensor) -> Tensor:
    """Returns in fp32 the weight that the quantised form of a plain layer computes with."""
    quantized = QuantizedLinear(layer, kind)
    matrix = quantized.decode(quantized.encode(weight, torch.float32))
    return matrix.T if quantized.is_transposed else matrix


def rounded_stack(experts: Any, name: str, kind: str, stack: Tensor) -> Tensor:
    """Returns the same for a stack of experts."""
    quantized = QuantizedStack(experts, name, kind)
    matrices = quantized.decode(quantized.encode(stack, torch.float32))
    return matrices.mT if experts.is_transposed else matrices


class QuantizedLinear(nn.Module):
    def __init__(self, layer: Any, kind: str) -> None:
        """Takes over the layer's parameters. The engine gives `packed` the values of `encode`."""
        super().__init__()
        self.packed, self.bias, self.kind = layer.weight, layer.bias, kind
        self.in_features, self.out_features = layer_widths(layer)
        self.is_transposed = isinstance(layer, Conv1D)

    @property
    def weight(self) -> Tensor:
        """Serves a family that reads the weight, and does not call the layer."""
        matrix = self.decode(self.packed)
        return matrix.T if self.is_transposed else matrix

    def encode(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return encode(self.kind, (weight.T if self.is_transposed else weight)[None], dtype)

    def decode(self, packed: Tensor, needed_by: Tensor | None = None) -> Tensor:
        """Returns a row for each output, in the format that `packed` is labelled with.

        With the tensor that it is for, the compiler cannot keep forward's result for backward, or decode ahead.
        """
        return decode(self.kind, packed.detach(), 1, self.out_features, self.in_features, needed_by)[0]

    def forward(self, x: Tensor) -> Tensor:
        result = _Product.apply(x.to(autocast_dtype(x)), self.packed, self)
        return result if self.bias is None else result + self.bias.to(result.dtype)


class _Product(torch.autograd.Function):
    """Backward decodes the weight again, so that only one layer's exists at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, layer: QuantizedLinear) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.layer = layer
        return shaped_like(products(x.reshape(-1, x.shape[-1]), layer.decode(packed, x).to(x.dtype).T), x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        matrix = ctx.layer.decode(*ctx.saved_tensors, gradient).to(gradient.dtype)
        return shaped_like(products(gradient.reshape(-1, len(matrix)), matrix), gradient), None, None


class QuantizedStack:
    """The product with one stack of experts. Each expert is rounded by itself, so ep does not change the result."""

    def __init__(self, experts: Any, name: str, kind: str) -> None:
        self.experts, self.name, stack = experts, name, getattr(experts, name)
        self.kind = kind
        self.shape = tuple((stack.mT if experts.is_transposed else stack).shape)

    def encode(self, stack: Tensor, dtype: torch.dtype) -> Tensor:
        return encode(self.kind, stack.mT if self.experts.is_transposed else stack, dtype)

    def decode(self, packed: Tensor, needed_by: Tensor | None = None) -> Tensor:
        count, rows, columns = self.shape
        return decode(self.kind, packed.detach(), count, rows, columns, needed_by)

    def __call__(self, rows: Tensor, ends: Tensor) -> Tensor:
        return _GroupedProduct.apply(rows, getattr(self.experts, self.name), ends, self)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Tensor, ends: Tensor, stack: QuantizedStack) -> Tensor:
        ctx.save_for_backward(packed, ends)
        ctx.stack = stack
        return grouped_linear(rows, stack.decode(packed, rows), ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        packed, ends = ctx.saved_tensors
        return grouped_linear(gradient, ctx.stack.decode(packed, gradient).mT, ends), None, None, None
