import dataclasses

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxaccel as ja
from jaxaccel.formats import blocks
from jaxaccel.formats.spec import FITTED
from tests.oracles import error, normal, weight


@settings(max_examples=8)
@given(st.sampled_from(FITTED), st.sampled_from([(3, 70, 130), (1, 1100, 7), (2, 300, 96)]), st.integers(0, 99))
def test_blocks_pack_as_one_program_does(format, shape, seed):
    w = normal(*shape, seed=seed) * np.float32([1e-20, 1, 1e20])[: shape[0], None, None]
    actual = ja.quantize(w, format)
    expected = jax.jit(lambda w: ja.quantize(w, format))(w)
    chex.assert_trees_all_equal_shapes_and_dtypes(actual, expected)
    for layer, ours, theirs in zip(w, ja.dequantize(actual), ja.dequantize(expected), strict=True):
        assert error(ours, theirs) < 0.01 * error(theirs, layer)


def test_weights_of_many_shapes_share_one_program():
    ja.quantize(normal(8, 8), "int8")
    programs = blocks._pack_block._cache_size()
    for size in (40, 136, 2000):
        ja.quantize(normal(size, 300 - size % 100), "int8")
    assert blocks._pack_block._cache_size() == programs > 0


@pytest.mark.parametrize("implementation", ["cpu", "xla", "pallas"])
def test_a_narrow_weight_and_one_with_whole_panels_give_the_same(implementation, tmp_path):
    narrow, values = weight("int4", 64, 24)
    x = normal(3, 64)
    leaves = {name: np.pad(getattr(narrow, name), ((0, 0), (0, 0), (0, 104))) for name in ("codes", "scales")}
    ja.save_params(tmp_path / "both", [narrow, dataclasses.replace(narrow, **leaves)])
    first, second = (ja.matmul(x, qw, implementation=implementation) for qw in ja.load_params(tmp_path / "both"))
    assert error(first, x @ values) < 0.01 and error(second, first) < 1e-6
