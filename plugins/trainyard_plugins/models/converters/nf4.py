"""Frozen linear layers and experts in 4 bits: bitsandbytes' NF4 with double quantisation, as in QLoRA.

A layer's codes and scales lie in one flat parameter, whose bytes are labelled as the run's format for weights. ZeRO
then shards, gathers and offloads it like any other frozen weight, and never computes with it.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.versions import install_command
from trainyard_plugins.base.blueprint import Blueprint
from trainyard_plugins.base.dtypes import autocast_dtype
from trainyard_plugins.models.converters.lora import is_linear, layer_widths
from trainyard_plugins.models.decoder.grouped import grouped_linear
from trainyard_plugins.models.hf.anatomy import towers
from trainyard_plugins.models.hf.parallel.experts import expert_stacks, run_grouped
from trainyard_plugins.models.linear import products, shaped_like

try:
    from bitsandbytes import functional as bnb
except ImportError as error:
    raise Refused(f"model.quantize needs bitsandbytes. Run: {install_command('qlora')}") from error

BLOCK, SCALE_BLOCK = 64, 256  # weights that share a scale, and scales that share one
TABLE = 256  # the values that a scale's byte stands for
ALIGNMENT = 16  # bytes
MOST_WEIGHTS = 1 << 30  # in one call: bitsandbytes counts them in 32 bits


def with_nf4(blueprint: Blueprint, plan: Plan) -> Blueprint:
    """Comes after the adapters, as PEFT takes only layers that it knows."""
    assert blueprint.model is not None
    encoders: dict[nn.Parameter, Any] = {}
    for name, layer in linear_layers(blueprint.model).items():
        if not layer.weight.requires_grad:
            quantized = Nf4Linear(layer)
            blueprint.model.set_submodule(name, quantized)
            encoders[quantized.packed] = quantized.encode
    for experts, name in expert_stacks(blueprint.model).values() if plan.quantizes_experts else ():
        if not getattr(experts, name).requires_grad:
            run_grouped(experts)
            experts.products[name] = stack = Nf4Stack(experts, name)
            encoders[getattr(experts, name)] = stack.encode
    return replace(blueprint, encoders=encoders)


def linear_layers(model: Any) -> dict[str, Any]:
    """Returns those that are quantised if they are frozen: all of the text side but its output layer."""
    others = {model.get_output_embeddings(), *(module for tower in towers(model) for module in tower.modules())}
    return {name: module for name, module in model.named_modules() if is_linear(module) and module not in others}


def rounded(layer: Any, weight: Tensor) -> Tensor:
    """Returns in fp32 the weight that the quantised form of a plain layer computes with."""
    quantized = Nf4Linear(layer)
    matrix = quantized.decode(quantized.encode(weight, torch.float32))
    return matrix.T if quantized.is_transposed else matrix


def rounded_stack(experts: Any, name: str, stack: Tensor) -> Tensor:
    """Returns the same for a stack of experts."""
    quantized = Nf4Stack(experts, name)
    matrices = quantized.decode(quantized.encode(stack, torch.float32))
    return matrices.mT if experts.is_transposed else matrices


class Nf4Linear(nn.Module):
    def __init__(self, layer: Any) -> None:
        """Takes over the layer's parameters. The engine gives `packed` the values of `encode`."""
        super().__init__()
        self.packed, self.bias = layer.weight, layer.bias
        self.in_features, self.out_features = layer_widths(layer)
        self.is_transposed = isinstance(layer, Conv1D)

    @property
    def weight(self) -> Tensor:
        """Serves a family that reads the weight, and does not call the layer."""
        matrix = self.decode(self.packed)
        return matrix.T if self.is_transposed else matrix

    def encode(self, weight: Tensor, dtype: torch.dtype) -> Tensor:
        return _encode((weight.T if self.is_transposed else weight)[None], dtype)

    def decode(self, packed: Tensor, needed_by: Tensor | None = None) -> Tensor:
        """Returns a row for each output, in the format that `packed` is labelled with.

        With the tensor that it is for, the compiler cannot keep forward's result for backward, or decode ahead.
        """
        return torch.ops.trainyard.decode_nf4(packed.detach(), 1, self.out_features, self.in_features, needed_by)[0]

    def forward(self, x: Tensor) -> Tensor:
        result = _Product.apply(x.to(autocast_dtype(x)), self.packed, self)
        return result if self.bias is None else result + self.bias.to(result.dtype)


class _Product(torch.autograd.Function):
    """Backward decodes the weight again, so that only one layer's exists at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, layer: Nf4Linear) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.layer = layer
        return shaped_like(products(x.reshape(-1, x.shape[-1]), layer.decode(packed, x).to(x.dtype).T), x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        matrix = ctx.layer.decode(*ctx.saved_tensors, gradient).to(gradient.dtype)
        return shaped_like(products(gradient.reshape(-1, len(matrix)), matrix), gradient), None, None


class Nf4Stack:
    """The product with one stack of experts. Each expert is rounded by itself, so ep does not change the result."""

    def __init__(self, experts: Any, name: str) -> None:
        self.experts, self.name, stack = experts, name, getattr(experts, name)
        self.shape = tuple((stack.mT if experts.is_transposed else stack).shape)

    def encode(self, stack: Tensor, dtype: torch.dtype) -> Tensor:
        return _encode(stack.mT if self.experts.is_transposed else stack, dtype)

    def decode(self, packed: Tensor, needed_by: Tensor | None = None) -> Tensor:
        return torch.ops.trainyard.decode_nf4(packed.detach(), *self.shape, needed_by)

    def __call__(self, rows: Tensor, ends: Tensor) -> Tensor:
        return _GroupedProduct.apply(rows, getattr(self.experts, self.name), ends, self)


class _GroupedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, packed: Tensor, ends: Tensor, stack: Nf4Stack) -> Tensor:
        ctx.save_for_backward(packed, ends)
        ctx.stack = stack
        return grouped_linear(rows, stack.decode(packed, rows), ends)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        packed, ends = ctx.saved_tensors
        return grouped_linear(gradient, ctx.stack.decode(packed, gradient).mT, ends), None, None, None


def _encode(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Each matrix's codes and scales are filled up to whole blocks, so that one call decodes them all."""
    codes, states = [], []
    for matrix in matrices:
        blocks = F.pad(matrix.float().flatten(), (0, -matrix.numel() % BLOCK)).view(-1, BLOCK)
        of_matrix, state = bnb.quantize_4bit(blocks, blocksize=BLOCK, compress_statistics=True, quant_type="nf4")
        codes.append(of_matrix.flatten())
        states.append(state)
    scales = [F.pad(state.absmax, (0, -len(state.absmax) % SCALE_BLOCK)) for state in states]
    floats = [states[0].state2.code, *(state.offset.view(1) for state in states)]
    floats += [state.state2.absmax for state in states]
    packed = torch.cat([*codes, *scales, torch.cat(floats).view(torch.uint8)])
    return F.pad(packed, (0, -len(packed) % ALIGNMENT)).view(dtype)


def _decode(packed: Tensor, count: int, rows: int, columns: int, _needed_by: Tensor | None) -> Tensor:
    blocks = math.ceil(rows * columns / BLOCK)
    groups = count * math.ceil(blocks / SCALE_BLOCK)
    sizes = [count * blocks * BLOCK // 2, groups * SCALE_BLOCK, 4 * (TABLE + count + groups)]
    codes, scales, floats = packed.view(torch.uint8)[: sum(sizes)].split(sizes)
    # A copy is aligned, wherever ZeRO has put the parameter.
    table, offsets, maxima = floats.clone().view(torch.float32).split([TABLE, count, groups])
    of_scales = bnb.QuantState(maxima, code=table, blocksize=SCALE_BLOCK, dtype=torch.float32)
    absmax = bnb.dequantize_blockwise(scales, of_scales).view(count, -1)[:, :blocks] + offsets[:, None]
    parts = []
    for some, factors in zip(codes.split(MOST_WEIGHTS // 2), absmax.view(-1).split(MOST_WEIGHTS // BLOCK), strict=True):
        shape = torch.Size((len(factors), BLOCK))
        state = bnb.QuantState(factors, shape, blocksize=BLOCK, quant_type="nf4", dtype=packed.dtype)
        parts.append(bnb.dequantize_4bit(some[:, None], state))
    weights = parts[0] if len(parts) == 1 else torch.cat(parts)
    return weights.reshape(count, -1)[:, : rows * columns].contiguous().view(count, rows, columns)


_library = torch.library.Library("trainyard", "FRAGMENT")
_library.define("decode_nf4(Tensor packed, SymInt count, SymInt rows, SymInt columns, Tensor? needed_by) -> Tensor")
_library.impl("decode_nf4", _decode, "CompositeExplicitAutograd")
_library.impl("decode_nf4", lambda packed, count, rows, columns, _: packed.new_empty(count, rows, columns), "Meta")
