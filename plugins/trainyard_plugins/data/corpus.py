"""The dataset plugin behind data=sample, text, chat and tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Protocol

from trainyard.config.schema import Config
from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard.host.objects import with_store_variables
from trainyard.plan import Plan
from trainyard.plan.data import HELD_OUT_ROWS, SUMMARY, TRAIN_ROWS, DataFacts, Lengths, read_prepared
from trainyard.storage import content_checksum, read_json, write_json
from trainyard_plugins.data.rows import TOKEN, RowFile, Rows
from trainyard_plugins.data.shard_files import close_files
from trainyard_plugins.data.streams import Piece, ShardWords, Stream, TextWords

TRAIN, HELD_OUT = "train", "held_out"


class Corpus(Rows):
    def __init__(self, plan: Plan) -> None:
        if plan.data is None or read_prepared(Path(plan.data.folder)) is None:
            where = f" in {plan.data.folder}" if plan.data else ""
            raise Refused(
                f"This node finds no prepared tokens{where}. Launch again to prepare them, "
                "with data.cache_dir set to a folder that every node sees."
            )
        folder = Path(plan.data.folder)
        summary = read_json(folder / SUMMARY)
        close_files()  # a file may have been replaced since this process last read it
        super().__init__(_parts(plan, folder, summary, TRAIN), summary["shares"])
        if plan.data.held_out_samples:
            runs = summary.get("held_out_sources", ())
            shares, sources = [(rows, rows) for rows, _ in runs], [source for _, source in runs]
            self.held_out = Rows(_parts(plan, folder, summary, HELD_OUT), shares, sources)

    @staticmethod
    @contextmanager
    def measured(config: Config, facts: DataFacts) -> Iterator["Prepared"]:
        """Writes `facts.lengths_file`, and gives the tokens that it took, for `prepare`."""
        from trainyard_plugins.data.prepare.cache import writing_to

        assert facts.lengths_file is not None
        cache = facts.lengths_file.parent
        with writing_to(cache), TemporaryFile(dir=cache) as spool:
            reading = _reading(config, facts)
            lengths = asdict(reading.measure(spool))
            write_json(facts.lengths_file, lengths | {"checksum": content_checksum(lengths)})
            yield reading

    @staticmethod
    def prepare(config: Config, facts: DataFacts, reading: "Prepared | None" = None) -> None:
        """Fills `facts.cache_folder`, in the launcher. Ranks never import the readers."""
        from trainyard_plugins.data.prepare.cache import fill_once

        assert facts.cache_folder is not None
        fill_once(facts.cache_folder, lambda draft: (reading or _reading(config, facts)).write(config.data, draft))


class Prepared(Protocol):
    def measure(self, spool: IO[bytes]) -> Lengths: ...

    def write(self, data: Data, folder: Path) -> None: ...


def _reading(config: Config, facts: DataFacts) -> Prepared:
    from trainyard_plugins.data.prepare.preparation import RowWriter
    from trainyard_plugins.data.prepare.shards import survey_shards
    from trainyard_plugins.data.prepare.texts import tokenise_texts

    with with_store_variables(config.cluster.env):
        return (survey_shards if facts.shards else tokenise_texts if facts.units else RowWriter)(config, facts)


def _parts(plan: Plan, folder: Path, summary: dict[str, Any], which: str) -> list[Any]:
    seq_len, streams = plan.config.data.seq_len, summary.get("streams")
    if not streams:
        return [RowFile(folder / (TRAIN_ROWS if which == TRAIN else HELD_OUT_ROWS), seq_len)]
    vocab = plan.shape.vocab if plan.shape else int(TOKEN)

    def reader(piece: Piece) -> ShardWords | TextWords:
        return (
            ShardWords(piece, streams["end_token"], vocab, streams["seen_at"])
            if piece.dtype
            else TextWords(piece, folder)
        )

    parts = []
    for rows, stored in streams[which]:
        pieces = [Piece(*piece) for piece in stored]
        parts.append(Stream(pieces, list(map(reader, pieces)), seq_len, rows))
    return parts
