"""Attention under a mask that a family brings, as where an image's tokens all see each other."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from trainyard_plugins.base.dtypes import autocast_dtype
from trainyard_plugins.models.attention.documents import Documents


class OwnMask:
    """For one row. Each document gets its own part of the mask, which all layers of a kind share."""

    def __init__(self, sees: Callable[[Tensor, Tensor], Tensor]) -> None:
        """`sees` takes a column of queries' places and a row of keys'."""
        self.sees, self._masks = sees, list[Tensor]()

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, documents: Documents, scale: float | None, dropout: float
    ) -> Tensor:
        """Tensors have the shape [1, heads, tokens, head_dim]."""
        lengths, dtype = documents.lengths(), autocast_dtype(v)
        if not self._masks:
            places = torch.arange(sum(lengths), device=q.device).split(lengths)
            self._masks = [self.sees(own[:, None], own).expand(len(own), len(own)) for own in places]
        # With a mask, CUDA's fused kernel wants a key for each head.
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for part in (k, v))
        parts = zip(*(part.to(dtype).split(lengths, dim=2) for part in (q, k, v)), self._masks, strict=True)
        attend = partial(F.scaled_dot_product_attention, dropout_p=dropout, scale=scale)
        return torch.cat([attend(*part) for part in parts], dim=2)
