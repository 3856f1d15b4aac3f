"""Brings the pieces of each matrix together on one rank, and takes that rank's result back to all who hold them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from trainyard.plan.groups import ROUND_ELEMENTS
from trainyard_plugins.base.clock import communicating
from trainyard_plugins.base.mesh import Axis, Mesh
from trainyard_plugins.state.slices import OwnedSlice
from trainyard_plugins.step.matrix_owners import Matrix, Turn, assign_turns
from trainyard_plugins.step.matrix_pieces import Layout, Piece, Rectangle, length_of, list_pieces

Message = tuple[Tensor, int]  # with the other rank
WORTH_STAYING = 8  # a rank that holds less than one in this many elements of a matrix is not preferred as its owner


@dataclass(frozen=True)
class Holder:
    """A piece, as the owner of its matrix knows it."""

    rank: int
    layout: Layout
    is_source: bool  # of several copies, one is read and all get the result


@dataclass
class Round:
    """Two ranks list what passes between them in the same order, that of the matrices."""

    owned: dict[Matrix, list[Holder]] = field(default_factory=dict)
    lent: list[tuple[Piece, Turn]] = field(default_factory=list)  # this rank's pieces of others' matrices


class MatrixExchange:
    """The constructor and `transform` are collectives."""

    def __init__(self, slices: Sequence[OwnedSlice], mesh: Mesh, device: torch.device) -> None:
        """`device` is that of the masters. Under offload the pieces travel between hosts, and the work is a GPU's."""
        self.device, self.work_device = device, mesh.device
        self.peers = mesh.world if device == mesh.device else mesh.host_world
        self.pieces = {piece.matrix: piece for piece in list_pieces(slices)}
        of_ranks = mesh.host_world.gather({tuple(matrix): size for matrix, size in self._holdings().items()})
        holdings = [{Matrix(*matrix): size for matrix, size in held.items()} for held in of_ranks]
        self.turns = assign_turns(holdings, ROUND_ELEMENTS)
        self.rounds = [Round() for _ in range(1 + max((turn.round for turn in self.turns.values()), default=-1))]
        for matrix, holders in self._meet_holders().items():
            self.rounds[self.turns[matrix].round].owned[matrix] = holders
        for matrix, piece in self.pieces.items():
            turn = self.turns[matrix]
            if turn.owner != self.peers.rank:
                self.rounds[turn.round].lent.append((piece, turn))

    def _holdings(self) -> dict[Matrix, int]:
        """Lists large pieces, and first ones so that no matrix is missed. All would be too many on a large cluster."""
        held = {}
        for matrix, piece in self.pieces.items():
            elements = length_of(piece.layout)
            if elements * WORTH_STAYING >= matrix.size or any(part.row == part.column == 0 for part in piece.layout):
                held[matrix] = elements
        return held

    def _meet_holders(self) -> dict[Matrix, list[Holder]]:
        """Tells each owner of this rank's pieces, and returns who holds this rank's matrices."""
        matrices = sorted(self.turns)
        numbers = {matrix: number for number, matrix in enumerate(matrices)}
        outgoing: list[list[int]] = [[] for _ in range(self.peers.size)]
        for matrix, piece in self.pieces.items():
            turn = self.turns[matrix]
            for rectangle in piece.layout:
                outgoing[turn.owner] += [numbers[matrix], self._is_source(piece, turn), *rectangle]
        width = 2 + len(Rectangle._fields)
        layouts = defaultdict(list)
        for rank, values in enumerate(_swap_numbers(outgoing, self.peers, self.device)):
            for at in range(0, len(values), width):
                number, is_source, *geometry = values[at : at + width]
                layouts[number, rank, bool(is_source)].append(Rectangle(*geometry))
        holders = defaultdict(list)
        for (number, rank, is_read), layout in sorted(layouts.items()):
            holders[matrices[number]].append(Holder(rank, tuple(layout), is_read))
        return holders

    def _is_source(self, piece: Piece, turn: Turn) -> bool:
        return turn.owner == self.peers.rank if turn.is_at_hand else piece.is_chosen_copy

    def transform(self, flats: Sequence[Tensor], function: Callable[[Tensor], Tensor]) -> None:
        """Replaces the bf16 `flats`, one for each slice, by their parts of what `function` makes of whole matrices.

        `function` takes a stack of matrices of one shape. Only an owner needs more memory, and for one round.
        """
        for one_round in self.rounds:
            self._run_round(one_round, flats, function)

    def _run_round(self, one_round: Round, flats: Sequence[Tensor], function: Callable[[Tensor], Tensor]) -> None:
        lent = [(piece.of(flats), turn.owner) for piece, turn in one_round.lent]
        is_read = [self._is_source(piece, turn) for piece, turn in one_round.lent]
        runs, arriving, leaving = {}, [], []
        for matrix, holders in one_round.owned.items():
            runs[matrix] = self._runs(matrix, holders, flats)
            for holder in holders:
                if holder.rank != self.peers.rank:
                    leaving.append((runs[matrix][holder.layout], holder.rank))
                    if holder.is_source:
                        arriving.append(leaving[-1])
        self._pass([message for message, read in zip(lent, is_read, strict=True) if read], arriving)

        by_shape = defaultdict(list)
        for matrix in one_round.owned:
            by_shape[matrix.rows, matrix.columns].append(matrix)
        for alike in by_shape.values():
            self._transform_stack({matrix: one_round.owned[matrix] for matrix in alike}, runs, function)
        self._pass(leaving, lent)

    def _runs(self, matrix: Matrix, holders: Iterable[Holder], flats: Sequence[Tensor]) -> dict[Layout, Tensor]:
        """Returns memory for each piece of a matrix. Copies of a piece share theirs, and this rank's stays in place."""
        piece = self.pieces.get(matrix)
        runs = {piece.layout: piece.of(flats)} if piece else {}
        for holder in holders:
            if holder.layout not in runs:
                runs[holder.layout] = torch.empty(length_of(holder.layout), dtype=torch.bfloat16, device=self.device)
        return runs

    def _transform_stack(
        self,
        alike: Mapping[Matrix, Sequence[Holder]],
        runs: Mapping[Matrix, Mapping[Layout, Tensor]],
        function: Callable[[Tensor], Tensor],
    ) -> None:
        first = next(iter(alike))
        stack = torch.empty(len(alike), first.rows, first.columns, dtype=torch.bfloat16, device=self.device)
        for whole, (matrix, holders) in zip(stack, alike.items(), strict=True):
            for holder in holders:
                if holder.is_source:
                    for rectangle in holder.layout:
                        rectangle.in_matrix(whole).copy_(rectangle.in_run(runs[matrix][holder.layout]))
        stack = function(stack.to(self.work_device)).to(self.device)
        for whole, matrix in zip(stack, alike, strict=True):
            for layout, run in runs[matrix].items():
                for rectangle in layout:
                    rectangle.in_run(run).copy_(rectangle.in_matrix(whole))

    def _pass(self, sent: Iterable[Message], received: Iterable[Message]) -> None:
        group = self.peers.group
        messages = [dist.P2POp(dist.irecv, tensor, group=group, group_peer=rank) for tensor, rank in received]
        messages += [dist.P2POp(dist.isend, tensor, group=group, group_peer=rank) for tensor, rank in sent]
        if messages:
            for work in dist.batch_isend_irecv(messages):
                with communicating():
                    work.wait()  # under NCCL it is the stream that waits


def _swap_numbers(outgoing: list[list[int]], peers: Axis, device: torch.device) -> list[list[int]]:
    """Sends each rank its list, and returns the list that each has sent."""
    if peers.size == 1:
        return outgoing
    sent = list(map(len, outgoing))
    counts = torch.empty(peers.size, dtype=torch.int64, device=device)
    dist.all_to_all_single(counts, torch.tensor(sent, device=device), group=peers.group)
    received = counts.tolist()
    numbers = torch.tensor([number for part in outgoing for number in part], dtype=torch.int64, device=device)
    incoming = numbers.new_empty(sum(received))
    dist.all_to_all_single(incoming, numbers, received, sent, group=peers.group)
    return [part.tolist() for part in incoming.cpu().split(received)]
