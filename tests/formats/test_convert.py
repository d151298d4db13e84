import dataclasses

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxaccel as ja
from jaxaccel.formats.array import Split
from jaxaccel.formats.convert import is_ternary
from jaxaccel.formats.spec import FORMATS as SPECS
from tests.oracles import FORMATS, error, normal, weight

# The best uniform quantizers of a Gaussian leave 0.436 with 3 levels and 0.107 with 16 (Max, 1960).
ERROR_BOUNDS = {format: 1.05 * SPECS[format].typical_error for format in FORMATS}
ERROR_BOUNDS |= {"ternary": 0.445, "int4": 0.085, "q4_k": 0.075, "int8": 0.005, "int8_channel": 0.008}
each_format = pytest.mark.parametrize("format", FORMATS)


@each_format
@pytest.mark.parametrize("shape", [(1, 1), (33, 7), (1000, 257)])
def test_any_shape_comes_back_within_the_error_of_its_format(format, shape):
    qw, values = weight(format, *shape)
    assert (qw.shape, qw.format, ja.dequantize(qw).dtype) == (shape, format, jnp.float32)
    assert qw.nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(qw))
    assert error(values, normal(*shape, seed=1)) < ERROR_BOUNDS[format]


@pytest.mark.parametrize("shape", [(), (5,), (0, 4), (4, 0), (0, 40, 3), (2, 3, 40, 3)])
def test_scalars_vectors_stacks_and_empty_weights_keep_their_shape(shape):
    w = normal(*shape)
    assert error(ja.dequantize(ja.quantize(w, "int8")), w) < 0.006


@given(st.data())
@pytest.mark.slow
def test_any_choice_of_axes_packs_like_the_matrix_it_stands_for(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 5, 13]), min_size=1, max_size=4))
    axes = sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    stack = [axis for axis in range(len(shape)) if axis not in axes and data.draw(st.booleans())]
    # Values that are ternary along these axes, and along no others, come back exactly.
    scale = normal(*[1 if axis in axes else size for axis, size in enumerate(shape)])
    w = np.sign(np.round(normal(*shape, seed=2))) * scale
    np.testing.assert_array_equal(ja.dequantize(ja.quantize(w, "ternary", axes=axes, stack_axes=stack)), w)


@pytest.mark.parametrize("density", [0.01, 0.6, 1.0])
@pytest.mark.parametrize("scale", [0.0123, 1e-30, 3e30])
def test_a_weight_that_is_ternary_loses_nothing(density, scale):
    w = (np.sign(normal(1000, 257)) * (np.random.default_rng(0).random((1000, 257)) < density) * scale).astype("f4")
    assert is_ternary(w, Split(w.shape, (0,))) and not is_ternary(w + np.float32(scale / 4), Split(w.shape, (0,)))
    np.testing.assert_array_equal(ja.dequantize(ja.quantize(w, "ternary")), w)


@each_format
def test_zeros_stay_zeros(format):
    w = normal(1000, 257)
    w[:256, :3] = w[32:64] = w[:, 200] = 0
    values = np.asarray(ja.dequantize(ja.quantize(w, format)))
    assert np.isfinite(values).all() and not values[:256, :3].any()
    assert not values[32:64].any() and not values[:, 200].any()
    assert not ja.dequantize(ja.quantize(np.zeros_like(w), format)).any()


@each_format
@pytest.mark.parametrize("size", [1e-30, 1e-8, 1e8, 1e37])
def test_the_error_does_not_depend_on_the_size_of_the_weights(format, size):
    w = normal(1000, 257) * np.float32(size)
    assert error(ja.dequantize(ja.quantize(w, format)), w) < ERROR_BOUNDS[format]


@each_format
def test_a_column_far_smaller_than_the_rest_keeps_its_precision(format):
    w = normal(1000, 257)
    w[:, :32] *= 1e-6
    assert error(ja.dequantize(ja.quantize(w, format))[:, :32], w[:, :32]) < ERROR_BOUNDS[format]


@pytest.mark.parametrize(("format", "peer"), [("int4", "Q4_0"), ("int8", "Q8_0"), ("q4_k", "Q4_1")])
def test_fitted_scales_beat_scales_from_the_largest_value(format, peer):
    w = normal(1024, 128, seed=1)
    kind = gguf.GGMLQuantizationType[peer]
    theirs = gguf.dequantize(gguf.quantize(w.T.copy(), kind), kind).T
    assert error(weight(format, 1024, 128)[1], w) < 0.97 * error(theirs, w)


@pytest.mark.parametrize(("format", "peer"), [("int4", "Q4_0"), ("int8", "Q8_0")])
def test_values_that_lie_on_a_formats_grid_are_found(format, peer):
    kind = gguf.GGMLQuantizationType[peer]
    w = gguf.dequantize(gguf.quantize(normal(128, 1024), kind), kind).T
    np.testing.assert_array_equal(ja.dequantize(ja.quantize(w, format)), w)


def test_int8_channel_gives_each_columns_largest_value_the_code_127():
    w = normal(1000, 257, seed=1)
    qw, values = weight("int8_channel", 1000, 257)
    step = np.abs(np.float64(w)).max(axis=0) / 127
    np.testing.assert_allclose(values / step, np.round(values / step), rtol=0, atol=1e-4)
    assert (np.abs(values - w) <= 0.5001 * step).all() and qw.nbytes == 384 * (1024 + 4) + 4


def test_q4_k_holds_the_values_of_ggml_blocks():
    qw, values = weight("q4_k", 1024, 128)
    assert qw.nbytes == 4 * 128 * 144 + 4
    rows = np.asarray(qw.scales[0]).T.reshape(-1, 8).astype(np.uint32)
    scale = rows & 63
    minimum = rows >> 6 & 63
    multipliers = ((rows >> 12) << (4 * np.arange(8, dtype=np.uint32))).sum(1, dtype=np.uint32)
    packed_bytes = np.asarray(qw.codes[0]).T.copy().view(np.uint8).reshape(-1, 1, 4)
    codes = np.concatenate([packed_bytes & 15, packed_bytes >> 4], axis=1).reshape(-1, 4, 2, 32)
    blocks = np.concatenate(
        [
            multipliers[:, None].view(np.uint8),
            scale[:, :4] | scale[:, 4:] >> 4 << 6,
            minimum[:, :4] | minimum[:, 4:] >> 4 << 6,
            scale[:, 4:] & 15 | (minimum[:, 4:] & 15) << 4,
            (codes[:, :, 0] | codes[:, :, 1] << 4).reshape(-1, 128),
        ],
        axis=1,
    ).astype(np.uint8)
    theirs = gguf.dequantize(blocks.reshape(128, -1), gguf.GGMLQuantizationType.Q4_K).T
    np.testing.assert_array_equal(values, theirs * 2.0 ** int(qw.exponent))


@pytest.mark.parametrize("shape", [(2048, 128), (2049, 256), (2048, 5632), (11008, 4096)])
def test_ternary_is_over_15_5_times_smaller_than_float32(shape):
    w = jax.ShapeDtypeStruct(shape, jnp.float32)
    assert jax.eval_shape(lambda w: ja.quantize(w, "ternary"), w).nbytes <= 4 * w.size / 15.5


@each_format
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_weights_are_refused(format, bad):
    w = normal(33, 7)
    w[32, 6] = bad
    with pytest.raises(ValueError, match="NaN or Inf"):
        ja.quantize(w, format)


@each_format
def test_under_jit_a_non_finite_weight_gives_nan(format, implementation):
    qw = jax.jit(lambda w: ja.quantize(w, format))(jnp.ones((33, 7)).at[0, 0].set(jnp.inf))
    assert jnp.isnan(ja.matmul(jnp.ones((1, 33)), qw, implementation=implementation)).all()


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"format": "int3"}, ValueError, "unknown format 'int3'.*ternary, int4"),
        ({"w": np.ones((4, 4), np.int32)}, TypeError, "floats, not int32"),
        ({"w": np.ones((4, 4), np.complex64)}, TypeError, "floats, not complex64"),
        ({"axes": 2}, ValueError, r"axes=2 .* \[4, 4\]"),
        ({"axes": (0, -2)}, ValueError, "distinct"),
        ({"axes": 0, "stack_axes": 0}, ValueError, "overlap"),
        ({"stack_axes": 3}, ValueError, "stack_axes=3"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        ja.quantize(**{"w": np.ones((4, 4), np.float32), "format": "int4"} | arguments)


def test_leaves_that_do_not_fit_the_format_are_refused():
    with pytest.raises(ValueError, match=r"codes of int8\[33, 7\] must be int32\[1, 16, 7\]"):
        ja.dequantize(dataclasses.replace(weight("int4", 33, 7)[0], format="int8"))


def test_slicing_the_leaves_of_a_stack_gives_its_layer():
    stack, values = weight("int4", 3, 40, 5)
    layer = jax.tree.map(lambda leaf: leaf[1], stack)
    assert layer.shape == (40, 5)
    np.testing.assert_array_equal(ja.dequantize(layer), values[1])
