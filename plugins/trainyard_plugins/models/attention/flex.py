"""Attention with a soft cap on its scores, as a kernel that torch's compiler writes."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

BLOCK = 128  # tokens


def capped_attention(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float, window: int | None, cap: float
) -> Tensor:
    """Tensors have the shape [tokens, heads, head_dim], and `bounds` are the documents' on the device."""
    return (_attend if torch.compiler.is_compiling() else _compiled())(q, k, v, bounds, scale, window, cap)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_attend, fullgraph=True)  # uncompiled, it would form all scores at once


def _attend(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float, window: int | None, cap: float) -> Tensor:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention  # which loads the compiler

    tokens = torch.arange(len(q), device=q.device, dtype=bounds.dtype)
    first = bounds[torch.searchsorted(bounds, tokens, right=True) - 1]  # that each token sees
    if window is not None:
        first = first.maximum(tokens - window + 1)
    # A block of queries needs the keys from its first query's first, up to its own.
    starts = first[::BLOCK] // BLOCK
    blocks = torch.arange(len(starts), device=q.device, dtype=bounds.dtype)
    mask = BlockMask.from_kv_blocks(
        (blocks - starts + 1)[None, None],
        ((starts[:, None] + blocks) % len(blocks))[None, None],
        BLOCK_SIZE=BLOCK,
        mask_mod=lambda _row, _head, query, key: (key <= query) & (key >= first[query]),
        seq_lengths=(len(q), len(q)),
    )

    def capped(score: Tensor, _row: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
        return (score / cap).tanh() * cap

    by_head = (part.transpose(0, 1)[None] for part in (q, k, v))
    return flex_attention(*by_head, capped, mask, scale, enable_gqa=True)[0].transpose(0, 1)  # type: ignore[call-overload]
