"""The dataset plugin behind data=sample, text, chat and tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile
from typing import TYPE_CHECKING

from trainyard.config.schema import Config
from trainyard.errors import Refused
from trainyard.plan import Plan
from trainyard.plan.data import HELD_OUT_ROWS, SUMMARY, TRAIN_ROWS, DataFacts, read_prepared
from trainyard.storage import content_checksum, read_json, write_json
from trainyard_plugins.data.rows import Rows

if TYPE_CHECKING:
    from trainyard_plugins.data.prepare.reading import Reading


class Corpus(Rows):
    def __init__(self, plan: Plan) -> None:
        if plan.data is None or read_prepared(Path(plan.data.folder)) is None:
            where = f" in {plan.data.folder}" if plan.data else ""
            raise Refused(
                f"This node finds no prepared tokens{where}. Launch again to prepare them, "
                "with data.cache_dir set to a folder that every node sees."
            )
        folder, seq_len = Path(plan.data.folder), plan.config.data.seq_len
        super().__init__(folder / TRAIN_ROWS, seq_len, read_json(folder / SUMMARY)["shares"])
        self.held_out = Rows(folder / HELD_OUT_ROWS, seq_len) if plan.data.held_out_samples else None

    @staticmethod
    @contextmanager
    def measured(config: Config, facts: DataFacts) -> Iterator["Reading"]:
        """Writes `facts.lengths_file`, and gives the tokens that it took, for `prepare`."""
        from trainyard_plugins.data.prepare.cache import writing_to
        from trainyard_plugins.data.prepare.reading import Reading

        assert facts.lengths_file is not None
        reading, cache = Reading(config, facts), facts.lengths_file.parent
        with writing_to(cache), TemporaryFile(dir=cache) as spool:
            lengths = asdict(reading.measure(spool))
            write_json(facts.lengths_file, lengths | {"checksum": content_checksum(lengths)})
            yield reading

    @staticmethod
    def prepare(config: Config, facts: DataFacts, reading: "Reading | None" = None) -> None:
        """Fills `facts.cache_folder`, in the launcher. Ranks never import the readers."""
        from trainyard_plugins.data.prepare.cache import fill_once
        from trainyard_plugins.data.prepare.preparation import write_rows
        from trainyard_plugins.data.prepare.reading import Reading

        assert facts.cache_folder is not None
        fill_once(facts.cache_folder, lambda draft: write_rows(config.data, reading or Reading(config, facts), draft))
