import re
import subprocess
import sys

from jaxaccel.cli import main


def test_generate_answers_on_stdout_and_reports_on_stderr(hub_model):
    command = [sys.executable, "-m", "jaxaccel", "generate", "What is the capital of France?", "--max-new-tokens", "7"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "The capital of France is Paris.\n"
    assert "100%" in result.stderr and re.search(r"7 tokens.* tokens/s; weights: 1\d\d\.\d MB", result.stderr)


def test_raw_continues_the_text(hub_model, capsys):
    assert main(["generate", "1, 2, 3,", "--raw", "--weights", "float32", "--max-new-tokens", "3"]) == 0
    assert capsys.readouterr().out == " 4,\n"


def test_an_error_is_one_line_and_a_failure(tmp_path, capsys):
    assert main(["generate", "Hello", "--model", str(tmp_path)]) == 1
    assert capsys.readouterr() == ("", f"jaxaccel: error: {tmp_path} has no config.json\n")
