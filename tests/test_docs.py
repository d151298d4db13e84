"""The README and the manual, used as a reader would use them."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from jaxaccel.checkpoints import folder, gguf_file, huggingface, rotary
from jaxaccel.cli import DEFAULT_CLASSIFIER, DEFAULT_MODEL
from jaxaccel.command import tables, texts
from jaxaccel.formats.static import MAX_AXES
from jaxaccel.kernels.programs import MAX_INPUTS
from jaxaccel.models.checks import MAX_SIZE
from jaxaccel.text import template_process
from jaxaccel.text.generation import LONGEST_SEQUENCE
from jaxaccel.training.optimizer import MAX_SEED, MAX_WARMUP_STEPS
from jaxaccel.training.split.values import SMALL

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
NOT_RUN = {
    "make demo": "installs, and then runs `jaxaccel generate` as the README's own example does",
    "make test": "runs the tests themselves",
    "python -m benchmarks.accelerator": "needs a GPU or TPU",
}


def blocks(page, language):
    return [code for found, code in BLOCK.findall(page.read_text()) if found == language]


def commands(page):
    lines = (line for block in blocks(page, "sh") for line in block.splitlines())
    return [shlex.split(line, comments=True) for line in lines if not line.startswith(tuple(NOT_RUN))]


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\(.*?\)", "", prose(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """The pages share compiled programs, which saves time and changes no result."""
    cache = tmp_path_factory.mktemp("cache")
    inherited = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    return inherited | {
        "PYTHONPATH": str(ROOT),
        "JAXACCEL_CACHE_DIR": str(cache),
        "JAX_COMPILATION_CACHE_DIR": str(cache / "programs"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }


@pytest.fixture
def python(tmp_path, environment, hub):
    """Runs Python in an empty folder, with none of the tests' own settings of JAX."""

    def run(*args, text):
        if DEFAULT_MODEL in text or "generate" in args:
            hub(DEFAULT_MODEL)
        if DEFAULT_CLASSIFIER in text:
            hub(DEFAULT_CLASSIFIER)
        done = subprocess.run([sys.executable, *args], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert not re.search("JaxaccelWarning|UserWarning|jaxaccel: warning", done.stderr), done.stderr
        return done.stdout

    return run


@pytest.mark.slow
@each([page for page in PAGES if blocks(page, "python")])
def test_the_python_of_a_page_runs_as_one_script(page, python, tmp_path):
    script = "\n".join(blocks(page, "python"))
    (tmp_path / "example.py").write_text(script)
    python("example.py", text=script)


@pytest.mark.slow
@each([page for page in PAGES if commands(page)])
def test_the_commands_of_a_page_run_in_order(page, python):
    for command in commands(page):
        assert python("-m", *command, text=" ".join(command)).strip()


def test_no_example_escapes_the_tests():
    for page in PAGES:
        assert {language for language, _ in BLOCK.findall(page.read_text())} <= {"python", "sh", "text"}, page
        assert all(command[0] == "jaxaccel" for command in commands(page)), f"{page} has a command that is not listed"


@each(PAGES)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@each(PAGES)
def test_source_files_that_a_page_names_exist(page):
    for name in re.findall(r"`((?:\w+/)+[\w-]+\.(?:py|h|cc))`", prose(page)):
        assert (ROOT / name).exists() or (ROOT / "jaxaccel" / name).exists(), name


def test_the_readme_leads_to_every_page_and_notebook():
    for file in (*PAGES[1:], *ROOT.glob("notebooks/*.ipynb")):
        assert f"({file.relative_to(ROOT).as_posix()})" in prose(PAGES[0])


def test_the_stated_limits_are_those_of_the_code():
    text = (ROOT / "docs" / "limits.md").read_text()
    rows = re.findall(r"^\| .* \| ([\d,]+)( MiB)? \|$", text, re.MULTILINE)
    assert [int(number.replace(",", "")) * (2**20 if unit else 1) for number, unit in rows] == [
        gguf_file.MAX_ENTRIES,
        gguf_file.MAX_ITEMS,
        gguf_file.MAX_HEADER_BYTES,
        folder.MAX_JSON_BYTES,
        MAX_SIZE,
        rotary.MAX_FEATURES,
        huggingface.MAX_LABELS,
        MAX_AXES,
        LONGEST_SEQUENCE,
        MAX_SEED,
        MAX_WARMUP_STEPS,
        SMALL,
        tables.MAX_CHARACTERS,
        texts.MAX_PROMPT_CHARACTERS,
        template_process.MAX_BYTES,
        template_process.MAX_ADDED_CHARACTERS,
    ]
    assert f"| {template_process.MAX_SECONDS} seconds |" in text
    assert f"over {MAX_INPUTS:,} inputs" in text
