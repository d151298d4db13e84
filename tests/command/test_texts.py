import csv
import io
import itertools
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxaccel.command.tables import MAX_CHARACTERS
from jaxaccel.command.texts import batches, read_texts


def read(folder, name, content, column=None, has_header=True, as_lines=False):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [text for _, text in read_texts(str(folder / name), column, has_header, as_lines)]


@given(
    rows=st.lists(st.tuples(*[st.text('ab,;\t|"\r\n é', max_size=6).map("x{}".format)] * 3), max_size=25),
    width=st.integers(1, 3),
    place=st.integers(0, 2),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_a_column_comes_back_as_it_was_written(tmp_path_factory, rows, width, place, delimiter, quoting, encoding):
    place %= width
    header = ["text" if index == place else f"other{index}" for index in range(width)]
    written = io.StringIO()
    writer = csv.writer(written, delimiter=delimiter, quoting=quoting)
    writer.writerows([header, *(row[:width] for row in rows)])
    texts = read(tmp_path_factory.mktemp("table"), "t.csv", written.getvalue().encode(encoding))
    assert texts == [row[place] for row in rows]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("t.csv", 'text\r\n"a, b"\r\nc\r\n', {}),
        ("t.csv", "text\na, b\n  \nc", {}),
        ("T.CSV", 'id, Text \r1, "a, b"\r2, c\r', {}),
        ("t.csv", "sep=;\nid;text\n1;a, b\n2;c\n", {}),
        ("t.csv", 'Reviews,\n,\nid,text\n1,"a, b"\n\n,\n2,c,\n', {}),
        ("t.csv", 'id,text\n1,"a, b"\nid,text\n2,c\n', {}),
        ("t.csv", 'Text,text\nx,"a, b"\ny,c\n', {}),
        ("t.tsv", "\treview\ttext\n0\ta, b\tx\n1\tc\ty\n", {"column": "review"}),
        ("t.txt", "id\treview\n1\ta, b\n2\tc\n", {"column": "review"}),
        ("t.tsv", "a, b\nc\n", {"has_header": False}),
        ("t.csv", '1,"a, b"\n2,c\n', {"has_header": False, "column": "2"}),
        ("t.csv", "a, b;1\nc;2\n", {"has_header": False, "column": "1"}),
        ("t.csv", "a, b\nc\n", {"as_lines": True}),
        ("t.txt", "\ufeffa, b\r\nc\r\n \r\n", {}),
    ],
)
def test_files_as_people_save_them_give_the_same_texts(tmp_path, name, content, options):
    assert read(tmp_path, name, content, **options) == ["a, b", "c"]


@pytest.mark.parametrize(
    "lines",
    [
        ["Good, really", "Bad, sadly"],
        ['"Great" is the word', '"Never again'],
        ["", "a", "", "b\u2028c"],
        ["text"],
        ["call me", "text", "write"],
        ["Mixed", "image, text", "sound, film"],
        ["[spoilers] he dies", "{sigh}"],
        [],
    ],
)
def test_plain_lines_stay_lines(tmp_path, lines):
    assert read(tmp_path, "t.txt", "\n".join(lines)) == lines


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("t.csv", "id;review\n1;a\n", {}, r"no column is named 'text'.*\['id', 'review'\]; give --column NAME"),
        ("t.csv", "a fine film\ndull\n", {}, "no column is named 'text'.*--no-header.*--lines"),
        ("t.csv", "1,fine\n2,text\n3,dull\n", {}, "no column is named 'text'"),
        ("t.csv", "", {}, "the first row is missing"),
        ("t.csv", "text,text\na,b\n", {}, "2 columns are named 'text'"),
        ("t.csv", 'id,text\n1,"a\nb"\n2,c, d\n', {}, "2 columns, and line 4 has 3; .* in quotes"),
        ("t.csv", "id,text\n1,a\nb\n", {}, "2 columns, and line 3 has 1"),
        ("t.tsv", 'id\ttext\n1\t"a\n2\tb\n', {}, "the row on line 2 cannot be read"),
        ("t.csv", "1,a\n", {"has_header": False}, "--column must be a number from 1 to 2"),
        ("t.csv", "1;a, b\n2;c, d\n", {"has_header": False, "column": "2"}, "could be separated by any of"),
        ("t.txt", "id\tReview text\n1\ta\n", {}, "starts like a table.*--column NAME, or --lines"),
        ("t.txt", 'text\n"a, b"\n', {}, "starts like a table"),
        ("t.jsonl", '{"text": "a"}\n', {}, "JSON is not read"),
        ("stdin", '{"text": "a"}\n{"text": "b"}\n', {}, "JSON is not read"),
        ("stdin", '[\n  {\n    "text": "a"\n  }\n]\n', {}, "JSON is not read"),
        ("stdin", '[\n  "a",\n  "b"\n]\n', {}, "JSON is not read"),
        ("stdin", "Reviews of May\n\nid,text\n1,a\n", {}, "starts like a table"),
        ("stdin", "sep=;\nid;text\n1;a\n", {}, "starts like a table"),
        ("t.csv", "text\na\ncafé\n".encode("cp1252"), {}, "line 3 is not UTF-8"),
        ("t.txt", "a\n".encode("utf-16-le"), {}, "line 1 holds a zero byte"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused(tmp_path, name, content, options, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        read(tmp_path, name, content, **options)


@pytest.mark.parametrize("others", [[], ["1"]])
def test_an_empty_cell_is_a_text_so_that_results_line_up_with_rows(tmp_path, others):
    written = io.StringIO()
    csv.writer(written).writerows([text, *others] for text in ("text", "a", "", "b"))
    assert read(tmp_path, "t.csv", written.getvalue() + "\n") == ["a", "", "b"]


def test_a_line_or_cell_has_a_limit(tmp_path):
    longest = "a" * MAX_CHARACTERS
    assert read(tmp_path, "t.csv", f"text\r\n{longest}\r\nb") == [longest, "b"]
    with pytest.raises(ValueError, match="line 2 is over the limit of 1,048,576"):
        read(tmp_path, "t.txt", f"b\n{longest}a\n")
    with pytest.raises(ValueError, match=r"line 2 cannot be read .*limit"):
        read(tmp_path, "t.csv", f'text\n"b\n{longest}\n"')


@pytest.mark.parametrize("column", [None, "text"])
@pytest.mark.parametrize("length", [10, 10_000])
def test_a_batch_reads_only_a_little_of_the_input(monkeypatch, column, length):
    source = io.BytesIO(b"text\n" * bool(column) + (b"a" * length + b"\n") * (4_000_000 // length))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(source))
    pending = batches(read_texts("-", column, has_header=True, as_lines=False))
    first, second = itertools.islice(pending, 2)
    assert second[0] == (first[-1][0] + 1, "a" * length) and source.tell() < 1_000_000
