"""What the time of a step depends on, outside the config: earlier measurements, and the lengths of documents."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from trainyard.config.sections.data import Data
from trainyard.errors import Refused, did_you_mean
from trainyard.host.cores import usable_cores
from trainyard.plan.data import SUMMARY, TRAIN_ROWS, PreparedData
from trainyard.resolver.estimates.constants import FITTED, Constants
from trainyard.storage import cache_root, read_json, read_json_if_intact, write_json

SAMPLED_TOKENS, FEWEST_ROWS = 1 << 18, 16
WORD_BYTES = 4
# Maps the last byte of a row's word to 1 if a document starts with that token.
_STARTS = bytes(value >> 6 & 1 for value in range(256))


@dataclass(frozen=True)
class Calibration:
    """What `plan --measure` has learned of one kind of hardware."""

    constants: Constants
    runs: int
    error: float  # the largest that was left on the last runs, as a share of their time


@dataclass(frozen=True, kw_only=True)
class TimingFacts:
    cores: int = 1
    calibrations: dict[str, Calibration] = field(default_factory=dict)  # by hardware
    problem: str | None = None  # with their file
    document_lengths: dict[int, int] = field(default_factory=dict)  # how many of each, in a sample of the rows


def gather_timing(calibration: str | None, data: Data, prepared: PreparedData | None) -> TimingFacts:
    facts = TimingFacts(cores=usable_cores())
    # The sample text only stands in for the user's data, and prompts have yet to be answered.
    if prepared and data.kind not in ("sample", "prompts"):
        rows = Path(prepared.folder, TRAIN_ROWS)
        lengths = _lengths(rows, data.seq_len) if rows.exists() else _cut_lengths(rows.parent, data.seq_len)
        facts = replace(facts, document_lengths=Counter(lengths))
    try:
        return replace(facts, calibrations=read_calibrations(calibration_file(calibration)))
    except Refused as error:
        return replace(facts, problem=str(error))


def _lengths(rows: Path, seq_len: int) -> Iterator[int]:
    """Reads evenly spaced rows. Their padding is a document too, and costs as much."""
    width = (seq_len + 1) * WORD_BYTES
    try:
        with rows.open("rb") as file:
            count = file.seek(0, 2) // width
            sampled = min(count, max(FEWEST_ROWS, SAMPLED_TOKENS // seq_len))
            for index in range(sampled):
                file.seek(index * count // sampled * width)
                flags = file.read(width)[WORD_BYTES - 1 : -WORD_BYTES : WORD_BYTES].translate(_STARTS)
                starts = [0]
                while (start := flags.find(1, starts[-1] + 1)) > 0:
                    starts.append(start)
                yield from (end - start for start, end in pairwise([*starts, seq_len]))
    except OSError:  # the run, which must read them, says why
        return


def _cut_lengths(folder: Path, seq_len: int) -> Iterator[int]:
    """Cuts a sample of a stream's documents as its sequences do."""
    room = seq_len
    for length in (read_json_if_intact(folder / SUMMARY) or {}).get("document_lengths", ()):
        length = min(length, SAMPLED_TOKENS)
        while length:
            part = min(length, room)
            yield part
            length, room = length - part, room - part or seq_len


def calibration_file(named: str | None) -> Path:
    return Path(named) if named else cache_root() / "calibration.json"


def read_calibrations(path: Path) -> dict[str, Calibration]:
    try:
        stored = read_json(path.expanduser())
        return {name: _calibration(entry) for name, entry in stored["hardware"].items()}
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}.") from None
    except KeyError as error:
        raise Refused(f"{path} is not a file of `plan --measure`: it lacks {error}.") from None
    except (ValueError, TypeError, AttributeError, RuntimeError, OverflowError) as error:
        raise Refused(f"{path} is not a file of `plan --measure`: {str(error).rstrip('.?')}.") from None


def _calibration(entry: dict[str, Any]) -> Calibration:
    known = asdict(FITTED)
    for name, value in entry["constants"].items():
        if name not in known:
            raise ValueError(f"it has the unknown constant {name}.{did_you_mean(name, known)}")
        most = 1 if name == "hidden_share" else 1e15
        if type(value) not in (int, float) or not 1e-15 < value <= most:
            raise ValueError(f"{name} is {value!r}, and must be a number above 0 and at most {most:g}")
    if not 0 <= entry["error"] < math.inf:
        raise ValueError("its error must be a number from 0 up")
    return Calibration(replace(FITTED, **entry["constants"]), int(entry["runs"]), entry["error"])


def store_calibration(path: Path, hardware: str, calibration: Calibration) -> None:
    """Keeps what the file says of other hardware."""
    entries = read_calibrations(path) | {hardware: calibration}
    path = path.expanduser().resolve()  # a link to a team's file stays one
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, {"hardware": {name: asdict(entry) for name, entry in entries.items()}})
