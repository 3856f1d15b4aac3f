"""Why a run ended early. Ranks and agents leave notes; the launcher picks the real cause."""

import signal
import time
from dataclasses import asdict, dataclass
from enum import IntEnum

from trainyard.runs.folder import RunFolder
from trainyard.storage import read_json_if_whole, write_json

MAX_LOG_LINES = 12


class Blame(IntEnum):
    """Lower is nearer to the cause."""

    RAISED = 0
    DIED = 1
    LOST_PEER = 2  # it only noticed that another rank had gone


@dataclass(frozen=True)
class Failure:
    blame: int
    time: float
    message: str
    exit_code: int = 1


def record_failure(folder: RunFolder, who: str, blame: Blame, message: str, exit_code: int = 1) -> None:
    write_json(folder.logs / f"failure-{who}.json", asdict(Failure(blame, time.time(), message, exit_code)))


def clear_failures(folder: RunFolder) -> None:
    for path in folder.logs.glob("failure-*.json"):
        path.unlink(missing_ok=True)


def real_failure(folder: RunFolder) -> Failure | None:
    notes = (read_json_if_whole(path) for path in folder.logs.glob("failure-*.json"))
    return min((Failure(**note) for note in notes if note), key=lambda f: (f.blame, f.time), default=None)


def describe_death(folder: RunFolder, rank: int, exit_code: int) -> str:
    log = folder.rank_log(rank)
    if exit_code == -signal.SIGKILL:
        return (
            f"Rank {rank} was killed (SIGKILL). If nobody did that, the host most likely ran out of memory: "
            f"try a smaller batch.micro_size, a higher sharding.stage, or no offload. Its log: {log}"
        )
    how = f"died of {signal.strsignal(-exit_code)}" if exit_code < 0 else f"exited with code {exit_code}"
    lines = log.read_text(errors="replace").splitlines()[-MAX_LOG_LINES:] if log.exists() else []
    return "\n".join([f"Rank {rank} {how}. The end of {log}:", *lines])
