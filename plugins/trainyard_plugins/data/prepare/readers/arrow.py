"""Reads Arrow's tables through the `datasets` library, as save_to_disk writes them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from trainyard.config.sections.data import Data
from trainyard_plugins.data.prepare.readers.tables import batch_rows, table_records, used_columns
from trainyard_plugins.data.prepare.records import Record


def read_arrow(file: Path, data: Data) -> Iterator[Record]:
    return read_dataset(file, datasets.Dataset.from_file(str(file)), data)


def read_dataset(source: Path, dataset: Any, data: Data) -> Iterator[Record]:
    columns = used_columns(source, dataset.column_names, data)
    used, size = dataset.select_columns(columns), batch_rows(columns, data)
    if re.search(r"\b(Image|Audio|Video)\(", repr(used.features)):  # which the library would decode
        rows = (row for batch in used.with_format("arrow").iter(size) for row in batch.to_pylist())
    else:
        batches = used.iter(size)
        rows = (dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True))
    return table_records(source, rows, dataset.column_names, data)
