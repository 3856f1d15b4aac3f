"""The forward passes that complete a wave, each a batch with the places whose logits the rows draw from."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from trainyard_plugins.base.batch import IGNORED, Batch, CachedBatch
from trainyard_plugins.models.attention.cache import KeyValueCache
from trainyard_plugins.training.generation.wave import Wave


class Pass(NamedTuple):
    batch: Batch
    places: Sequence[int]  # in the flattened batch
    rows: Sequence[int]  # of the wave


def packed(documents: Sequence[Sequence[int]]) -> Batch:
    tokens = torch.tensor([[token for document in documents for token in document]])
    positions = torch.cat([torch.arange(len(document)) for document in documents])[None]
    return _fields(tokens, positions)


def _fields(tokens: torch.Tensor, positions: torch.Tensor) -> Batch:
    return {"input_ids": tokens, "position_ids": positions, "labels": torch.zeros_like(tokens)}


def with_cache(wave: Wave, most_tokens: int, device: torch.device) -> Iterator[Pass]:
    """Each prompt is computed once, packed with others. Its completions then take a pass for each token."""
    new_tokens = max(request.max_tokens for request in wave.requests)
    cache = KeyValueCache([len(request.prompt) for request in wave.of_row], new_tokens, device)
    waiting, rows = list(wave.requests), range(0)
    while waiting:
        ends = accumulate(len(request.prompt) for request in waiting)
        count = max(1, sum(end <= most_tokens for end in ends))
        some, waiting = waiting[:count], waiting[count:]
        bounds = [0, *accumulate(len(request.prompt) for request in some)]
        numbers = [number for number, request in enumerate(some) for _ in request.seeds]
        rows = range(rows.stop, rows.stop + len(numbers))
        cache.begin_prompts(rows, [bounds[number] for number in numbers])
        batch = CachedBatch(packed([request.prompt for request in some]), cache)
        yield Pass(batch, [bounds[number + 1] - 1 for number in numbers], rows)
    live = list(range(len(wave.of_row)))
    while kept := _closing_gaps([wave.goes_on(row) for row in live]):
        live = [live[place] for place in kept]
        cache.keep_rows(kept)
        cache.begin_token()
        tokens = torch.tensor([wave.completions[row].tokens[-1:] for row in live])
        yield Pass(CachedBatch(_fields(tokens, cache.end - 1 - cache.firsts[:, None]), cache), range(len(live)), live)


def _closing_gaps(goes_on: Sequence[bool]) -> list[int]:
    """Returns the places that go on. The last ones take those that have ended, so that few move."""
    count = sum(goes_on)
    movers = (place for place in range(count, len(goes_on)) if goes_on[place])
    return [place if goes_on[place] else next(movers) for place in range(count)]


def without_cache(wave: Wave, unit: int, widest: int) -> Iterator[Pass]:
    """For a layout that splits sequences: each token takes a pass over all before it, of a multiple of `unit`."""
    for row, request in enumerate(wave.of_row):
        width = min(-(-(len(request.prompt) + request.max_tokens) // unit) * unit, widest)
        while wave.goes_on(row):
            tokens = request.prompt + wave.completions[row].tokens
            batch = packed([tokens, [0] * (width - len(tokens))])
            batch["labels"][0, len(tokens) :] = IGNORED
            yield Pass(batch, [len(tokens) - 1], [row])
