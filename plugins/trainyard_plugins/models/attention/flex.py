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
    q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
    attend = _attend if torch.compiler.is_compiling() else _compiled()
    return attend(q, k, v, bounds, scale, window, cap)[0].transpose(0, 1)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_attend, fullgraph=True)  # uncompiled, it would form all scores at once


def _attend(q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float, window: int | None, cap: float) -> Tensor:
    from torch.nn.attention.flex_attention import BlockMask, flex_attention  # which loads the compiler

    first = torch.ops.trainyard.first_seen(bounds, window)
    # A block of queries needs the keys from its first query's first, up to its own.
    starts = first[::BLOCK] // BLOCK
    blocks = torch.arange(len(starts), device=q.device, dtype=bounds.dtype)
    mask = BlockMask.from_kv_blocks(
        (blocks - starts + 1)[None, None],
        ((starts[:, None] + blocks) % len(blocks))[None, None],
        BLOCK_SIZE=BLOCK,
        mask_mod=lambda _row, _head, query, key: (key <= query) & (key >= first[query]),
        seq_lengths=(len(first), len(first)),
    )

    def capped(score: Tensor, _row: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
        return (score / cap).tanh() * cap

    return flex_attention(q, k, v, capped, mask, scale, enable_gqa=True)


def _first_seen(bounds: Tensor, window: int | None) -> Tensor:
    """Returns for each token the first that it attends to."""
    tokens = torch.arange(len(bounds) - 1, device=bounds.device, dtype=bounds.dtype)
    first = bounds[torch.searchsorted(bounds, tokens, right=True) - 1]
    return first if window is None else first.maximum(tokens - window + 1)


# An operator, as the kernel's mask can read only a tensor that the compiler does not lay out itself.
_library = torch.library.Library("trainyard", "FRAGMENT")
_library.define("first_seen(Tensor bounds, SymInt? window) -> Tensor")
_library.impl("first_seen", _first_seen, "CompositeExplicitAutograd")
_library.impl("first_seen", lambda bounds, _: bounds.new_empty(bounds.shape[0] - 1), "Meta")
