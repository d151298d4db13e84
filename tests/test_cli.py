import json
import re
import subprocess
import sys

import pytest

from jaxaccel.cli import DEFAULT_CLASSIFIER, main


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


def test_an_error_is_one_line_and_a_failure(tmp_path, capsys):
    assert main(["generate", "Hello", "--model", str(tmp_path)]) == 1
    assert capsys.readouterr() == ("", f"jaxaccel: error: {tmp_path} has no config.json\n")


@pytest.mark.slow
def test_a_quantized_classifier_reads_a_file_as_windows_saves_it(hub, tmp_path, capsys):
    out, file = str(tmp_path / "packed"), tmp_path / "texts.txt"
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
        ("generate Hi --model {}/utf16", "no GGUF file"),
        ("generate Hi --model {}/m-q4_0.gguf", "there is no file.*the nearest name is m-Q4_0.gguf"),
        ("generate Hi -m {}/m-Q4_0", "no such file or folder; the nearest name is m-Q4_0.gguf"),
        ("generate Hi -m {}", "name one GGUF file in it, such as .*m-Q4_0.gguf"),
        ("generate Hi -m somebody/model-GGUF/m-Q4_0.gguf", "must be downloaded first"),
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
