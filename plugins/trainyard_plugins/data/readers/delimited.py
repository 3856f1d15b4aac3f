"""CSV and its kin. The header is the first line that names a useful field, and it shows the separator."""

import csv
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard_plugins.data.records import ANSWER_FIELDS, Record, lacks_field, main_fields, plain_name

SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # in a file of one column, commas belong to the text
_MOST_LINES_ABOVE_HEADER = 20


def read_delimited(file: Path, text: TextIO, data: Data) -> Iterator[Record]:
    csv.field_size_limit(min(sys.maxsize, 1 << 28))
    if (header := _find_header(file, text, data)) is None:
        return
    header_line, names, separator, spaced = header
    rows = csv.reader(text, delimiter=separator, skipinitialspace=spaced, strict=True)
    line, needed = header_line + 1, max(index for index, name in enumerate(names) if name) + 1
    try:
        for cells in rows:
            if len(cells) == len(names) and all(plain_name(c[:99]) == n for c, n in zip(cells, names, strict=True)):
                pass  # the header again, where files were joined
            elif any(cell.strip(" \t\x1a") for cell in cells):
                if len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
                    raise Refused(
                        f"{file}:{line}: this row has {len(cells)} cell(s), and the header has {needed}. "
                        f"Put a cell that holds {separator!r} or a line break in double quotes."
                    )
                yield Record(dict(zip(names, cells, strict=False)), file, line)
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        raise Refused(
            f'{file}:{line}: the quotes in this row do not pair up ({error}). Write a " inside a quoted cell as "".'
        ) from None


def _split(line: str, separator: str) -> list[str]:
    return [plain_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _find_header(file: Path, text: TextIO, data: Data) -> tuple[int, list[str], str, bool] | None:
    """Its line, its names, its separator, and whether a space follows each separator. None for a blank file."""
    wanted = {*main_fields(data), *(ANSWER_FIELDS if data.kind == "chat" and not data.column else ())}
    passed: list[tuple[int, str]] = []
    for number, line in enumerate(iter(lambda: text.readline(1 << 16), ""), 1):
        splits = {separator: _split(line, separator) for separator in SEPARATORS}
        if fitting := [separator for separator, names in splits.items() if not wanted.isdisjoint(names)]:
            separator = max(fitting, key=lambda candidate: len(splits[candidate]))
            names = splits[separator]
            # A title is narrower than the header. Anything else is the header, and this line a row that looks like one.
            if any(_filled(_split(above, separator)) >= _filled(names) > 1 for _, above in passed):
                break
            if twice := next((name for name in sorted(wanted) if names.count(name) > 1), None):
                raise Refused(f"{file}:{number}: two columns are named {twice}. Rename one.")
            spaced = f"{separator} " in line and line.count(f"{separator} ") == line.count(separator)
            return number, names, separator if len(names) > 1 else _NO_SEPARATOR, spaced
        if line.strip():
            passed.append((number, line))
        if len(passed) > _MOST_LINES_ABOVE_HEADER:
            break
    if passed:
        number, line = passed[0]
        names = max((_split(line, separator) for separator in SEPARATORS), key=len)
        raise Refused(f"{file}:{number}: in the header {lacks_field(names, data)}")
    return None
