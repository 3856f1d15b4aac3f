"""A sweep's folder. Each point is a run folder inside it, and its state is that run's."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

from trainyard.errors import Refused
from trainyard.migrations import sweep_reads_text_as_numbers
from trainyard.runs.folder import SWEEP_FILE, RunFolder
from trainyard.runs.lock import FolderLock
from trainyard.storage import read_json, read_json_if_intact, write_json

DEFAULT_PARENT = "sweeps"
POINTS = "points"


@dataclass(frozen=True)
class Point:
    name: str
    values: dict[str, str]  # of the swept keys, as override text
    overrides: list[str]  # all of them

    @property
    def changes(self) -> list[str]:
        return [f"{name}={value}" for name, value in self.values.items()]


@dataclass(frozen=True, kw_only=True)
class SweepRecord:
    """What the latest command asked for."""

    overrides: list[str]
    axes: list[str]
    undo: list[str]  # overrides that take back what config files say about the sweep, for one point on its own
    config_dirs: list[str]
    config_name: str
    metric: str
    goal: str
    max_failures: int
    trials: int | None
    seed: int
    points: list[Point]  # none for a search, whose trials keep their own
    chooses: bool = False  # false if it began when unset keys had fixed defaults, which its points then keep
    group_by: list[str] = field(default_factory=list)

    @property
    def names(self) -> list[str]:
        return [f"trial-{n:04d}" for n in range(self.trials)] if self.trials else [point.name for point in self.points]

    @cached_property
    def _group_of(self) -> dict[str, str]:
        return {one.name: " ".join(f"{key}={one.values[key]}" for key in self.group_by) for one in self.points}

    def groups(self, names: Iterable[str]) -> dict[str, list[str]]:
        """Sorts points by their values of sweep.group_by. Without that key there is one group, named ""."""
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(self._group_of.get(name, ""), []).append(name)
        return groups


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = RunFolder(path).path
        self.record = self.path / SWEEP_FILE
        self.points = self.path / POINTS
        self.journal = self.path / "optuna.journal"
        self.halving = self.path / "halving.json"
        self.csv, self.json, self.html = (self.path / f"results.{kind}" for kind in ("csv", "json", "html"))
        self.lock = self.path / ".lock"
        self.workers = self.path / ".workers"  # a lock for each job that may still start points
        self.cancel_request = self.path / ".cancel"

    def job_log(self, cluster: str) -> Path:
        """Names the file that takes what the jobs of that kind of cluster print."""
        return self.path / f"{cluster}.log"

    @property
    def reads_text_as_numbers(self) -> bool:
        return sweep_reads_text_as_numbers(self.path, read_json_if_intact(self.record) or {})

    def has_workers(self) -> bool:
        return any(FolderLock(lock).owner(wait=False) for lock in self.workers.glob("*"))

    def is_driven(self) -> bool:
        """Says whether a launcher or a job is alive that may start more points."""
        return FolderLock(self.lock).owner(wait=False) is not None or self.has_workers()

    def point(self, name: str) -> RunFolder:
        return RunFolder(self.points / name)

    def point_folders(self) -> list[RunFolder]:
        return [self.point(name) for name in self.read().names]

    def begun_points(self) -> set[str]:
        return {path.name for path in self.points.glob("*")}

    def foreign_files(self) -> list[str]:
        """Lists the files that a sweep here would overwrite or be mixed up with."""
        ours = (self.points, self.journal, self.halving, self.csv, self.json, self.html, self.record)
        is_ours = "axes" in (read_json_if_intact(self.record) or {})
        return [] if is_ours else [path.name for path in (RunFolder(self.path).plan, *ours) if path.exists()]

    def write(self, record: SweepRecord) -> None:
        write_json(self.record, asdict(record))

    def read(self) -> SweepRecord:
        try:
            stored = read_json(self.record)
            stored["points"] = [Point(**point) for point in stored["points"]]
            return SweepRecord(**stored)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise Refused(f"{self.record} is not a sweep that can be read: {error}") from error

    def write_trial(self, point: Point, number: int) -> None:
        self.point(point.name).path.mkdir(parents=True, exist_ok=True)
        write_json(self.point(point.name).path / "trial.json", {"number": number, "values": point.values})

    def read_trial(self, name: str) -> tuple[int, dict[str, str]] | None:
        """Returns Optuna's number for the trial, and the values that it chose."""
        stored = read_json_if_intact(self.point(name).path / "trial.json")
        return (stored["number"], stored["values"]) if stored else None
