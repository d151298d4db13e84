"""Each way to install jaxaccel, outside the checkout, in an environment that has only the core dependencies.

These need git and a package index. With `CMAKE_CXX_COMPILER_LAUNCHER=ccache`, the builds share their objects.
"""

import email
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.installs
ROOT = Path(__file__).parents[1]
JOB = ROOT / "tests/installed_job.py"
UV = [sys.executable, "-m", "uv"]
JUNK = [
    ".venv/pyvenv.cfg",
    "build/CMakeCache.txt",
    "dist/old.whl",
    "jaxaccel/__pycache__/cli.cpython-311.pyc",
    "jaxaccel/kernels/cpu/_native.so",
    "notebooks/.ipynb_checkpoints/tape-checkpoint.ipynb",
]


def run(folder, *command, fails=False, **variables):
    """The same relative paths in every build let ccache know a file again."""
    own = {"TMPDIR": folder, "CCACHE_BASEDIR": folder, "SKBUILD_BUILD_DIR": "build/wheel", "JAX_PLATFORMS": "cpu"}
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=folder, env=inherited | own | variables, capture_output=True, text=True)
    assert result.returncode == fails, result.stdout + result.stderr
    return result


def unpacked(sdist, folder):
    with tarfile.open(sdist) as archive:
        archive.extractall(folder, filter="data")
    return folder / sdist.name.removesuffix(".tar.gz")


@pytest.fixture(scope="module")
def files():
    return {name for name in run(ROOT, "git", "ls-files").stdout.splitlines() if (ROOT / name).exists()}


@pytest.fixture(scope="module")
def clone(files, tmp_path_factory):
    """A repository of the tracked files as they are now, with what work leaves lying in one."""
    folder = tmp_path_factory.mktemp("clone")
    for name in [*files, *JUNK]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes((ROOT / name).read_bytes() if name in files else b"junk")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(folder, *git, *command)
    return folder


@pytest.fixture(scope="module")
def sdist(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(folder, *UV, "build", "--python", sys.executable, "--sdist", "--out-dir", folder, clone)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="module")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(folder, *UV, "build", "--python", sys.executable, "--wheel", "--out-dir", folder, unpacked(sdist, folder))
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def core(wheel, tmp_path_factory):
    """An environment with what the wheel asks for, and nothing else."""
    folder = tmp_path_factory.mktemp("core")
    run(folder, *UV, "venv", "--python", sys.executable, "env")
    run(folder, *UV, "pip", "install", "--python", "env", wheel)
    return folder / "env"


@pytest.fixture
def python(core, tmp_path):
    """That of the core environment, without jaxaccel."""
    run(tmp_path, *UV, "pip", "uninstall", "--python", core, "jaxaccel")
    assert not list(core.glob("lib/*/site-packages/jaxaccel*"))
    return core / "bin/python"


def pip_install(python, target, folder):
    run(folder, sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-compile", target)


def main_job(python, folder):
    result = run(folder, python, shutil.copy(JOB, folder))
    seen = json.loads(result.stdout)
    assert Path(seen["file"]).is_relative_to(python.parents[1])
    assert 0 < seen["error"] < 0.02 and seen["size"] < 0.3
    return seen, result.stderr


def test_the_sdist_holds_the_tracked_files_and_no_junk(sdist, files):
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    assert held == {name for name in files if not name.startswith(".")} | {"PKG-INFO"}


def test_the_wheel_holds_the_package_its_library_and_its_licence(wheel, files):
    with zipfile.ZipFile(wheel) as archive:
        held = {re.sub(r".*\.dist-info/", "", name): archive.read(name) for name in archive.namelist()}
    package = {name for name in files if name.startswith("jaxaccel/") and name.endswith(".py")}
    extra = {"jaxaccel/py.typed", "jaxaccel/kernels/cpu/_native.so"}
    described = {"METADATA", "WHEEL", "RECORD", "entry_points.txt", "licenses/LICENSE"}
    assert {name for name in held if not name.endswith("/")} == package | extra | described
    assert held["licenses/LICENSE"] == (ROOT / "LICENSE").read_bytes()
    assert "-py3-none-" in wheel.name and not wheel.name.endswith("-any.whl")

    metadata = email.message_from_string(held["METADATA"].decode())
    assert (metadata["License-Expression"], metadata["Requires-Python"]) == ("Apache-2.0", ">=3.11")
    assert metadata["Description-Content-Type"] == "text/markdown" and metadata.get_payload().startswith("# jaxaccel")
    assert set(metadata.get_all("Provides-Extra")) == {"text", "plot", "notebooks", "dev"}
    always = {r.name for r in map(Requirement, metadata.get_all("Requires-Dist")) if r.marker is None}
    assert always == {
        "jax",
        "chex",
        "flatbuffers",
        "flax",
        "numpy",
        "optax",
        "safetensors",
        "scipy",
        "threadpoolctl",
        "rich",
    }


@pytest.mark.parametrize("source", ["sdist", "wheel", "clone"])
def test_an_install_runs_the_main_job_on_the_native_kernels(source, python, request, tmp_path):
    path = request.getfixturevalue(source)
    pip_install(python, f"git+{path.as_uri()}" if source == "clone" else path, tmp_path)
    seen, said = main_job(python, tmp_path)
    assert seen["kernels"].startswith("native ") and seen["native_calls"] == 2
    assert "Warning" not in said


def test_an_install_without_a_compiler_runs_on_xla_and_says_so(python, sdist, tmp_path):
    # With nothing on the PATH, the build also has to fetch its own CMake.
    bare = {"PATH": str(python.parent), "CC": "", "CXX": ""}
    run(tmp_path, *UV, "pip", "install", "--python", python, "--no-deps", unpacked(sdist, tmp_path), **bare)
    seen, said = main_job(python, tmp_path)
    assert (seen["kernels"], seen["native_calls"]) == ("xla", 0)
    assert said.count("without its native kernels") == 1 and "GCC or Clang" in said


@pytest.mark.parametrize(
    ("extra", "code"),
    [
        ("text", "ja.text_generation('HuggingFaceTB/SmolLM2-135M-Instruct')"),
        ("text", "ja.text_classification('distilbert/distilbert-base-uncased-finetuned-sst-2-english')"),
        ("plot", "ja.trace_tape(lambda w: w @ w, np.eye(4)).roofline((1e12, 1e10)).plot()"),
    ],
)
def test_a_missing_extra_gives_its_install_command(extra, code, python, wheel, tmp_path):
    pip_install(python, wheel, tmp_path)
    said = run(tmp_path, python, "-c", f"import jaxaccel as ja, numpy as np; {code}", fails=True).stderr
    assert re.match(rf"ModuleNotFoundError: .*pip install .\.\[{extra}\]", said.splitlines()[-1])


def test_the_command_works_without_extras_and_names_the_one_that_it_needs(python, wheel, tmp_path):
    pip_install(python, wheel, tmp_path)
    command = python.with_name("jaxaccel")
    cache = {"JAXACCEL_CACHE_DIR": tmp_path}
    assert "native " in run(tmp_path, command, "devices", **cache).stdout
    said = run(tmp_path, command, "generate", "Hello", fails=True, **cache).stderr
    assert re.fullmatch(r"jaxaccel: error: .*pip install .\.\[text\].\n", said)
