"""Matrix products, by the fastest library for the device."""

import torch
from torch import Tensor

FEWEST_MULTIPLICATIONS = 1 << 23  # below it, a call to oneDNN costs more than it saves
_CPU = torch.cpu.get_capabilities()
# torch multiplies fp32 with MKL, which leaves the AVX-512 of AMD's processors unused. oneDNN does not.
_MKL_IS_SLOW = torch.backends.mkldnn.is_available() and bool(_CPU.get("avx512_f")) and "AMD" in _CPU.get("cpu_name", "")


def prefers_onednn(device: torch.device, dtype: torch.dtype) -> bool:
    return _MKL_IS_SLOW and device == torch.device("cpu") and dtype == torch.float32


def _takes_onednn(left: Tensor, right: Tensor) -> bool:
    return left.numel() * right.shape[1] >= FEWEST_MULTIPLICATIONS and prefers_onednn(left.device, left.dtype)


def multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiplies two matrices, outside autograd."""
    if _takes_onednn(left, right):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, bias, "none", [], "")
    return left.mm(right) if bias is None else bias.addmm(left, right)


def add_product(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Adds in place, if there is a total so far."""
    if total is None:
        return multiply(left, right)
    return total.add_(multiply(left, right)) if _takes_onednn(left, right) else total.addmm_(left, right)
