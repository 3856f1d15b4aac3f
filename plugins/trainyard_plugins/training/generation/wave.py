"""Completions that are sampled together, and how each draws its next token."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from trainyard_plugins.base.batch import send
from trainyard_plugins.base.generation import Completion, Decoding, Request


class Wave:
    """Each completion is a row, with random numbers of its own. They come from the host, so no device shows in them."""

    def __init__(self, requests: Sequence[Request], decoding: Decoding) -> None:
        self.requests, self.decoding = requests, decoding
        self.of_row = [request for request in requests for _ in request.seeds]
        # numpy promises that RandomState's stream never changes.
        self.random = [np.random.RandomState(divmod(seed, 1 << 32)) for request in requests for seed in request.seeds]
        self.completions = [Completion([], []) for _ in self.of_row]

    def goes_on(self, row: int) -> bool:
        tokens = self.completions[row].tokens
        return len(tokens) < self.of_row[row].max_tokens and not (tokens and tokens[-1] in self.decoding.stops)

    def draw(self, logits: Tensor, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Returns a token for each row, and its log-probability.

        Gumbel noise picks a block of the vocabulary, and then a token in it. That takes few random numbers, and
        rounding changes the result only in a near tie. With a cumulative sum it would move every rare token.
        """
        logits, temperature = logits[:, : self.decoding.vocab].float(), self.decoding.temperature
        if not temperature:
            return logits.argmax(1), logits.new_zeros(len(rows))
        vocab = logits.shape[1]
        side = math.isqrt(vocab - 1) + 1
        blocks = F.pad(logits, (0, side * side - vocab), value=-torch.inf).div_(temperature).view(-1, side, side)
        drawn = np.stack([self.random[row].gumbel(size=(2, side)) for row in rows], dtype=np.float32)
        noise, masses = send(torch.from_numpy(drawn), logits.device), blocks.logsumexp(2)
        block = (masses + noise[:, 0]).argmax(1)
        inside = blocks[torch.arange(len(rows), device=logits.device), block]
        place = (inside + noise[:, 1]).argmax(1)
        log_probs = inside.gather(1, place[:, None])[:, 0] - masses.logsumexp(1)
        return (block * side + place).clamp(max=vocab - 1), log_probs  # only logits that are NaN lead beyond

    def add(self, rows: Sequence[int], tokens: Tensor, log_probs: Tensor) -> None:
        for row, token, log_prob in zip(rows, tokens.tolist(), log_probs.tolist(), strict=True):
            self.completions[row].tokens.append(token)
            self.completions[row].log_probs.append(log_prob)
