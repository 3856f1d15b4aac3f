"""The keys and values of completions that are being sampled together."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainyard_plugins.base.batch import send

# cuDNN would plan anew for each length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class KeyValueCache:
    """A row for each completion. All prompts end at one place, so each pass adds one column.

    A layer is known by the order in which a pass reaches it.
    """

    def __init__(self, prompt_lengths: Sequence[int], new_tokens: int, device: torch.device) -> None:
        self.device, self.end = device, max(prompt_lengths)
        self.shape = (len(prompt_lengths), self.end + new_tokens)
        self.firsts = self.end - torch.tensor(prompt_lengths)  # each row's first column
        self.layers: list[Tensor] = []  # [keys and values, rows, heads, columns, width]
        self.is_decoding, self._layer = False, 0

    def begin_prompts(self, rows: range, starts: Sequence[int]) -> None:
        """Before a pass of packed prompts. Each of `rows` has the one that begins at its token of `starts`."""
        lengths = self.end - self.firsts[rows.start : rows.stop]
        row = torch.arange(len(rows)).repeat_interleave(lengths)
        offset = torch.arange(len(row)) - (lengths.cumsum(0) - lengths)[row]
        places = (row + rows.start, self.firsts[row + rows.start] + offset, torch.tensor(starts)[row] + offset)
        self._places, self._layer = [send(part, self.device) for part in places], 0

    def keep_prompts(self, k: Tensor, v: Tensor) -> None:
        if self._layer == len(self.layers):
            self.layers.append(k.new_empty(2, self.shape[0], k.shape[2], self.shape[1], k.shape[3]))
            self.layers[-1][..., : self.end, :] = 0  # what is masked must still be a number
        rows, columns, tokens = self._places
        for store, new in zip(self._next_layer(), (k, v), strict=True):
            store[rows, :, columns] = new[0, tokens]

    def begin_token(self) -> None:
        """Before a pass of one token for each row that goes on."""
        self.is_decoding, self._layer, self.end = True, 0, self.end + 1
        self._first = int(self.firsts.min())
        self._visible = send(torch.arange(self.end) >= self.firsts[:, None, None, None], self.device)

    def keep_rows(self, rows: Sequence[int]) -> None:
        """Row n becomes what `rows[n]` was. Only those that differ are copied."""
        moves = [(to, source) for to, source in enumerate(rows) if to != source]
        self.firsts = self.firsts[list(rows)]
        if moves:
            to, source = send(torch.tensor(moves), self.device).unbind(1)
            for layer in self.layers:
                layer[:, to, :, : self.end] = layer[:, source, :, : self.end]

    def _next_layer(self) -> Tensor:
        self._layer += 1
        return self.layers[self._layer - 1]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, cap: float | None, sinks: Tensor | None
    ) -> Tensor:
        keys, values = self._next_layer()[:, : len(q)]
        keys[:, :, self.end - 1], values[:, :, self.end - 1] = k[:, 0], v[:, 0]
        seen = slice(max(self._first, self.end - (window or self.end)), self.end)
        keys, values, visible = keys[:, :, seen], values[:, :, seen], self._visible[..., seen]
        queries = q[:, 0].unflatten(1, (k.shape[2], -1))  # the heads that share keys stand in for positions
        with torch.autocast(q.device.type, enabled=False), sdpa_kernel(_BACKENDS):
            if not cap and sinks is None:
                return F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale).reshape(q.shape)
            scores = queries.float() * scale @ keys.float().mT
            scores = ((scores / cap).tanh() * cap if cap else scores).masked_fill(~visible, -torch.inf)
            mass = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                mass = mass.logaddexp(sinks.float().view(*queries.shape[1:3], 1))
            return ((scores - mass).exp().to(v.dtype) @ values).reshape(q.shape)
