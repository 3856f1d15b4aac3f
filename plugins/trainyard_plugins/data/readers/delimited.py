"""Reads CSV and its kin. The header is the first line that names a useful field, and it shows the dialect."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from trainyard.config.sections.data import Data
from trainyard.errors import Refused
from trainyard.plan.data import Notice
from trainyard.plan.data_files import file_format
from trainyard_plugins.data.records import MOST_CHARACTERS, Record, lacks_field, plain_name, telling_fields

SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\x1f"  # in a file of one column, commas belong to the text
_MOST_LINES_ABOVE_HEADER = 20
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_LINE_OF_QUOTED = re.compile(r'"?(?:[^"]|"")*+"?')  # of a quoted cell that has several


def read_delimited(file: Path, text: TextIO, data: Data) -> Iterator[Record]:
    csv.field_size_limit(MOST_CHARACTERS)
    header = _find_header(file, text, data)
    if header is None:
        return
    header_line, names, separator, spaced = header
    line, needed = header_line + 1, max(index for index, name in enumerate(names) if name) + 1
    is_quoted, unsure_line = data.quoted is not False, None
    if data.quoted is None and (separator == "\t" or (separator == _NO_SEPARATOR and file_format(file) == "tsv")):
        is_quoted, unsure_line = _quoting_shown(text, header_line, needed, len(names))
    rows = csv.reader(
        text, delimiter=separator, skipinitialspace=spaced, strict=True, quotechar='"' if is_quoted else None
    )
    try:
        for cells in rows:
            repeats_header = [plain_name(cell[:99]) for cell in cells] == names  # as where files were joined
            if not repeats_header and any(cell.strip(" \t\x1a") for cell in cells):
                if len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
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


def _quoting_shown(text: TextIO, header_line: int, needed: int, width: int) -> tuple[bool, int | None]:
    """Reads a TSV file ahead. Returns whether its cells are quoted and, if it does not show that, the line in doubt."""
    first_quote, quotes_pair_in_rows, has_stray_quote, is_quoted = None, True, False, False
    text.seek(0)
    for number, line in enumerate(text, 1):
        if number < header_line or not line.strip(" \t\n\x1a"):
            continue
        cells = line.removesuffix("\n").split("\t")
        if width > 1 and (len(cells) < needed or any(cell.strip() for cell in cells[width:])):
            has_stray_quote, is_quoted = False, True  # only a quoted cell can hold a tab or a line break
            break
        for cell in (cell for cell in cells if '"' in cell):
            if _QUOTED.fullmatch(cell):
                is_quoted |= number == header_line or '""' in cell[1:-1]
            else:
                quotes_pair_in_rows = False
                has_stray_quote |= not _LINE_OF_QUOTED.fullmatch(cell)  # no program that quotes would write it
            if cell.startswith('"'):
                first_quote = first_quote or number
    text.seek(0)
    for _ in range(header_line):
        text.readline()
    if has_stray_quote or is_quoted:
        return not has_stray_quote, None
    if width > 1 and not quotes_pair_in_rows:  # every line has the header's cells, so each is a row
        return False, None
    return True, first_quote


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
