import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1] / "jaxaccel"
# From the top down. A folder imports only from itself and from rows below its own.
ROWS = [
    ["__main__", "__init__"],
    ["cli"],
    ["command"],
    ["text"],
    ["checkpoints"],
    ["models", "profiling"],
    ["pipeline"],
    ["memory"],
    ["calibration", "tape", "training"],
    ["tracing", "runtime"],
    ["kernels"],
    ["formats"],
    ["display"],
]
ROW_OF = {name: row for row, names in enumerate(ROWS) for name in names}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_folders_import_only_from_below_and_nothing_private_of_jax():
    files = list(ROOT.rglob("*.py"))
    assert files
    for file in files:
        own = file.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imports(file):
            package, folder, *_ = [*name.split("."), "__init__"]
            assert not folder.startswith("_src"), f"{file} imports {name}"
            assert package != "jaxaccel" or folder == own or ROW_OF[folder] > ROW_OF[own], f"{file} imports {name}"


def test_importing_loads_no_extra_and_starts_no_device():
    # JAX refuses to change the device count once a device has started.
    code = """
import sys, jax, jaxaccel
jax.config.update("jax_num_cpu_devices", 3)
print(jax.device_count("cpu"), *{"transformers", "huggingface_hub", "gguf", "matplotlib", "torch"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "3\n"
