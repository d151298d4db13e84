import io
import json
import re
import stat
import subprocess
import sys

import pytest

import jaxaccel as ja
from jaxaccel import cli
from jaxaccel.cli import DEFAULT_CLASSIFIER, main
from jaxaccel.command import texts
from tests import one_word
from tests.command.models import write_classifier, write_generator


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return ja.text_classification(write_classifier(tmp_path_factory.mktemp("classifier")), "float32")


@pytest.fixture
def classify(classifier, monkeypatch):
    """Runs the command on one loaded model, in batches of two texts."""
    monkeypatch.setattr(cli, "text_classification", lambda *_, **__: classifier)
    monkeypatch.setattr(texts, "_BATCH_TEXTS", 2)
    return lambda *arguments: main(["classify", "-m", "tiny", *map(str, arguments)])


@pytest.mark.slow
def test_generate_answers_on_stdout_and_reports_on_stderr(hub_model):
    command = [sys.executable, "-m", "jaxaccel", "generate", "What is the capital of France?", "--max-new-tokens", "7"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "The capital of France is Paris.\n"
    assert "100%" in result.stderr
    assert re.search(r"7 tokens.* tokens/s with compiling; weights: 1\d\d\.\d MB \(int8\)", result.stderr)


@pytest.mark.slow
def test_raw_continues_the_text(hub_model, capsys):
    assert main(["generate", "1, 2, 3,", "--raw", "--weights", "float32", "--max-new-tokens", "3"]) == 0
    assert capsys.readouterr().out == " 4,\n"


def test_generate_takes_a_system_message_and_a_prompt_from_standard_input(tmp_path, monkeypatch, capsys):
    def run(data, *options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        assert main(["generate", "-", "-m", str(tmp_path), "--weights", "float32", *options]) == 1
        return capsys.readouterr().err

    one_word.write(tmp_path, "yes", template="{{ raise_exception(messages | tojson) }}")
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "one\n\ntwo"}]
    assert json.dumps(chat) in run("one\r\n\r\ntwo\r\n".encode("utf-8-sig"), "--system", "Be brief.")
    assert "standard input: line 1 is not UTF-8" in run("one".encode("utf-16"))
    assert "standard input: it holds no prompt" in run(b" \n")
    assert "--raw leaves that out" in run(b"one", "--system", "Be brief.", "--raw")


def test_an_error_is_one_line_and_a_failure(tmp_path, capsys):
    assert main(["generate", "Hello", "--model", str(tmp_path)]) == 1
    assert capsys.readouterr() == ("", f"jaxaccel: error: {tmp_path} has no config.json\n")


@pytest.mark.slow
def test_a_quantized_classifier_reads_a_file_as_windows_saves_it(hub, tmp_path, capsys):
    out = str(tmp_path / "packed")
    file = tmp_path / "texts.txt"
    assert main(["quantize", hub(DEFAULT_CLASSIFIER), out]) == 0 and "267.8 MB -> 7" in capsys.readouterr().out
    file.write_bytes("a fine\u2028film\r\n\r\ndull \x1b[31m\r\n \r\n".encode("utf-8-sig"))
    assert main(["classify", "--model", out, "--file", str(file), "--json"]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [row["text"] for row in rows] == ["a fine\u2028film", "", "dull \x1b[31m"]
    assert (rows[0]["label"], rows[2]["label"]) == ("POSITIVE", "NEGATIVE") and len(rows[0]["scores"]) == 2
    assert main(["classify", "--model", out, "dull \x1b[31m"]) == 0
    assert re.search(r"NEGATIVE +0\.9\d+ +dull \\x1b", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("classify", "either texts or --file"),
        ("classify --file {}/utf16", "not UTF-8"),
        ("classify fine --column text", "for a --file that is a table"),
        ("classify --file {}/utf16 --lines --no-header", "--lines is for any other"),
        ("generate Hi --model {}/utf16", "no GGUF file"),
        ("generate Hi --model {}/m-q4_0.gguf", "there is no file.*the nearest name is m-Q4_0.gguf"),
        ("generate Hi -m {}/m-Q4_0", "no such file or folder; the nearest name is m-Q4_0.gguf"),
        ("generate Hi -m {}", "name one GGUF file in it, such as .*m-Q4_0.gguf"),
        ("generate Hi -m somebody/model-GGUF/m-Q4_0.gguf", "OWNER/REPOSITORY:Q4_K_M"),
        ("generate {}/m-Q4_0.gguf", "--model MODEL"),
        ("generate Why is that", "one prompt, in quotes"),
        ("quantize {model} {}/out.gguf", "a folder and no GGUF file"),
        ("generate Hi --device cuda:7", "there is no device 'cuda:7'; this machine has .*cpu"),
        ("generate Hi --top-p 2", "top_p must be"),
    ],
)
def test_mistakes_are_named_in_one_line(tmp_path, tiny_model, capsys, arguments, message):
    (tmp_path / "utf16").write_text("a fine film", "utf-16")
    (tmp_path / "m-Q4_0.gguf").touch()
    assert main(arguments.format(tmp_path, model=tiny_model).split()) == 1
    assert re.fullmatch(f"jaxaccel: error: .*{message}.*\n", capsys.readouterr().err)


def test_devices_prints_a_table(capsys):
    assert main(["devices"]) == 0 and re.search(r"cpu .* GB .* yes +native \w+ +float32", capsys.readouterr().out)


def test_a_table_is_classified_in_batches_as_it_would_be_whole(classify, classifier, tmp_path, capsys):
    reviews = ["a, b", "c\nd", "e", "f g", "h"]
    (tmp_path / "in.csv").write_text('id,review\n1,"a, b"\n2,"c\nd"\n3,e\n4,f g\n5,h\n')
    assert classify("--file", tmp_path / "in.csv", "--column", "review", "--json") == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [row["text"] for row in rows] == reviews
    for row, labels in zip(rows, classifier(reviews), strict=True):
        assert row["scores"] == pytest.approx({label.label: label.score for label in labels}, abs=1e-5)

    assert classify("--file", tmp_path / "in.csv", "--column", "review") == 0
    _, header, _, *lines = capsys.readouterr().out.splitlines()
    assert [line[header.index("text") :] for line in lines] == ["a, b", r"c\nd", "e", "f g", "h"]


def test_classes_that_share_a_name_show_the_best_score_in_json(tmp_path, capsys):
    config = json.loads((write_classifier(tmp_path) / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"id2label": dict.fromkeys("012", "same")}))
    assert main(["classify", "a b", "--model", str(tmp_path), "--weights", "float32", "--json"]) == 0
    row = json.loads(capsys.readouterr().out)
    assert row["scores"] == {"same": row["score"]}


def test_a_text_that_is_too_long_is_named_by_its_line(classify, tmp_path, capsys):
    (tmp_path / "in.csv").write_text('text\n"a\nb"\nc\nd\n' + "e " * 50)
    assert classify("--file", tmp_path / "in.csv") == 1
    assert "in.csv: the text on line 6 has 52 tokens" in capsys.readouterr().err


def test_output_is_spelled_out_where_stdout_lacks_a_character(classify, tiny_model, tmp_path, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr(sys, "stdout", stdout)
    assert classify("a ✅") == 0
    assert main(["quantize", str(tiny_model), str(tmp_path / "é\x1b"), "--weights", "float32"]) == 0
    assert re.search(rb"a \\u2705\n.*/\\xe9\\x1b: ", stdout.buffer.getvalue())


def test_a_wrong_argument_is_quoted_without_its_escape_codes(capsys):
    with pytest.raises(SystemExit):
        main(["devices", "\x1b[31m"])
    assert r"unrecognized arguments: \x1b[31m" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(("is_terminal", "expected"), [(True, r"\x1b[31m"), (False, "\x1b[31m")])
def test_an_answer_reaches_a_terminal_without_its_escape_codes(tmp_path, monkeypatch, capsys, is_terminal, expected):
    model = write_generator(tmp_path, word="{}\x1b[31m")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    assert main(["generate", "5\x1b[31m", "-m", str(model), "--max-new-tokens", "1", "--weights", "float32"]) == 0
    assert re.fullmatch(rf" ?\d+{re.escape(expected)}\n", capsys.readouterr().out)


def test_the_copy_of_a_private_model_is_private(tmp_path):
    source = tmp_path / "source"
    source.mkdir(0o700)
    assert main(["quantize", str(write_classifier(source)), str(tmp_path / "out"), "--weights", "float32"]) == 0
    written = [tmp_path / "out", *(tmp_path / "out").iterdir()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in written} == {0o700, 0o600}
