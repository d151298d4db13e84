"""GGML's types, from arbitrary bits, against the `gguf` package."""

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxaccel as ja
from jaxaccel.formats import ggml
from tests.kernels.cases import ggml_weight
from tests.oracles import error, normal

each_type = pytest.mark.parametrize("number", ggml.TYPES, ids=lambda number: ggml.TYPES[number].name)


@each_type
@settings(max_examples=5)
@given(seed=st.integers(0, 999))
def test_every_type_dequantizes_as_the_gguf_package_does(number, seed):
    kind = ggml.TYPES[number]
    their_kind = gguf.GGMLQuantizationType(number)
    assert (kind.name, kind.block, kind.block_bytes) == (their_kind.name, *gguf.GGML_QUANT_SIZES[their_kind])
    qw, values = ggml_weight(number, 130, seed)
    np.testing.assert_array_equal(ja.dequantize(qw), values)
    np.testing.assert_array_equal(ja.lookup(qw, [129, 3]), values[[129, 3]])


@each_type
def test_a_type_takes_its_bytes_in_the_file(number):
    kind = ggml.TYPES[number]
    rows = np.zeros((256, 1024 // kind.block * kind.block_bytes), np.uint8)
    assert ggml.repack(rows, kind).nbytes <= rows.nbytes * (1.23 if kind.name == "TQ1_0" else 1.01)


@each_type
def test_products_match_float64(implementation, number):
    qw, values = ggml_weight(number, 130)
    for rows in (1, 7, 39):
        # Whole numbers with 127 in each group are their own int8 codes, so nothing may be lost.
        x = np.random.default_rng(0).integers(-127, 128, (rows, qw.shape[1])).astype(np.float32)
        x[:, ::32] = 127
        assert error(ja.matmul(x, qw, implementation=implementation), x @ values.T) < 1e-5
    x = normal(7, qw.shape[1])
    assert error(ja.matmul(x, qw, activations="float", implementation=implementation), x @ values.T) < 2e-6
