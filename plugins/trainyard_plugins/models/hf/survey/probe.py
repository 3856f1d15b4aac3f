"""Finds the fastest route on which a model computes, for a document in a batch, what it computes for it alone."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from trainyard.errors import Refused
from trainyard.plan.survey import EAGER, PACKED, PACKED_ROUTES, PADDED
from trainyard_plugins.base.batch import IGNORED, Batch, DeviceBatch
from trainyard_plugins.models.hf.attention import masks_checked
from trainyard_plugins.models.hf.networks import network_for, output_vocabulary
from trainyard_plugins.objectives.criterion import Criterion
from trainyard_plugins.objectives.next_token import NextToken
from trainyard_plugins.objectives.objective import Prediction

DOCUMENT, NEIGHBOUR = 12, 19  # tokens
LONGEST_NEIGHBOUR = 256
FIRST_TOKEN, TOKENS = 16, 128  # special tokens lie at the ends of a vocabulary
# Of the spread of the logits. Rounding in fp32 stays near a hundredth of this.
TOLERANCE = 1e-3
LARGE_LOGIT = 100.0


class LogProbs(NextToken):
    def loss_sum(self, prediction: Prediction, batch: Batch, loss_weight: float) -> Tensor:
        return prediction.log_probs(batch["labels"])


@contextmanager
def quietly() -> Iterator[None]:
    """Hides what transformers says of routes that are only being tried."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)


class Probe:
    """`build(**options)` gives a new model with its weights on `device`. The options are those of `from_config`."""

    def __init__(self, build: Callable[..., Any], seq_len: int, device: torch.device) -> None:
        self.build, self.seq_len, self.device = build, seq_len, device
        self.plain = build(attn_implementation="eager").eval()
        vocab = self.plain.config.get_text_config().vocab_size
        first = FIRST_TOKEN if vocab > 2 * FIRST_TOKEN else 0
        size = max(seq_len, DOCUMENT + NEIGHBOUR)
        generator = torch.Generator().manual_seed(0)
        self.others = torch.randint(first, min(first + TOKENS, vocab), (size,), generator=generator)
        length = min(DOCUMENT, max(1, seq_len // 2))
        self.document, self.labels = torch.randint(first, min(first + TOKENS, vocab), (2, length), generator=generator)

    def fastest_route(self, routes: Sequence[str]) -> str:
        with quietly(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            return next(route for route in routes if route == EAGER or self._is_exact(route))

    @torch.no_grad()
    def looks_ahead(self) -> bool:
        rows = [torch.cat([self.document, others]) for others in self.others[:8].chunk(2)]
        first, second = (self._own_logits(row)[: len(self.document)] for row in rows)
        # Both rows have one shape, so a causal model even rounds alike.
        return not (first - second).abs().max() <= TOLERANCE / 100 * first.std()

    def _own_logits(self, tokens: Tensor, **inputs: Tensor) -> Tensor:
        inputs = {name: tensor[None].to(self.device) for name, tensor in {"input_ids": tokens, **inputs}.items()}
        return self.plain(**inputs, use_cache=False).logits[0]

    @cached_property
    def _reference(self) -> tuple[Tensor, bool]:
        """Returns the document's logits, and whether the output layer's result reaches them as our loss assumes."""
        head = self.plain.get_output_embeddings()
        if type(head) is not torch.nn.Linear or head.bias is not None:
            return self._own_logits(self.document), False
        # A cap on the logits shows only on large ones, so one more token gets those.
        large = torch.linspace(-LARGE_LOGIT, LARGE_LOGIT, head.out_features, device=self.device)

        def enlarge_last(_head: Any, _inputs: Any, logits: Tensor) -> None:
            logits[..., -1, :] = large

        with head.register_forward_hook(enlarge_last):
            logits = self._own_logits(torch.cat([self.document, self.others[:1]]))
        cap = output_vocabulary(self.plain).softcap
        expected = (large / cap).tanh() * cap if cap else large
        return logits[:-1], logits[-1].shape == expected.shape and torch.allclose(logits[-1], expected, atol=1e-4)

    def _agrees(self, log_probs: Tensor) -> bool:
        logits = self._reference[0]
        expected = self._of_labels(logits)
        return bool((log_probs - expected).abs().max() <= TOLERANCE * logits.std() + 1e-5)

    def _of_labels(self, logits: Tensor) -> Tensor:
        return logits.float().log_softmax(-1).gather(-1, self.labels[:, None].to(self.device))[:, 0]

    def _is_exact(self, route: str) -> bool:
        is_plain_head = self._reference[1]
        if route == PACKED and not is_plain_head:
            return False
        try:
            if route in PACKED_ROUTES:
                return self._agrees(self._packed(route))
            return self._agrees(self._unpacked(route)) and not (route == PADDED and self._depends_on_row_length())
        except (Refused, torch.OutOfMemoryError):  # these say nothing of the route
            raise
        except Exception:  # a family that cannot take a route may fail in any way
            return False

    def _run(self, model: Any, route: str, tokens: Tensor, positions: Tensor, labels: Tensor) -> Tensor:
        """Runs one row, and returns the log-probabilities of the document at its end."""
        labels[-len(self.labels) :] = self.labels
        row = {"input_ids": torch.cat([tokens, self.document]), "labels": labels}
        row["position_ids"] = torch.cat([positions, torch.arange(len(self.document))])
        batch = DeviceBatch({name: tensor[None] for name, tensor in row.items()}, self.device)
        network = network_for(route, model, Criterion(LogProbs())).eval()
        with masks_checked():
            return network(batch, None, 1.0).loss_sum[0, -len(self.labels) :]

    def _packed(self, route: str) -> Tensor:
        """The document ends a row of the run's length, in which one token has the farthest position."""
        before = self.seq_len - len(self.document)
        positions = torch.arange(before) % LONGEST_NEIGHBOUR
        positions[-1:] = self.seq_len - 1
        model = self.build()

        # Whatever reaches the document from its neighbours then shows, through weights of zero too.
        def poison_neighbours(_layer: Any, _inputs: Any, embedded: Tensor) -> None:
            embedded[:, :before] = torch.nan

        model.get_input_embeddings().register_forward_hook(poison_neighbours)
        return self._run(model, route, self.others[:before], positions, torch.full((self.seq_len,), IGNORED))

    def _unpacked(self, route: str) -> Tensor:
        """The document has a longer neighbour, and short ones that leave room for both in one pass."""
        length = min(NEIGHBOUR, self.seq_len)
        positions = torch.cat([torch.arange(length), torch.zeros(length, dtype=torch.long)])
        labels = torch.full((len(positions) + len(self.document),), IGNORED)
        labels[0] = self.labels[0]
        return self._run(self.build(), route, self.others[:length].repeat(2), positions, labels)

    def _depends_on_row_length(self) -> bool:
        """Some rotary schemes choose their frequencies by the farthest position of a pass, padding included."""
        if not getattr(self.plain.config.get_text_config(), "rope_parameters", None):
            return False
        tokens = torch.cat([self.document, self.others[:1]])
        positions = torch.cat([torch.arange(len(self.document)), torch.tensor([self.seq_len - 1])])
        logits = self._own_logits(tokens, position_ids=positions, attention_mask=torch.ones_like(tokens))
        return not self._agrees(self._of_labels(logits[:-1]))
