"""The texts that the command reads: a prompt, or those of a file, from its lines or from a column of a table."""

import contextlib
import io
import itertools
import re
import sys
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from jaxaccel.command import tables

Text = tuple[int, str]
"""The number of the line on which a text starts, and the text."""
_BATCH_TEXTS = 2048
_BATCH_CHARACTERS = 1 << 18
MAX_PROMPT_CHARACTERS = 1 << 24
_HEAD_LINES = 20
"""So many lines show whether a file is a table, and where its header is."""
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^\n]*"\s*[,\]]')  # objects, or a list of texts
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # Bytes that are not UTF-8 are decoded to these surrogates.


def read_texts(name: str, column: str | None, has_header: bool, as_lines: bool) -> Iterator[Text]:
    """Yields the texts of a file, and holds only a few at a time.

    Args:
      name: the file, or "-" for standard input.
      column: the name of a table's column. Without a header, columns are named 1, 2 and so on.
      has_header: whether a table has a row that names its columns.
      as_lines: whether each line is a text, whatever the file looks like.
    """
    suffix = Path(name).suffix.lower()
    try:
        with contextlib.closing(_read_lines(name)) as rest:
            head = list(itertools.islice(rest, _HEAD_LINES))
            lines = itertools.chain(head, rest)
            if as_lines:
                yield from _line_texts(lines)
            elif not has_header:
                yield from tables.read_column(lines, tables.layout_without_header(head, column, suffix))
            elif column is not None or suffix in tables.SUFFIXES:
                yield from tables.read_column(lines, tables.layout_from_header(head, column))
            elif suffix in _JSON_SUFFIXES or _JSON_START.match("".join(head)):
                raise ValueError(f"JSON is not read; save the texts as CSV, or give {tables.AS_LINES}")
            elif tables.starts_like_table(head):
                raise ValueError(f"it starts like a table with a header; give --column NAME, or {tables.AS_LINES}")
            else:
                yield from _line_texts(lines)
    except ValueError as error:
        raise ValueError(f"{describe(name)}: {error}") from None


def read_prompt() -> str:
    """Returns the text on standard input, with plain line breaks and without those at its end."""
    prompt = io.StringIO(newline=None)
    try:
        for line in _read_lines("-"):
            prompt.write(line)
            if prompt.tell() > MAX_PROMPT_CHARACTERS:
                raise ValueError(f"it is over the limit of {MAX_PROMPT_CHARACTERS:,} characters")
        if not prompt.getvalue().strip():
            raise ValueError("it holds no prompt")
    except ValueError as error:
        raise ValueError(f"{describe('-')}: {error}") from None
    return prompt.getvalue().rstrip("\n")


def describe(name: str) -> str:
    """Returns what messages call the file."""
    return "standard input" if name == "-" else name


def batches(texts: Iterable[Text]) -> Iterator[list[Text]]:
    """Yields the texts in order, in lists of bounded size. No texts give one empty list."""
    batch: list[Text] = []
    characters = 0
    for line, text in texts:
        if len(batch) == _BATCH_TEXTS or characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
        batch.append((line, text))
        characters += len(text)
    yield batch


def _read_lines(name: str) -> Generator[str, None, None]:
    """Yields each line with its line break, which `csv` needs."""
    if name == "-" and sys.stdin is None:
        raise ValueError("it is closed")
    binary = sys.stdin.buffer if name == "-" else open(name, "rb")  # noqa: SIM115 (the wrapper closes it)
    limit = tables.MAX_CHARACTERS
    with io.TextIOWrapper(binary, "utf-8-sig", "surrogateescape", newline="") as file:
        for number, line in enumerate(iter(lambda: file.readline(limit + len("\r\n")), ""), 1):
            if _NOT_UTF8.search(line):
                raise ValueError(f"line {number} is not UTF-8; save the file as text or CSV in UTF-8")
            if "\0" in line:
                raise ValueError(f"line {number} holds a zero byte, as UTF-16 does; save the file in UTF-8")
            if len(line.rstrip("\r\n")) > limit:
                raise ValueError(f"line {number} is over the limit of {limit:,} characters")
            yield line


def _line_texts(lines: Iterable[str]) -> Iterator[Text]:
    """A blank line before the last text is an empty text, so that results and lines have the same numbers."""
    previous = 0
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield from ((blank, "") for blank in range(previous + 1, number))
            yield number, line.rstrip("\r\n")
            previous = number
