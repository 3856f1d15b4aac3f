"""Frozen linear layers in 4 bits: bitsandbytes' NF4 with double quantisation, as in QLoRA.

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
from trainyard_plugins.models.converters.lora import is_linear, layer_widths
from trainyard_plugins.models.hf.anatomy import towers

try:
    from bitsandbytes import functional as bnb
except ImportError as error:
    raise Refused(f"model.quantize needs bitsandbytes. Run: {install_command('qlora')}") from error

BLOCK, SCALE_BLOCK = 64, 256  # weights that share a scale, and scales that share one
TABLE = 256  # the values that a scale's byte stands for
ALIGNMENT = 16  # bytes


def with_nf4(blueprint: Blueprint, plan: Plan) -> Blueprint:
    """Comes after the adapters, as PEFT takes only layers that it knows."""
    assert blueprint.model is not None
    encoders = {}
    for name, layer in linear_layers(blueprint.model).items():
        if not layer.weight.requires_grad:
            quantized = Nf4Linear(layer)
            blueprint.model.set_submodule(name, quantized)
            encoders[quantized.packed] = quantized.encode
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
        matrix = (weight.T if self.is_transposed else weight).float().contiguous()
        codes, state = bnb.quantize_4bit(matrix, blocksize=BLOCK, compress_statistics=True, quant_type="nf4")
        floats = torch.cat([state.offset.view(1), state.state2.code, state.state2.absmax])
        packed = torch.cat([floats.view(torch.uint8), codes.flatten(), state.absmax])
        return F.pad(packed, (0, -len(packed) % ALIGNMENT)).view(dtype)

    def decode(self, packed: Tensor, needed_by: Tensor | None = None) -> Tensor:
        """Returns a row for each output, in the format that `packed` is labelled with.

        With the tensor that it is for, the compiler cannot keep forward's result for backward, or decode ahead.
        """
        return torch.ops.trainyard.decode_nf4(packed.detach(), self.out_features, self.in_features, needed_by)

    def forward(self, x: Tensor) -> Tensor:
        result = _Product.apply(x, self.packed, self)
        return result if self.bias is None else result + self.bias.to(result.dtype)


class _Product(torch.autograd.Function):
    """Backward decodes the weight again, so that only one layer's exists at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, layer: Nf4Linear) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.layer = layer
        return F.linear(x, layer.decode(packed, x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient @ ctx.layer.decode(*ctx.saved_tensors, gradient).to(gradient.dtype), None, None


def _decode(packed: Tensor, rows: int, columns: int, _needed_by: Tensor | None) -> Tensor:
    blocks = math.ceil(rows * columns / BLOCK)
    sizes = [4 * (1 + TABLE + math.ceil(blocks / SCALE_BLOCK)), math.ceil(rows * columns / 2), blocks]
    head, codes, scales = packed.view(torch.uint8)[: sum(sizes)].split(sizes)
    floats = head.clone().view(torch.float32)  # a copy is aligned, wherever ZeRO has put the parameter
    offset, table, maxima = floats[0], floats[1 : 1 + TABLE], floats[1 + TABLE :]
    of_scales = bnb.QuantState(maxima, code=table, blocksize=SCALE_BLOCK, dtype=torch.float32)
    absmax = bnb.dequantize_blockwise(scales, of_scales) + offset
    state = bnb.QuantState(absmax, torch.Size((rows, columns)), blocksize=BLOCK, quant_type="nf4", dtype=packed.dtype)
    return bnb.dequantize_4bit(codes[:, None], state)


_library = torch.library.Library("trainyard", "FRAGMENT")
_library.define("decode_nf4(Tensor packed, SymInt rows, SymInt columns, Tensor? needed_by) -> Tensor")
_library.impl("decode_nf4", _decode, "CompositeExplicitAutograd")
_library.impl("decode_nf4", lambda packed, rows, columns, _: packed.new_empty(rows, columns), "Meta")
