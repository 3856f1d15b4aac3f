"""Reads Parquet a few rows at a time, and only the columns that are used."""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard_plugins.data.prepare.readers.tables import batch_rows, table_records, used_columns
from trainyard_plugins.data.prepare.records import Record


def read_parquet(file: Path, stream: BinaryIO, data: Data) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        # Buffered, or a row group of a gigabyte would be read whole.
        table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        columns = used_columns(file, table.schema_arrow.names, data)
        batches = table.iter_batches(batch_rows(columns, data), columns=columns, use_threads=False)
        rows = (fields for batch in batches for fields in batch.to_pylist())
        yield from table_records(file, rows, table.schema_arrow.names, data)
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise Refused(f"{file} is damaged, or is not Parquet: {error} Copy or download it again.") from error
