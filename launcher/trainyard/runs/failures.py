"""Why a run ended early. Ranks and agents leave notes; the launcher picks the real cause."""

import signal
import time
from dataclasses import asdict, dataclass
from enum import IntEnum, StrEnum
from pathlib import Path

from trainyard.redaction import redact
from trainyard.runs.folder import RunFolder
from trainyard.runs.hangs import clear_notes, describe_hang
from trainyard.storage import read_json_if_intact, write_json

MAX_LOG_LINES = 12
TAIL_BYTES = 1 << 18
REPORTED = 3  # the exit code of an agent that has left a note


class Blame(IntEnum):
    """Ranks failures: the lower one is nearer to the cause."""

    RAISED = 0
    DIED = 1
    LOST_PEER = 2  # it only noticed that another rank had gone


class Cause(StrEnum):
    """Of the failures that another layout can mend."""

    MEMORY = "memory"
    COMPILER = "compiler"


@dataclass(frozen=True)
class Failure:
    blame: int
    time: float
    message: str
    exit_code: int = 1
    cause: str | None = None


def record_failure(
    folder: RunFolder, who: str, blame: Blame, message: str, exit_code: int = 1, cause: Cause | None = None
) -> None:
    failure = Failure(blame, time.time(), redact(message), exit_code, cause)
    write_json(folder.logs / f"failure-{who}.json", asdict(failure))


def clear_failures(folder: RunFolder) -> None:
    for path in folder.logs.glob("failure-*.json"):
        path.unlink(missing_ok=True)
    clear_notes(folder)


def _failures(folder: RunFolder) -> list[Failure]:
    notes = (read_json_if_intact(path) for path in folder.logs.glob("failure-*.json"))
    return [Failure(**note) for note in notes if note]


def real_failure(folder: RunFolder) -> Failure | None:
    return min(_failures(folder), key=lambda failure: (failure.blame, failure.time), default=None)


def causes_of_failure(folder: RunFolder) -> dict[str, str]:
    """Returns a message for each Cause that a rank met."""
    return {failure.cause: failure.message for failure in _failures(folder) if failure.cause}


def last_lines(log: Path, count: int = MAX_LOG_LINES) -> list[str]:
    try:
        with log.open("rb") as file:
            file.seek(max(0, file.seek(0, 2) - max(TAIL_BYTES, 1000 * count)))
            return file.read().decode(errors="replace").splitlines()[-count:]
    except OSError:
        return []


def describe_death(folder: RunFolder, rank: int, exit_code: int) -> str:
    log = folder.rank_log(rank)
    hang = describe_hang(folder)
    if hang:
        return hang
    if exit_code == 1 and _ends_with_timeout(log):
        return (
            f"Rank {rank} made no progress within cluster.hang_timeout_seconds, and could leave no note. "
            f"Its stacks are in {log}"
        )
    if exit_code == -signal.SIGKILL:
        return (
            f"Rank {rank} was killed (SIGKILL). If nobody did that, the host most likely ran out of memory: "
            f"try a smaller batch.micro_size, a higher sharding.stage, or no offload. Its log: {log}"
        )
    how = f"died of {signal.strsignal(-exit_code)}" if exit_code < 0 else f"exited with code {exit_code}"
    return "\n".join([f"Rank {rank} {how}. The end of {log}:", *last_lines(log)])


def _ends_with_timeout(log: Path) -> bool:
    """Says whether the log ends with the stacks that faulthandler's timer writes."""
    others = [line for line in last_lines(log, 2000) if line and not line.startswith(("Thread 0x", "  "))]
    return bool(others) and others[-1].startswith("Timeout (")
