"""The notebooks: that they run cleanly, and that what their prose claims holds for what they compute."""

import re
from pathlib import Path

import matplotlib.font_manager  # noqa: F401  (fills its cache now, of which a notebook's first import would warn)
import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
FIGURES_AND_TABLES = {"accelerate": (4, 4), "compressed_gradients": (1, 2), "tape": (3, 7), "ternary": (2, 1)}
# Each runs as the last cell of its notebook.
CLAIMS = {
    "accelerate": """
assert min(accuracies[name] for name in ("float32", "int8", "q4_k", "int4")) > 94, accuracies
assert 0 < errors["int8"] < 1 < errors["q4_k"] < 10 < errors["ternary"] and errors["int4"] < 10, errors
assert sizes["float32"] / sizes["int8"] > 3.6 and sizes["float32"] / sizes["int4"] > 6.8, sizes
assert len(caught) == 1 and "ternary" in str(caught[0].message)
assert fast.report.output_error <= 0.02 and {"int4", "int8"} <= {weight.format for weight in fast.report.weights}
assert np.array_equal(loaded(images[test]), fast(packed, images[test]))
plain, calibrated = np.array(list(curves.values()))
assert all(calibrated[:, 1] < 0.7 * plain[:, 1]) and all(np.diff(plain[:, 1]) < 0), curves
""",
    "compressed_gradients": """
dense, low_rank, codes, local = sent.values()
assert abs(dense / (2 * 3 / 4 * sum(x.nbytes for x in jax.tree.leaves(start))) - 1) < 0.001, sent
assert dense / low_rank > 9.9 and dense / codes > 9.9 and dense / local > 99, sent
assert STEPS * local < EVERY * dense
assert losses["dense"][-1] < 2 and all(curve[-1] < 1.15 * losses["dense"][-1] for curve in losses.values()), losses
""",
    "tape": """
assert (training.flops("forward", "matmul"), training.flops(kind="matmul")) == (291_648_307_200, 874_944_921_600)
assert lean.residual_bytes < tape.residual_bytes / 5 and lean.flops() > tape.flops()
assert tapes["checkpoint"].peak_bytes < tapes["plain"].peak_bytes
assert tape.bytes(kind="matmul") < tape.bytes() / 2
assert fitted.report.peak_bytes <= budget and tapes["fit_memory"].flops() < lean.flops()
assert 0 < plan.parameter_bytes < tape.parameter_bytes and plan.collective_bytes(axis="model") > 0
""",
    "ternary": """
assert final["trained ternary"] < 1.15 * final["float32"] < final["rounded after training"], final
assert abs(final["the same, packed"] - final["trained ternary"]) < 0.005, final
assert [w.error for w in packed.accelerated.report.weights if w.format == "ternary"] == [0, 0, 0]
assert len(caught) == 1 and np.array_equal(loaded(example), packed(example))
""",
}


def check_outputs(notebook, figures, tables):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"] == []
    shown = [kind for output in outputs for kind in output.get("data", ())]
    assert (shown.count("image/png"), shown.count("text/html")) == (figures, tables)
    texts = [output.get("text") or output.data["text/plain"] for output in outputs]
    assert [text for text in texts if re.search(r"(^|\s)/\w+/| at 0x", text)] == []


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_the_outputs_of_one_clean_run(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)) and path.stat().st_size < 300_000
    check_outputs(notebook, *FIGURES_AND_TABLES[path.stem])
    prose = " ".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert [link for link in re.findall(r"\]\((?!https:)([^)#]+)", prose) if not (FOLDER / link).exists()] == []


@pytest.mark.notebooks
@pytest.mark.parametrize("name", CLAIMS)
def test_a_notebook_runs_and_bears_out_its_story(name, tmp_path):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[name]))
    NotebookClient(notebook, timeout=900).execute(cwd=tmp_path)
    check_outputs(notebook, *FIGURES_AND_TABLES[name])
