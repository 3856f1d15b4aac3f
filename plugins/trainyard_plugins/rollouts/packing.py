"""Packs completions into rows. Those of one prompt follow it as branches, so that it is computed once."""

import heapq
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from trainyard_plugins.base.batch import IGNORED, Batch
from trainyard_plugins.base.mesh import Axis
from trainyard_plugins.rollouts.groups import Group

# Attention still sees a shared prompt before each branch, and keeps about this share of a token's activations for it.
REPEATED_SHARE = 0.25
Values = Callable[[Group, int], dict[str, float | list[float]]]  # of a completion: one for all its tokens, or for each


class Piece(NamedTuple):
    group: Group
    members: list[int]  # of its completions
    cost: float  # in tokens


def own_rows(groups: Sequence[Group], most_tokens: int, shares_prompts: bool, ranks: Axis) -> list[list[Piece]]:
    """Deals all ranks equally many rows of like length, and returns this rank's. A row may be empty."""
    pieces = [piece for group in groups for piece in _pieces(group, most_tokens, shares_prompts)]
    pieces.sort(key=lambda piece: -piece.cost)
    count = max(1, -int(-sum(piece.cost for piece in pieces) // (most_tokens * ranks.size))) * ranks.size
    while (rows := _dealt(pieces, count, most_tokens)) is None:
        count += ranks.size * (1 + count // (16 * ranks.size))
    return rows[ranks.rank :: ranks.size]


def _pieces(group: Group, most_tokens: int, shares_prompts: bool) -> list[Piece]:
    shared, pieces = len(group.prompt) - 1, list[Piece]()
    for member, tokens in enumerate(group.completions):
        with_it = pieces[-1].cost + REPEATED_SHARE * shared + len(tokens) if pieces else 0
        if shares_prompts and shared and 0 < with_it <= most_tokens:
            pieces[-1] = Piece(group, [*pieces[-1].members, member], with_it)
        else:
            pieces.append(Piece(group, [member], shared + len(tokens)))
    return pieces


def _dealt(pieces: Sequence[Piece], count: int, most_tokens: int) -> list[list[Piece]] | None:
    """Each piece goes to the emptiest row. Returns None if they do not fit."""
    rows, loads = [list[Piece]() for _ in range(count)], [(0.0, row) for row in range(count)]
    for piece in pieces:
        load, row = loads[0]
        if load and load + piece.cost > most_tokens:
            return None
        rows[row].append(piece)
        heapq.heapreplace(loads, (load + piece.cost, row))
    return [rows[row] for _, row in sorted(loads, reverse=True)]


def row_batch(row: Sequence[Piece], values: Values, names: Sequence[str]) -> Batch:
    """The prompt's last token predicts a completion's first, so each branch begins with it.

    `answers` numbers the completions, and `values` gives the fields of `names`, which are 0 where nothing counts.
    """
    inputs, positions, labels, answers, branches = (list[int]() for _ in range(5))
    fields: dict[str, list[float]] = {name: [] for name in names}
    answer = 0
    for group, members, _ in row:
        shared = len(group.prompt) - 1
        inputs += group.prompt[:-1]
        positions += range(shared)
        labels += [IGNORED] * shared
        for member in members:
            tokens, own = group.completions[member], values(group, member)
            if member != members[0]:
                branches.append(len(inputs))
            inputs += [group.prompt[-1], *tokens[:-1]]
            positions += range(shared, shared + len(tokens))
            labels += tokens
            answers += [answer] * len(tokens)
            answer += 1
            for name, field in fields.items():
                field += value if isinstance(value := own[name], list) else [value] * len(tokens)
    if not row:  # other ranks need this one to run
        inputs, positions, labels = [0, 0], [0, 1], [IGNORED, IGNORED]
    batch = {"input_ids": torch.tensor([inputs]), "position_ids": torch.tensor([positions])}
    batch["labels"] = torch.tensor([labels])
    counts = batch["labels"] != IGNORED
    batch["answers"] = torch.zeros_like(batch["labels"]).masked_scatter(counts, torch.tensor(answers, dtype=torch.long))
    if branches:
        batch["branches"] = torch.zeros_like(counts).index_fill(1, torch.tensor(branches), True)
    for name, field in fields.items():
        batch[name] = torch.zeros(counts.shape).masked_scatter(counts, torch.tensor(field, dtype=torch.float32))
    return batch
