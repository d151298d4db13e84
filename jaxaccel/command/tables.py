"""Finding and reading the column of texts in a CSV or TSV file. `head` is always the file's first few lines."""

import contextlib
import csv
import dataclasses
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

MAX_CHARACTERS = 1 << 20
"""Of a cell, and of a line."""
DEFAULT_COLUMN = "text"
AS_LINES = "--lines to take each line as a text"
_TAB_SUFFIXES = (".tsv", ".tab")
SUFFIXES = (".csv", *_TAB_SUFFIXES)
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\0"  # No line holds it.
_COLUMN_NAME = re.compile(r"([^\W\d][\w-]*( [\w-]+){0,2})?")  # up to three words, or none, as over pandas' index


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a table has its texts. `rows_above` counts the header and any titles, but no empty rows."""

    delimiter: str
    rows_above: int
    columns: int
    text_column: int


def starts_like_table(head: Sequence[str]) -> bool:
    """Returns whether the start of a file is a header, with or without titles above it, and then a row."""
    for delimiter in _DELIMITERS:
        rows = _head_rows(head, delimiter)
        for number, (header, row) in enumerate(itertools.pairwise(rows)):
            is_prose = any(f"{delimiter} " in line for line in head[: number + 1])
            are_names = len(header) > 1 and not is_prose and all(map(_COLUMN_NAME.fullmatch, header))
            signs = bool(_find(header, DEFAULT_COLUMN)), are_names and len(row) == len(header)
            if any(signs) if number == 0 else all(signs):
                return True
            if _count_filled(header) > 1:
                break
    return False


def layout_from_header(head: Sequence[str], column: str | None) -> Layout:
    """Finds the delimiter with which a row names `column`. Only titles, of one cell each, may be above that row."""
    column = DEFAULT_COLUMN if column is None else column
    layouts = []
    for delimiter in _DELIMITERS:
        for number, row in enumerate(_head_rows(head, delimiter), 1):
            places = _find(row, column)
            if len(places) > 1:
                raise ValueError(f"{len(places)} columns are named {column!r}; rename all but one")
            if places and (number == 1 or _count_filled(row) > 1):
                # A table of one column has nothing to split, so its texts may hold commas without quotes.
                layouts.append(Layout(delimiter if len(row) > 1 else _NO_DELIMITER, number, len(row), places[0]))
            if places or _count_filled(row) > 1:
                break
    if not layouts:
        first_rows = [row for delimiter in _DELIMITERS for row in _head_rows(head, delimiter)[:1]]
        names = textwrap.shorten(str(max(first_rows, key=len, default="missing")), 200)
        raise ValueError(
            f"no column is named {column!r}, and the first row is {names}; "
            f"give --column NAME, or --no-header with --column NUMBER, or {AS_LINES}"
        )
    return min(layouts, key=lambda layout: (layout.rows_above, -layout.columns))


def layout_without_header(head: Sequence[str], column: str | None, suffix: str) -> Layout:
    """Finds the delimiter that gives the first rows one width. Texts seldom hold tabs, so a tab that does so wins."""
    fitting = [delimiter for delimiter in _DELIMITERS if _splits_evenly(head, delimiter)]
    if "\t" in fitting or suffix in _TAB_SUFFIXES:
        delimiter = "\t"
    elif len(fitting) > 1:
        raise ValueError(f"its columns could be separated by any of {fitting}; give it a header")
    else:
        delimiter = fitting[0] if fitting else ","
    columns = max(map(len, _head_rows(head, delimiter)[:1]), default=1)
    if column is None and columns == 1:
        column = "1"
    if column is None or not column.isdecimal() or not 1 <= int(column) <= columns:
        raise ValueError(f"without a header, --column must be a number from 1 to {columns}")
    return Layout(delimiter, 0, columns, int(column) - 1)


def read_column(lines: Iterable[str], layout: Layout) -> Iterator[tuple[int, str]]:
    """Yields each row's text with its line. It leaves out a header that comes again where files were joined."""
    header = None
    rows_above = layout.rows_above
    for line, row in _rows(lines, layout.delimiter):
        if not _count_filled(row):
            if row == [""] and layout.columns == 1 and not rows_above:  # Writers put an empty text in quotes.
                yield line, ""
        elif rows_above:
            rows_above -= 1
            header = row
        elif len(row) <= layout.text_column or _count_filled(row[layout.columns :]):
            raise ValueError(
                f"the table has {layout.columns} columns, and line {line} has {len(row)}; "
                f"a text that holds {layout.delimiter!r} or a line break must be in quotes"
            )
        elif row != header or layout.columns == 1:
            yield line, row[layout.text_column]


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yields each row with the line on which it starts."""
    csv.field_size_limit(MAX_CHARACTERS)
    # Without `strict`, a quote that is never closed would make one text of the rest of the file.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != _NO_DELIMITER, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"the row on line {line} cannot be read ({error}); "
            "a text that starts with a quote must end with one, and double those inside it"
        ) from None


def _head_rows(head: Sequence[str], delimiter: str) -> list[list[str]]:
    """Returns the rows that are not empty, up to one that the delimiter does not fit or in which `head` ends."""
    rows = []
    with contextlib.suppress(ValueError):
        for _, row in _rows(head, delimiter):
            if _count_filled(row):
                rows.append(row)
    return rows


def _splits_evenly(head: Sequence[str], delimiter: str) -> bool:
    widths = set(map(len, _head_rows(head, delimiter)))
    return len(widths) == 1 and widths != {1}


def _find(header: Sequence[str], column: str) -> list[int]:
    """Returns where the header names `column`: exactly, or else in another case or with spaces around it."""
    exact = [place for place, name in enumerate(header) if name == column]
    loose = [place for place, name in enumerate(header) if name.strip().casefold() == column.strip().casefold()]
    return exact or loose


def _count_filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
