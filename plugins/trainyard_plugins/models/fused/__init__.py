"""The work between a block's large products, in fewer passes over memory than autograd would make."""

import torch
from torch import Tensor


def stays_plain(x: Tensor) -> bool:
    """A compiled block fuses torch's own ops by itself, and autocast and the op lists go by those."""
    return torch.compiler.is_compiling() or torch.is_autocast_enabled("cuda" if x.device.type == "cuda" else "cpu")
