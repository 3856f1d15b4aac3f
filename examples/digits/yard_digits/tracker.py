import csv
from collections.abc import Mapping

from trainyard_plugins.trackers import Outcome, TrackedRun

COLUMNS = ("step", "loss", "eval_loss")


class CsvTracker:
    """Writes metrics.csv into the run folder."""

    def __init__(self, run: TrackedRun) -> None:
        path = run.folder / "metrics.csv"
        earlier = list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []
        self.file = path.open("w", newline="", buffering=1)
        self.writer = csv.DictWriter(self.file, COLUMNS, extrasaction="ignore")
        self.writer.writeheader()
        self.writer.writerows(row for row in earlier if int(row["step"]) <= run.first_step)  # later ones come again

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self.writer.writerow({**metrics, "step": step})

    def close(self, outcome: Outcome) -> None:
        self.file.close()
