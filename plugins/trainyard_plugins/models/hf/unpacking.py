"""Gives each packed document a row of its own, for a model that cannot be told where documents end.

The rows are padded on the right, which a causal model does not see.
"""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trainyard_plugins.models.attention import Documents

PADDING = -1


def unpack(documents: Documents, needed: Tensor, shortest: float = 0.0, one_by_one: bool = False) -> list[Tensor]:
    """Returns the rows of each pass, as the places of their tokens in the flattened batch.

    A pass has documents of like length, down to `shortest` times its longest. It is no larger than the packed batch.
    A document with no `needed` token is left out.
    """
    is_needed = needed.flatten()
    places = torch.arange(len(is_needed)).split(documents.lengths())
    waiting = sorted((document for document in places if is_needed[document].any()), key=len, reverse=True)
    passes = []
    while waiting:
        rows = 1 if one_by_one else len(is_needed) // len(waiting[0])
        rows = sum(len(document) >= shortest * len(waiting[0]) for document in waiting[:rows])
        passes.append(pad_sequence(waiting[:rows], batch_first=True, padding_value=PADDING))
        del waiting[:rows]
    return passes


def padding_of(positions: Tensor, needed: Tensor) -> Tensor:
    """Marks the padding of packed rows: a row's last document, if no token of it is needed."""
    in_last = torch.arange(positions.shape[1]).flip(0) <= positions[:, -1:]
    return in_last & ~(needed & in_last).any(1, keepdim=True)


def idle_pass() -> Tensor:
    """Returns a pass that runs every layer, and adds nothing to the loss."""
    return torch.full((1, 2), PADDING)
