"""Flash attention over variable lengths: one launch for all documents, in half precision from Ampere on.

These are the two ops behind torch's `varlen_attn`, which has no dropout and, in torch 2.11, no shared KV heads.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import attention

from trainyard_plugins.models.attention.kernel import Gradients, Inputs, Result


class Flash:
    def __init__(self, version: str | None = None) -> None:
        """`version` is torch's name for a later one, which it puts behind the same ops. Those have no dropout."""
        self.version = version

    def activate(self) -> None:
        if attention.current_flash_attention_impl() == self.version:
            return
        if self.version:
            attention.activate_flash_attention_impl(self.version)
        else:
            attention.restore_flash_attention_impl()

    def forward(self, inputs: Inputs) -> Result:
        self.activate()
        out, lse, rng_state, _, _ = torch.ops.aten._flash_attention_forward(
            inputs.q, inputs.k, inputs.v, **_arguments(inputs), **_window(inputs), return_debug_mask=False
        )
        return Result(out, lse.T, None if self.version else rng_state)

    def backward(self, inputs: Inputs, result: Result, gradient: Tensor) -> Gradients:
        self.activate()
        return torch.ops.aten._flash_attention_backward(
            gradient,
            inputs.q,
            inputs.k,
            inputs.v,
            result.out,
            result.lse.T.contiguous(),
            **_arguments(inputs),
            **_window(inputs),
            rng_state=result.rng_state,
            unused=torch.empty(0, device=gradient.device),
        )


class Cudnn:
    """cuDNN's kernel for the same. It has no window."""

    FEWEST_TOKENS = 129  # of the longest document, before cuDNN 9.24

    def forward(self, inputs: Inputs) -> Result:
        out, lse, *_ = torch.ops.aten._cudnn_attention_forward(
            inputs.q, inputs.k, inputs.v, None, **_arguments(inputs), compute_log_sumexp=True
        )
        return Result(out, lse.T)

    def backward(self, inputs: Inputs, result: Result, gradient: Tensor) -> Gradients:
        tensors = (inputs.q, inputs.k, inputs.v, result.out, result.lse.T.contiguous())
        no_seed = torch.zeros(2, dtype=torch.uint64, device=gradient.device)
        return torch.ops.aten._cudnn_attention_backward(
            gradient, *tensors, no_seed, no_seed, None, **_arguments(inputs)
        )


def _window(inputs: Inputs) -> dict[str, int]:
    return {"window_size_left": -1 if inputs.window is None else inputs.window - 1, "window_size_right": 0}


def _arguments(inputs: Inputs) -> dict[str, Any]:
    lengths = inputs.documents.lengths()
    bounds = inputs.documents.device_bounds[: len(lengths) + 1]
    return {
        "cum_seq_q": bounds,
        "cum_seq_k": bounds,
        "max_q": max(lengths),
        "max_k": max(lengths),
        "dropout_p": inputs.dropout,
        "is_causal": True,
        "scale": inputs.scale,
    }
