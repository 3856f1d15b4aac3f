"""bitsandbytes' two roundings of a stack of matrices: NF4 with double quantisation, and 8 bits with a scale a row."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from trainyard.errors import Refused
from trainyard.versions import install_command

try:
    from bitsandbytes import functional as bnb
except ImportError as error:
    raise Refused(f"model.quantize needs bitsandbytes. Run: {install_command('qlora')}") from error

BLOCK, SCALE_BLOCK = 64, 256  # weights that share a scale, and scales that share one
TABLE = 256  # the values that a scale's byte stands for
INT8_MOST = 127
ALIGNMENT = 16  # bytes
MOST_WEIGHTS = 1 << 30  # in one call: bitsandbytes counts them in 32 bits


def encode(kind: str, matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns bytes that are labelled as `dtype`."""
    packed = (_encode_nf4 if kind == "nf4" else _encode_int8)(matrices)
    return F.pad(packed, (0, -len(packed) % ALIGNMENT)).view(dtype)


def decode(kind: str, packed: Tensor, count: int, rows: int, columns: int, needed_by: Tensor | None) -> Tensor:
    return torch.ops.trainyard.decode(packed, kind, count, rows, columns, needed_by)


def _encode_int8(matrices: Tensor) -> Tensor:
    """bitsandbytes rounds from fp16."""
    codes, scales, _ = bnb.int8_vectorwise_quant(matrices.flatten(0, 1).half().contiguous())
    return torch.cat([scales.float().view(torch.uint8), codes.flatten().view(torch.uint8)])


def _decode_int8(packed: Tensor, count: int, rows: int, columns: int) -> Tensor:
    sizes = [4 * count * rows, count * rows * columns]
    scales, codes = packed.view(torch.uint8)[: sum(sizes)].split(sizes)
    factors = scales.clone().view(torch.float32).view(count, rows, 1) / INT8_MOST
    return torch.mul(
        codes.view(torch.int8).view(count, rows, columns), factors, out=packed.new_empty(count, rows, columns)
    )


def _encode_nf4(matrices: Tensor) -> Tensor:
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
    return torch.cat([*codes, *scales, torch.cat(floats).view(torch.uint8)])


def _decode_nf4(packed: Tensor, count: int, rows: int, columns: int) -> Tensor:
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


def _decode(packed: Tensor, kind: str, count: int, rows: int, columns: int, _needed_by: Tensor | None) -> Tensor:
    return (_decode_nf4 if kind == "nf4" else _decode_int8)(packed, count, rows, columns)


_library = torch.library.Library("trainyard", "FRAGMENT")
_library.define(
    "decode(Tensor packed, str kind, SymInt count, SymInt rows, SymInt columns, Tensor? needed_by) -> Tensor"
)
_library.impl("decode", _decode, "CompositeExplicitAutograd")
_library.impl("decode", lambda packed, _, count, rows, columns, __: packed.new_empty(count, rows, columns), "Meta")
