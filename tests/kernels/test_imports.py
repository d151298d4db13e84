import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[2]


def imported_names(file):
    """Yields what a file imports anywhere, also inside a function."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_modules_of_formats_or_kernels_import_each_other():
    files = [file for folder in ("formats", "kernels") for file in (ROOT / "jaxaccel" / folder).rglob("*.py")]
    graph = {".".join(file.relative_to(ROOT).with_suffix("").parts): set(imported_names(file)) for file in files}
    # These are imported by a computed name.
    graph["jaxaccel.formats.spec"] |= {name for name in graph if ".fitted." in name}
    for entry in ("jaxaccel.kernels.pallas.matmul", "jaxaccel.kernels.pallas.attention"):
        graph[entry] |= {name for name in graph if name.startswith(f"{entry}_")}
    graphlib.TopologicalSorter(graph).prepare()
