"""Tables for terminals and notebooks, and Graphviz source. In each, what a user named stays text."""

import dataclasses
import html
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

_MOST_ROWS = 60


def printable(text: str) -> str:
    """With line breaks, escape codes and other control characters spelled out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@dataclasses.dataclass(frozen=True)
class Table:
    """A long table shows its first and last rows."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()

    def text(self) -> str:
        cells = self._cells()
        widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        lines = ["  ".join(c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)) for row in cells]
        return "\n".join([printable(self.title), *map(str.rstrip, lines), *map(printable, self.notes)])

    def html(self) -> str:
        def element(tag: str, text: str) -> str:
            return f'<{tag} style="text-align: left">{html.escape(printable(text))}</{tag}>'

        rows = ("".join(element("td" if i else "th", cell) for cell in row) for i, row in enumerate(self._cells()))
        table = f"<table>{element('caption', self.title)}{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
        return table + "".join(element("p", note) for note in self.notes)

    def _cells(self) -> list[list[str]]:
        rows, half = list(self.rows), _MOST_ROWS // 2
        if len(rows) > _MOST_ROWS + 1:
            rows[half:-half] = [["...", f"{len(rows) - _MOST_ROWS} more", *[""] * (len(self.columns) - 2)]]
        return [[printable(str(cell)) for cell in row] for row in [self.columns, *rows]]


class Tabular:
    """Gives a class that has a `table` its forms for a terminal and for a notebook."""

    def table(self) -> Table:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()


def dot(nodes: Iterable[tuple[int, Sequence[str], bool]], edges: Iterable[tuple[int, int]]) -> str:
    """A directed graph. A node is its number, the lines of its label, and whether it is filled."""

    def escape(line: str) -> str:
        return printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    lines = ["digraph {", "  node [shape=box, fillcolor=lightblue];"]
    for number, label, filled in nodes:
        text = "\\n".join(map(escape, label))
        lines.append(f'  {number:d} [label="{text}"{", style=filled" if filled else ""}];')
    return "\n".join([*lines, *(f"  {start:d} -> {end:d};" for start, end in edges), "}", ""])
