"""Finds the rank that the others wait for, from the notes that each leaves when the run has stopped moving."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from trainyard.runs.arrivals import arrival_of, current_start
from trainyard.runs.folder import RunFolder
from trainyard.storage import read_json_if_intact, write_json
from trainyard.units import format_some

MOST_NAMED = 4


@dataclass(frozen=True, kw_only=True)
class HangNote:
    rank: int
    ranks: int
    ranks_per_node: int
    host: str
    doing: str
    where: str  # the innermost call of the main thread
    is_communicating: bool  # as far as its stack shows
    collectives: dict[str, int]  # how many it has begun, in each of its groups


def notes_folder(folder: RunFolder) -> Path:
    """It exists once any rank has run out of time, which asks the others for their notes."""
    return folder.logs / "hang"


def write_note(folder: RunFolder, note: HangNote) -> None:
    notes_folder(folder).mkdir(exist_ok=True)
    write_json(notes_folder(folder) / f"rank-{note.rank}.json", asdict(note))


def clear_notes(folder: RunFolder) -> None:
    shutil.rmtree(notes_folder(folder), ignore_errors=True)


def describe_hang(folder: RunFolder) -> str | None:
    """Returns None if no rank has noted a hang."""
    stored = filter(None, map(read_json_if_intact, notes_folder(folder).glob("rank-*.json")))
    notes = {note["rank"]: HangNote(**note) for note in stored}
    if not notes:
        return None
    any_note = next(iter(notes.values()))
    silent = [rank for rank in range(any_note.ranks) if rank not in notes]
    stuck = silent or sorted(rank for rank, note in notes.items() if not _waits(note, notes))
    if not stuck:
        verdict, stuck = "Every rank waits for another, so they have taken different paths", sorted(notes)
    elif len(stuck) < any_note.ranks:
        verdict = f"The others wait for {'rank' if len(stuck) == 1 else 'ranks'} {format_some(stuck)}"
    else:
        verdict = "No rank waits for another"
    lines = [f"The run made no progress within cluster.hang_timeout_seconds. {verdict}."]
    lines += [f"  {_state_of(rank, notes, folder)}" for rank in stuck[:MOST_NAMED]]
    return "\n".join([*lines, f"  Each rank's stacks are at the end of its log, such as {folder.rank_log(stuck[0])}"])


def _waits(note: HangNote, notes: dict[int, HangNote]) -> bool:
    """On a GPU a rank waits inside whatever next needs a result, so there its count of collectives tells."""
    return note.is_communicating or any(
        other.collectives.get(group, count) < count
        for group, count in note.collectives.items()
        for other in notes.values()
    )


def _state_of(rank: int, notes: dict[int, HangNote], folder: RunFolder) -> str:
    node = rank // next(iter(notes.values())).ranks_per_node
    if rank in notes:
        note = notes[rank]
        return f"Rank {rank}, on node {node} ({note.host}), was {note.doing}, in {note.where}"
    neighbours = [note.host for note in notes.values() if note.rank // note.ranks_per_node == node]
    arrival = arrival_of(folder, current_start(folder) or "", node)
    host = neighbours[0] if neighbours else arrival.host if arrival else "its name is not known"
    return f"Rank {rank}, on node {node} ({host}), gave no answer: it is frozen or cut off, or is inside a long C call."
