"""Tables for terminals and notebooks, with users' names escaped so that they stay plain text."""

import dataclasses
import html
import itertools
from collections.abc import Sequence

from rich.cells import cell_len

from jaxaccel.display.terminal import encodable, printable

_BLOCKS = " ▏▎▍▌▋▊▉█"
"""The block characters, indexed by their width in eighths."""
_ASCII_BLOCKS = str.maketrans(_BLOCKS, "    #####")


def bar(share: float, width: int = 12) -> str:
    """Returns a bar that fills `share` of `width` characters.

    Examples:
      >>> bar(0.5, width=5)
      '██▌'
    """
    whole, eighths = divmod(round(share * width * 8), 8)
    return _BLOCKS[8] * whole + _BLOCKS[eighths].strip()


def _for_stdout(cell: str) -> str:
    """Returns the cell in characters that standard output can encode. Without block characters, a bar is made of #."""
    is_bar = not cell.strip(_BLOCKS)
    if is_bar and encodable(_BLOCKS) != _BLOCKS:
        return cell.translate(_ASCII_BLOCKS)
    return encodable(cell)


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """A table that prints as aligned text in a terminal, and as HTML in a notebook.

    Attributes:
      title: the first line.
      columns: the name of each column. In HTML, an unnamed column after the first is styled for bars.
      rows: the cells of each row. They are shown with `str`.
      notes: the lines under the rows.
      numbers: the indices of the columns that are aligned to the right.
      has_total: whether the last row is a total, which is set apart.
      max_rows: how many rows a long table shows. It keeps the first and the last ones, and counts the rest.
      summary: the lines between the title and the rows.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()
    numbers: Sequence[int] = ()
    has_total: bool = False
    max_rows: int = 60
    summary: Sequence[str] = ()

    def text(self, heading: bool = True) -> str:
        """Formats the table for a terminal.

        Args:
          heading: whether to include the title, the summary and the names of the columns. Without them, the rows
            continue an earlier table.

        Returns:
          The lines of the table, in characters that standard output can encode.
        """
        cells = [[_for_stdout(cell) for cell in row] for row in self._cells()]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        rule = ["-" * widths[column] if name or column == 0 else "" for column, name in enumerate(cells[0])]
        cells = [cells[0], rule, *cells[1:-1], rule, cells[-1]] if self.has_total else [cells[0], rule, *cells[1:]]

        def padded(column: int, cell: str) -> str:
            space = " " * (widths[column] - cell_len(cell))
            return space + cell if column in self.numbers else cell + space

        lines = ["  ".join(itertools.starmap(padded, enumerate(row))).rstrip() for row in cells]
        lines = [*map(printable, (self.title, *self.summary)), *lines] if heading else lines[2:]
        return encodable("\n".join([*lines, *map(printable, self.notes)]))

    def html(self) -> str:
        """Formats the table for a notebook.

        Returns:
          An HTML `table` element, followed by a paragraph for each note. All the text in them is escaped.
        """
        cells = self._cells()
        rows = "".join(
            self._html_row(row, is_header=number == 0, is_total=self.has_total and number == len(cells) - 1)
            for number, row in enumerate(cells)
        )
        heading = html.escape(printable(self.title))
        heading += "".join(_html_element("div", line, "font-weight: normal;") for line in self.summary)
        caption = f'<caption style="text-align: left; caption-side: top; font-weight: bold;">{heading}</caption>'
        notes = "".join(_html_element("p", note, "margin: 0.3em 0;") for note in self.notes)
        return f'<table style="border-collapse: collapse">{caption}{rows}</table>{notes}'

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        return self.html()

    def _html_row(self, cells: Sequence[str], is_header: bool, is_total: bool) -> str:
        elements = []
        for column, (cell, name) in enumerate(zip(cells, self.columns, strict=True)):
            style = "padding: 0.15em 0.7em; white-space: pre;"
            if is_total:
                style += " font-weight: bold; border-top: 1px solid #999;"
            if column > 0 and not name:
                style += " color: #4c8fc4; font-family: monospace;"
            elements.append(_html_element("th" if is_header else "td", cell, style, align_right=column in self.numbers))
        return f"<tr>{''.join(elements)}</tr>"

    def _cells(self) -> list[list[str]]:
        """Returns the header and the rows that are shown, as printable text."""
        rows = list(self.rows)
        if len(rows) > self.max_rows + 1:
            half = self.max_rows // 2
            blanks = ["" for _ in self.columns[2:]]
            rows[half:-half] = [["...", f"{len(rows) - self.max_rows} more", *blanks]]
        return [[printable(str(cell)) for cell in row] for row in [self.columns, *rows]]


def _html_element(tag: str, text: str, style: str, align_right: bool = False) -> str:
    alignment = "right" if align_right else "left"
    return f'<{tag} style="text-align: {alignment}; {style}">{html.escape(printable(text))}</{tag}>'


class Tabular:
    """A base class that prints as its `table`, in a terminal and in a notebook."""

    def table(self) -> Table:
        """Shows the object as a table.

        Returns:
          The table that the object prints as.
        """
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()
