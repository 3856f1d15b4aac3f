"""Runs a frozen tower's blocks on a few tiles at a time, which a CPU's caches and allocator can hold."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainyard_plugins.models.attention import Documents

PIECE_VALUES = 1 << 20  # of a block's input, for each thread
ROUNDINGS = 8  # of the result's norm


def run_in_pieces(blocks: Iterable[nn.Module]) -> None:
    verdicts: dict[type, bool] = {}
    for block in blocks:
        if not any(parameter.requires_grad for parameter in block.parameters()):
            block.forward = partial(_in_pieces, block.forward, type(block), verdicts)


def _in_pieces(forward: Callable[..., Any], kind: type, verdicts: dict[type, bool], *args: Any, **kwargs: Any) -> Any:
    # Some families hand the text side's documents on to the tower, which does not read them.
    leaves = tree_leaves((args, kwargs), is_leaf=lambda given: isinstance(given, Documents))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    # A mask or angles may go by the tile or not, so a block that is given any runs whole.
    if not (len(tensors) == 1 and args and args[0] is tensors[0] and args[0].ndim == 3) or args[0].requires_grad:
        return forward(*args, **kwargs)
    tiles = args[0]
    count = max(1, PIECE_VALUES * torch.get_num_threads() // tiles.shape[1:].numel())

    def run(some: Tensor) -> Any:
        return forward(some, *args[1:], **kwargs)

    if len(tiles) <= count:
        return run(tiles)
    if kind not in verdicts:
        verdicts[kind] = _keeps_tiles_apart(run, tiles[:2])
    if not verdicts[kind]:
        return run(tiles)
    result = torch.empty_like(tiles)
    for some, place in zip(tiles.split(count), result.split(count), strict=True):
        place.copy_(run(some))
    return result


def _keeps_tiles_apart(run: Callable[[Tensor], Any], two: Tensor) -> bool:
    """Says no for a block with dropout too, as its draws would change."""
    with torch.random.fork_rng(devices=[]):
        state, whole = torch.get_rng_state(), run(two.clone())
        if not (isinstance(whole, Tensor) and whole.shape == two.shape and whole.dtype == two.dtype):
            return False
        if not torch.equal(state, torch.get_rng_state()):
            return False
        apart = torch.cat([run(one.clone()) for one in two.split(1)])
    error, size = (apart - whole).float().norm(), whole.float().norm()
    return bool(error <= ROUNDINGS * torch.finfo(whole.dtype).eps * size)
