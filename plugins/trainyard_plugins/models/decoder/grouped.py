"""The products of all experts in one call."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from trainyard_plugins.base.devices import capability
from trainyard_plugins.base.dtypes import autocast_dtype

ROW_BYTES = 16  # torch's kernel wants rows of a multiple of this
FIRST_CAPABILITY = 8.0
BLACKWELL = 10.0


def skips_empty_groups(device: torch.device) -> bool:
    """There, torch's kernel may leave any gradient to an expert with no token (pytorch issues 172439 and 174314)."""
    return device.type == "cuda" and (bool(torch.version.hip) or capability(device) >= BLACKWELL)


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiplies the rows up to `ends[0]` by `weights[0]`, the next ones up to `ends[1]` by `weights[1]`, and so on."""
    if has_torch_function_unary(rows):  # lets the op lists name it, as they name F.linear
        return handle_torch_function(grouped_linear, (rows,), rows, weights, ends)
    dtype = autocast_dtype(rows)
    rows, weights = rows.to(dtype), weights.to(dtype)
    _, outputs, inputs = weights.shape
    more_outputs, more_inputs = (-width % (ROW_BYTES // dtype.itemsize) for width in (outputs, inputs))
    if more_outputs or more_inputs:
        rows, weights = F.pad(rows, (0, more_inputs)), F.pad(weights, (0, more_inputs, 0, more_outputs))
    return torch.ops.trainyard.grouped_mm(rows.contiguous(), weights.mT, ends)[:, :outputs]


def _product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    """With a matrix on the right, the groups cut the dimension that is summed over, as a weight's gradient needs."""
    if left.numel() == 0:  # no token chose an expert of this rank
        return _product_shape(left, right, ends).zero_()
    if not left.is_cuda or capability(left.device) >= FIRST_CAPABILITY:
        result = F.grouped_mm(left, right, offs=ends)
        if right.ndim == 2 and skips_empty_groups(left.device):
            result.masked_fill_((ends.diff(prepend=ends[:1] * 0) == 0)[:, None, None], 0)
        return result
    cuts = ends[:-1].tolist()
    if right.ndim == 3:
        return torch.cat([rows @ weight for rows, weight in zip(left.tensor_split(cuts), right, strict=True)])
    pairs = zip(left.tensor_split(cuts, dim=1), right.tensor_split(cuts), strict=True)
    return torch.stack([columns @ rows for columns, rows in pairs])


def _product_shape(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    groups = () if right.ndim == 3 else (len(ends),)
    return left.new_empty(*groups, left.shape[0], right.shape[-1])


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
    rows, weights, ends = ctx.saved_tensors
    gradient, product = gradient.contiguous(), torch.ops.trainyard.grouped_mm
    if not ctx.needs_input_grad[1]:
        return product(gradient, weights.mT, ends), None, None
    return product(gradient, weights.mT, ends), product(gradient.T, rows, ends).mT, None


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


# An operator of our own, as the compiler knows torch's in bf16 alone.
_library = torch.library.Library("trainyard", "FRAGMENT")
_library.define("grouped_mm(Tensor left, Tensor right, Tensor ends) -> Tensor")
_library.impl("grouped_mm", _product, "CompositeExplicitAutograd")
torch.library.register_fake("trainyard::grouped_mm", _product_shape, lib=_library)
torch.library.register_autograd("trainyard::grouped_mm", _differentiate, setup_context=_save, lib=_library)
