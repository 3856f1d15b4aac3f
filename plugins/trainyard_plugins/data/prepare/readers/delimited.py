"""Reads CSV and its kin. The header is the first line that names a useful field, and it shows the dialect."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, tee
from pathlib import Path
from typing import TextIO

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard.plan.data import Notice
from trainyard.plan.data_files import file_format
from trainyard_plugins.data.prepare.records import MOST_CHARACTERS, Record, lacks_field, plain_name, telling_fields

SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # in a file of one column, commas belong to the text
_MOST_LINES_ABOVE_HEADER = 20


def read_delimited(file: Path, text: TextIO, data: Data) -> Iterator[Record]:
    csv.field_size_limit(MOST_CHARACTERS)
    header = _find_header(file, text, data)
    if header is None:
        return
    header_line, names, separator, spaced = header
    line, needed = header_line + 1, max(index for index, name in enumerate(names) if name) + 1
    is_quoted, unsure_line = data.quoted is not False, None
    if data.quoted is None and (separator == "\t" or (separator == _NO_SEPARATOR and file_format(file) == "tsv")):
        is_quoted, unsure_line = _quoting_shown(text, header_line, separator, needed, len(names))
        _lines_after(text, header_line)
    rows = csv.reader(
        text, delimiter=separator, skipinitialspace=spaced, strict=True, quotechar='"' if is_quoted else None
    )
    try:
        for cells in rows:
            repeats_header = [plain_name(cell[:99]) for cell in cells] == names  # as where files were joined
            if not repeats_header and not _is_blank(cells):
                if not _fits(cells, needed, len(names)):
                    raise Refused(
                        f"{file}:{line}: this row has {len(cells)} cell(s), and the header has {needed}. "
                        f"Put a cell that holds {separator!r} or a line break in double quotes."
                    )
                yield Record(
                    dict(zip(names, cells, strict=False)),
                    file,
                    line,
                    notice=Notice.QUOTED_CELL if line == unsure_line else None,
                )
            line = header_line + rows.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise Refused(f"{file}:{line}: a cell has more than {MOST_CHARACTERS:,} characters. Split it.") from None
        raise Refused(
            f'{file}:{line}: the quotes in this row do not pair up ({error}). Write a " inside a quoted cell as "", '
            "or set data.quoted=false if quotes are part of the text."
        ) from None


def _is_blank(cells: list[str]) -> bool:
    return not any(cell.strip(" \t\x1a") for cell in cells)


def _fits(cells: list[str], needed: int, width: int) -> bool:
    return len(cells) >= needed and not any(cell.strip() for cell in cells[width:])


def _lines_after(text: TextIO, line: int) -> TextIO:
    text.seek(0)
    for _ in range(line):
        text.readline()
    return text


def _quoting_shown(text: TextIO, header_line: int, separator: str, needed: int, width: int) -> tuple[bool, int | None]:
    """Reads a TSV file both ways. Returns whether its cells are quoted and, if both hold, the line in doubt."""
    plain = csv.reader(_lines_after(text, header_line), delimiter=separator, quotechar=None)
    with suppress(csv.Error):  # a cell that is too long is reported where it is read
        if not all(_is_blank(cells) or _fits(cells, needed, width) for cells in plain):
            return True, None  # only a quoted cell can hold a tab or a line break
    lines, copies = tee(_lines_after(text, header_line - 1))
    rows, read, first_quote = csv.reader(lines, delimiter=separator, strict=True), 0, None
    is_shown = joins_cells = False
    try:
        for cells in rows:
            written = "".join(islice(copies, rows.line_num - read))
            with_quotes = ['"{}"'.format(cell.replace('"', '""')) for cell in cells if '"' in cell]
            if any(cell not in written for cell in with_quotes):
                return False, None  # no program that quotes would write this
            if any("\n" in cell or separator in cell for cell in cells):
                joins_cells = width > 1  # although each line has the header's cells
            elif with_quotes or (not read and '"' in written):
                is_shown = True
            first_quote, read = first_quote or (header_line + read if '"' in written else None), rows.line_num
    except csv.Error:
        return False, None
    return (is_shown, None) if is_shown or joins_cells else (True, first_quote)


def _split(line: str, separator: str) -> list[str]:
    return [plain_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _find_header(file: Path, text: TextIO, data: Data) -> tuple[int, list[str], str, bool] | None:
    """Returns its line, its names, its separator and whether a space follows that, or None for a blank file."""
    wanted = telling_fields(data)
    above: dict[int, str] = {}
    for number, line in enumerate(iter(lambda: text.readline(1 << 16), ""), 1):
        if fitting := [separator for separator in SEPARATORS if wanted.intersection(_split(line, separator))]:
            try:
                dialect = csv.Sniffer().sniff(line, "".join(fitting))  # rows of prose would mislead it
            except csv.Error:
                return number, _split(line, _NO_SEPARATOR), _NO_SEPARATOR, False
            names = _split(line, dialect.delimiter)
            # A title is narrower than the header. After a wider line, this one is a row that looks like a header.
            if any(_filled(_split(title, dialect.delimiter)) >= _filled(names) > 1 for title in above.values()):
                break
            if twice := [name for name in names if name in wanted and names.count(name) > 1]:
                raise Refused(f"{file}:{number}: two columns are named {twice[0]}. Rename one.")
            return number, names, dialect.delimiter, dialect.skipinitialspace
        if line.strip():
            above[number] = line
        if len(above) > _MOST_LINES_ABOVE_HEADER:
            break
    if above:
        names = max((_split(above[min(above)], separator) for separator in SEPARATORS), key=len)
        raise Refused(f"{file}:{min(above)}: in the header {lacks_field(names, data)}")
    return None


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))
