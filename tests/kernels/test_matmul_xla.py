"""XLA's own integer product, which serves `int8_channel` where there is no native code."""

import jax
import numpy as np
import pytest

import jaxaccel as ja
from jaxaccel.kernels import matmul_xla
from tests.kernels.cases import largest_codes, rounded_by_rows
from tests.oracles import error, weight


def product(**options):
    return jax.jit(lambda x, qw: ja.matmul(x, qw, implementation="xla", **options))


@pytest.mark.parametrize(("rows", "block_panels"), [(1, 4), (5, 4), (5, 2)])
def test_a_layer_of_a_stack_is_multiplied_in_integers(rows, block_panels, monkeypatch):
    monkeypatch.setattr(matmul_xla, "_BLOCK_BYTES", block_panels * 96 * 128)
    stack, values = weight("int8_channel", 2, 70, 400)
    x, rounded = rounded_by_rows(rows, 70)
    run = product(layer=1)
    assert error(run(x, stack), rounded @ values[1]) < 2e-7
    dots = [line for line in run.lower(x, stack).as_text().splitlines() if "dot_general" in line]
    assert [line.count("xi8>") for line in dots] == [2] * (rows > 1)
    x[0, 3] = np.nan
    assert np.isnan(run(x, stack)).all(axis=1).tolist() == [True] + [False] * (rows - 1)


@pytest.mark.parametrize("inputs", [1 << 17, 140_000])
def test_no_number_of_inputs_overflows(inputs):
    x, qw, expected = largest_codes("int8_channel", 2, 0, inputs)
    assert error(product()(x, qw), expected) < 1e-6
