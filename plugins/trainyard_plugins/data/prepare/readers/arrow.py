"""Reads Arrow's tables through the `datasets` library, as save_to_disk writes them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard_plugins.data.prepare.readers.tables import BATCH_ROWS, table_records, used_columns
from trainyard_plugins.data.prepare.records import MEDIA_FIELDS, Record, plain_name


def read_arrow(file: Path, data: Data) -> Iterator[Record]:
    return read_dataset(file, datasets.Dataset.from_file(str(file)), data)


def read_dataset(source: Path, dataset: Any, data: Data) -> Iterator[Record]:
    columns = used_columns(source, dataset.column_names, data)
    media = [name for name in columns if plain_name(name) in MEDIA_FIELDS]
    if media:  # before the library tries to decode them
        raise Refused(f"{source} has the column {media[0]}, and only text is learned. Name a data set without.")
    batches = dataset.select_columns(columns).iter(BATCH_ROWS)
    rows = (dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True))
    return table_records(source, rows, dataset.column_names, data)
