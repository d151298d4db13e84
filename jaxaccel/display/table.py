"""Tables for terminals and notebooks, in which what a user named stays text."""

import dataclasses
import html
import itertools
from collections.abc import Sequence

from rich.cells import cell_len

from jaxaccel.display.terminal import encodable, printable

_BLOCKS = " ▏▎▍▌▋▊▉█"
"""By their width in eighths."""
_ASCII_BLOCKS = str.maketrans(_BLOCKS, "    #####")


def bar(share: float, width: int = 12) -> str:
    """Returns a bar that fills `share` of `width` characters.

    >>> bar(0.5, width=5)
    '██▌'
    """
    whole, eighths = divmod(round(share * width * 8), 8)
    return _BLOCKS[8] * whole + _BLOCKS[eighths].strip()


def _for_stdout(cell: str) -> str:
    """Returns the cell in characters that standard output has. Where it lacks blocks, a bar is made of #."""
    is_bar = not cell.strip(_BLOCKS)
    if is_bar and encodable(_BLOCKS) != _BLOCKS:
        return cell.translate(_ASCII_BLOCKS)
    return encodable(cell)


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """A long table shows its first and last rows. The columns in `numbers` are set to the right.

    `summary` comes under the title, and `notes` under the rows.
    """

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()
    numbers: Sequence[int] = ()
    has_total: bool = False
    most_rows: int = 60
    summary: Sequence[str] = ()

    def text(self, heading: bool = True) -> str:
        """Returns the table for standard output. Without `heading`, its rows continue an earlier table."""
        cells = [[_for_stdout(cell) for cell in row] for row in self._cells()]
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        rule = ["-" * width * bool(name or not i) for i, (width, name) in enumerate(zip(widths, cells[0], strict=True))]
        cells = [cells[0], rule, *cells[1:-1], rule, cells[-1]] if self.has_total else [cells[0], rule, *cells[1:]]

        def padded(column: int, cell: str) -> str:
            space = " " * (widths[column] - cell_len(cell))
            return space + cell if column in self.numbers else cell + space

        lines = ["  ".join(itertools.starmap(padded, enumerate(row))).rstrip() for row in cells]
        lines = [*map(printable, (self.title, *self.summary)), *lines] if heading else lines[2:]
        return encodable("\n".join([*lines, *map(printable, self.notes)]))

    def html(self) -> str:
        def element(tag: str, text: str, style: str = "", right: bool = False) -> str:
            style = f"text-align: {'right' if right else 'left'}; {style}"
            return f'<{tag} style="{style.strip()}">{html.escape(printable(text))}</{tag}>'

        cells, rows = self._cells(), []
        for number, row in enumerate(cells):
            style = "padding: 0.15em 0.7em; white-space: pre;"
            if self.has_total and number == len(cells) - 1:
                style += " font-weight: bold; border-top: 1px solid #999;"
            tag, color = "td" if number else "th", " color: #4c8fc4; font-family: monospace;"
            styles = (style + color * (not name and column > 0) for column, name in enumerate(self.columns))
            rows.append(
                "".join(element(tag, c, s, i in self.numbers) for i, (c, s) in enumerate(zip(row, styles, strict=True)))
            )
        heading = html.escape(printable(self.title))
        heading += "".join(element("div", line, "font-weight: normal;") for line in self.summary)
        caption = f'<caption style="text-align: left; caption-side: top; font-weight: bold;">{heading}</caption>'
        table = (
            f'<table style="border-collapse: collapse">{caption}{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'
        )
        return table + "".join(element("p", note, "margin: 0.3em 0;") for note in self.notes)

    __repr__, _repr_html_ = text, html

    def _cells(self) -> list[list[str]]:
        rows, half = list(self.rows), self.most_rows // 2
        if len(rows) > self.most_rows + 1:
            rows[half:-half] = [["...", f"{len(rows) - self.most_rows} more", *[""] * (len(self.columns) - 2)]]
        return [[printable(str(cell)) for cell in row] for row in [self.columns, *rows]]


class Tabular:
    """Gives a class that has a `table` its forms for a terminal and for a notebook."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()
