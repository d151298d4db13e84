"""Graphviz source, with users' names escaped so that they stay plain text."""

from collections.abc import Iterable, Sequence

from jaxaccel.display.terminal import printable


def dot(nodes: Iterable[tuple[int, Sequence[str], bool]], edges: Iterable[tuple[int, int]]) -> str:
    """Returns the DOT source of a directed graph. A node is its number, its label's lines, and whether it is filled."""

    def escape(line: str) -> str:
        return printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    style = 'node [shape=box, fontname=Helvetica, color=gray55, fillcolor="#d6e9f7"]; edge [color=gray40];'
    lines = ["digraph {", f"  {style}"]
    for number, label, filled in nodes:
        text = "\\n".join(map(escape, label))
        lines.append(f'  {number:d} [label="{text}"{", style=filled" if filled else ""}];')
    return "\n".join([*lines, *(f"  {start:d} -> {end:d};" for start, end in edges), "}", ""])
