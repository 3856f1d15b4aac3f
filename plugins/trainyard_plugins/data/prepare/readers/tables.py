"""Reads Arrow's batches of rows, as Parquet and the `datasets` library give them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard_plugins.data.prepare.records import (
    IMAGE_FIELDS,
    Record,
    lacks_field,
    mark_fields,
    plain_name,
    useful_fields,
)


def batch_rows(columns: Iterable[str], data: Data) -> int:
    """A row may hold megabytes of images."""
    return 16 if data.has_messages and not {*IMAGE_FIELDS}.isdisjoint(map(plain_name, columns)) else 256


def used_columns(source: Path, names: Sequence[str], data: Data) -> list[str]:
    if data.has_prompts:  # the rewards may read any
        return list(names)
    columns = [name for name in names if plain_name(name) in useful_fields(data)]
    if not columns:
        raise Refused(f"{source}: {lacks_field(names, data)}")
    return columns + [name for name in names if plain_name(name) in mark_fields(data) and name not in columns]


def table_records(source: Path, rows: Iterable[dict[str, Any]], columns: Sequence[str], data: Data) -> Iterator[Record]:
    """A column that is not read is null in each record, so that it is shown as unused."""
    blank = dict.fromkeys(columns)
    for number, fields in enumerate(rows, 1):
        if data.has_messages:
            fields = {name: _as_written(value) for name, value in fields.items()}
        yield Record(blank | fields, source, number, " row ")


def _as_written(value: Any) -> Any:
    """Takes out the nulls that Arrow adds: it gives each object the fields of all the others in its column."""
    if isinstance(value, dict):
        return {name: _as_written(inner) for name, inner in value.items() if inner is not None}
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map, whose nulls are the writer's own
        return {name: _as_written(inner) for name, inner in value}
    if isinstance(value, list):
        return [_as_written(inner) for inner in value]
    return value
