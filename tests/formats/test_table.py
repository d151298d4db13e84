"""Each format's description is true, and the native code's table is made from it."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jaxaccel.formats import fitted
from jaxaccel.formats.spec import FITTED, FORMATS, Scales
from jaxaccel.kernels.cpu import format_table
from tests.oracles import error, normal, weight


def test_each_file_in_fitted_is_listed_and_describes_the_format_of_its_name():
    files = {file.stem for file in Path(fitted.__file__).parent.glob("*.py")} - {"__init__"}
    assert files == set(FITTED) == {name for name, spec in FORMATS.items() if spec.fit}


@pytest.mark.parametrize("format", FITTED)
def test_the_typical_error_is_that_on_gaussian_weights(format):
    _, values = weight(format, 1000, 257)
    assert FORMATS[format].typical_error == pytest.approx(error(values, normal(1000, 257, seed=1)), rel=0.03)


@pytest.mark.parametrize("format", [format for format in FITTED if FORMATS[format].finer])
def test_a_finer_format_has_a_smaller_error(format):
    spec = FORMATS[format]
    assert spec.finer in FITTED and FORMATS[spec.finer].typical_error < spec.typical_error


def test_the_native_table_has_each_format_in_order_and_needs_no_package():
    text = subprocess.run([sys.executable, "-S", format_table.__file__], capture_output=True, text=True, check=True)
    rows = re.findall(r'{"(\w+)", (\d+), (\d+), Scales::k(\w+), Element::k(\w+)}', text.stdout)
    found = [
        (name, int(bits), int(offset), Scales[scales.upper()], element.lower())
        for name, bits, offset, scales, element in rows
    ]
    expected = [(spec.name, spec.bits, spec.offset, spec.scales, spec.floats or "code") for spec in FORMATS.values()]
    assert found == expected


def test_the_build_names_a_description_that_it_cannot_read(monkeypatch, tmp_path):
    (tmp_path / "spec.py").write_text('Format("odd", bits=4, offset=2**3, scales=Scales.GROUP)')
    monkeypatch.setattr(format_table, "_FORMATS_FOLDER", tmp_path)
    with pytest.raises(SystemExit, match=r"spec.py:1: write .* as literals"):
        format_table.table()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bits": 3}, r"bits must be one of \(2, 4, 5, 6, 8\), not 3"),
        ({"bits": 5, "scales": Scales.COLUMN}, r"bits must be one of \(2, 4, 8\), not 5"),
        ({"scales": Scales.HALVES}, "cannot have Scales.HALVES"),
        ({"typical_error": 0.0}, "needs a typical_error"),
    ],
)
def test_a_description_that_the_package_cannot_serve_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(FORMATS["int4"], **fields)
