import io
import sys

import pytest

from jaxaccel.display.table import Table, bar
from jaxaccel.display.terminal import printable_prose, warn


def test_a_warning_is_one_line_without_escape_codes_at_its_caller():
    with pytest.warns(UserWarning) as seen:
        warn("w\x1b[31m\n\x9b\u202e")
    assert str(seen[0].message) == r"w\x1b[31m\n\x9b\u202e" and seen[0].filename == __file__


def test_prose_keeps_its_lines_and_joiners():
    assert printable_prose("a\n\t👩\u200d💻\x1b]0;\x07\r") == "a\n\t👩\u200d💻" + r"\x1b]0;\x07\r"


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        ("utf-8", ["✅", "name  share", "----  -----", "é✅   ██▌", "✅"]),
        ("cp1252", [r"\u2705", "name     share", "-------  -----", r"é\u2705  ###", r"\u2705"]),
        ("ascii", [r"\u2705", "name        share", "----------  -----", r"\xe9\u2705  ###", r"\u2705"]),
    ],
)
def test_a_table_prints_in_line_in_any_encoding(monkeypatch, encoding, expected):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stdout", stdout)
    table = Table("✅", ("name", "share"), [("é✅", bar(0.5, width=5))], notes=["✅"])
    print(table, flush=True)
    assert stdout.buffer.getvalue().decode(encoding).splitlines() == expected
    assert "é✅" in table.html()
