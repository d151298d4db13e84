import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxaccel as ja
from jaxaccel.kernels.cpu import library
from tests.kernels.cases import largest_codes, random_bits, rounded_by_rows
from tests.oracles import FORMATS, error, normal, rounding_bound, temporary_bytes, weight

each_format = pytest.mark.parametrize("format", FORMATS)


@each_format
@pytest.mark.parametrize("rows", [1, 7, 203])
def test_products_match_float64(implementation, format, rows):
    x = normal(rows, 1000)
    qw, values = weight(format, 1000, 257)
    assert error(ja.matmul(x, qw, implementation=implementation), x @ values) < rounding_bound(format, 0.008)
    assert error(ja.matmul(x, qw, activations="float", implementation=implementation), x @ values) < 2e-6


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (13, 4200, 130), (33, 8200, 5), (199, 130, 200)])
def test_int8_channel_rounds_each_row_with_one_scale(implementation, rows, inputs, outputs):
    x, rounded = rounded_by_rows(rows, inputs)
    qw, values = weight("int8_channel", inputs, outputs)
    assert error(ja.matmul(x, qw, implementation=implementation), rounded @ values) < 2e-6


@pytest.mark.parametrize("rows", [2, 34])
def test_int8_channel_takes_more_inputs_than_an_int32_can_sum(implementation, rows):
    x, qw, exact = largest_codes("int8_channel", rows, 0, inputs=2**18)
    assert np.abs(exact).min() > 2**31
    np.testing.assert_array_equal(ja.matmul(x, qw, implementation=implementation), exact)


def test_int8_channel_gives_a_row_the_same_bits_in_any_batch():
    x = normal(40, 4200)
    qw, _ = weight("int8_channel", 4200, 130)
    np.testing.assert_array_equal(ja.matmul(x, qw)[17], ja.matmul(x[17], qw))


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "int8_channel"])
@pytest.mark.parametrize("size", [30, 100, 3000])
def test_outlier_features_stay_within_two_percent(implementation, format, size):
    x = normal(7, 1000)
    qw, values = weight(format, 1000, 257)
    x[:, [3, 400, 777]] = size
    assert error(ja.matmul(x, qw, implementation=implementation), x @ values) < 0.02


@settings(max_examples=25)
@given(st.sampled_from(FORMATS), st.integers(1, 45), st.integers(1, 1100), st.integers(1, 300), st.integers(0, 99))
def test_every_path_agrees_with_float64_on_any_bits(format, rows, inputs, outputs, seed):
    qw = random_bits(format, inputs, outputs, seed)
    values = np.asarray(ja.dequantize(qw), np.float64)
    # Whole numbers with 127 in each group are their own int8 codes, so nothing may be lost.
    x = np.random.default_rng(seed).integers(-127, 128, (rows, inputs)).astype(np.float32)
    x[:, ::32] = 127
    cotangent = normal(rows, outputs)

    @jax.jit
    def run(x, qw):
        y, pullback = jax.vjp(lambda x: ja.matmul(x, qw), x)
        return y, ja.matmul(x, qw, activations="float"), pullback(cotangent)[0]

    before = library.active_isa()
    for isa in library.supported_isas():
        library.select_isa(isa)
        rounded, kept, gradient = jax.block_until_ready(run(x, qw))
        library.select_isa(before)
        size = np.abs(x) @ np.abs(values)
        assert (np.abs(rounded - x @ values) <= 1e-5 * size).all() and (np.abs(kept - x @ values) <= 1e-5 * size).all()
        assert (np.abs(gradient - cotangent @ values.T) <= 1e-5 * np.abs(cotangent) @ np.abs(values.T)).all()


@each_format
@pytest.mark.parametrize("rows", [2, 34])
@pytest.mark.parametrize("word", [0, -1])
def test_the_largest_codes_do_not_saturate(implementation, format, rows, word):
    x, qw, exact = largest_codes(format, rows, word)
    # The reference has no integer sums: it adds 16,384 float32 terms, each with its rounding.
    tolerance = 16384 * 2.0**-24 if implementation == "xla" else 0
    np.testing.assert_allclose(ja.matmul(x, qw, implementation=implementation), exact, rtol=tolerance)


@each_format
@pytest.mark.parametrize("activations", ["int8", "float"])
def test_the_identity_gives_the_weight(implementation, format, activations):
    qw, values = weight(format, 300, 130)
    product = ja.matmul(np.eye(300, dtype=np.float32), qw, activations=activations, implementation=implementation)
    np.testing.assert_allclose(product, values, rtol=0, atol=1e-6)


@each_format
@pytest.mark.parametrize("rows", [7, 203])
@pytest.mark.parametrize("activations", ["int8", "float"])
def test_a_row_of_zeros_or_with_nan_affects_only_itself(implementation, format, rows, activations):
    x = normal(rows, 1000)
    qw, values = weight(format, 1000, 257)
    x[1], x[2, 999], x[3, 0] = 0, np.nan, np.inf
    y = np.asarray(ja.matmul(x, qw, activations=activations, implementation=implementation))
    assert not y[1].any() and np.isnan(y[2]).all() and not np.isfinite(y[3]).any()
    bound = rounding_bound(format, 0.008)
    assert error(y[4:], x[4:] @ values) < bound and error(y[0], x[0] @ values) < bound


@pytest.mark.parametrize("format", ["int4", "int8_channel"])
@pytest.mark.parametrize("size", [1e-30, 1e25])
def test_very_small_and_large_activations_keep_their_precision(implementation, format, size):
    x = normal(7, 1000) * np.float32(size)
    qw, values = weight(format, 1000, 257)
    assert error(ja.matmul(x, qw, implementation=implementation), x @ values) < rounding_bound(format, 0.008)


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [((0, 33), (33, 7)), ((33,), (33, 7)), ((2, 3, 33), (33, 7)), ((4, 1), (1, 1)), ((2, 0), (0, 4)), ((2, 4), (4, 0))],
)
@pytest.mark.parametrize("format", ["int4", "int8_channel"])
def test_odd_and_empty_shapes(implementation, format, x_shape, w_shape):
    x = normal(*x_shape)
    qw, values = weight(format, *w_shape)
    assert error(ja.matmul(x, qw, implementation=implementation), x @ values) < 0.01


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_the_result_has_the_dtype_of_x(implementation, dtype):
    x = normal(7, 1000).astype(dtype)
    qw, values = weight("int8", 1000, 257)
    y = ja.matmul(x, qw, implementation=implementation)
    assert y.dtype == dtype and error(y, x.astype(np.float64) @ values) < 0.008


def test_several_axes_can_be_contracted():
    qw = ja.quantize(normal(4, 5, 16, 3), "int8", axes=(0, 2))
    x = normal(2, 4, 16)
    expected = np.einsum("bhd,hidj->bij", x, np.float64(ja.dequantize(qw)))
    assert error(ja.matmul(x, qw, activations="float"), expected) < 1e-6


def test_a_rows_result_does_not_depend_on_its_batch():
    x = normal(203, 1000)
    qw, _ = weight("int4", 1000, 257)
    np.testing.assert_allclose(ja.matmul(x, qw)[77], ja.matmul(x[77], qw), rtol=0, atol=2e-5)


@pytest.mark.parametrize("implementation", ["cpu", "xla"])
def test_the_weight_is_never_expanded(implementation):
    qw = jax.eval_shape(lambda: ja.quantize(jnp.zeros((2048, 4096)), "int4"))

    def loss(x, qw):
        return jnp.square(ja.matmul(x, qw, activations="float", implementation=implementation)).sum()

    assert temporary_bytes(jax.grad(loss), normal(4, 2048), qw) < qw.size * 4 / 8


def test_lookup_gives_the_rows_that_matmul_uses():
    for format in FORMATS:
        table = ja.quantize(normal(300, 70), format, axes=1)
        values = np.asarray(ja.dequantize(table))
        ids = np.array([[0, 299, 128], [5, 5, 127]])
        np.testing.assert_array_equal(ja.lookup(table, ids), values[ids])
        assert error(ja.matmul(normal(2, 70), table), normal(2, 70) @ values.T) < 0.01


def test_lookup_refuses_what_is_not_a_row():
    table = ja.quantize(normal(300, 70), "int8", axes=1)
    with pytest.raises(ValueError, match="from 0 to 299, and 300 does not"):
        ja.lookup(table, [1, 300])
    assert jnp.isnan(jax.jit(ja.lookup)(table, np.array([300, -1]))).all()
    with pytest.raises(ValueError, match="axes=1"):
        ja.lookup(weight("int4", 33, 7)[0], [1])


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"x": normal(4, 32)}, ValueError, r"x has 32 features but the weight expects 33 \(x: \[4, 32\], weight: int4"),
        ({"x": 1.0}, ValueError, "x has no features"),
        ({"x": np.ones((4, 33), np.int32)}, TypeError, "not int32"),
        ({"qw": normal(33, 7)}, TypeError, "QuantizedArray"),
        ({"activations": "int4"}, ValueError, "'int8' or 'float', not 'int4'"),
        ({"implementation": "cuda"}, ValueError, "unknown implementation 'cuda'"),
        ({"layer": 0}, ValueError, "no stack"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        ja.matmul(**{"x": normal(4, 33), "qw": weight("int4", 33, 7)[0]} | arguments)


def test_a_layer_outside_the_stack_is_refused():
    x = normal(4, 40)
    stack, _ = weight("int4", 3, 40, 5)
    with pytest.raises(ValueError, match="needs layer="):
        ja.matmul(x, stack)
    with pytest.raises(ValueError, match="from 0 to 2, and 3 does not"):
        ja.matmul(x, stack, layer=3)
    with pytest.raises(jax.errors.JaxRuntimeError, match="outside the stack"):
        jax.jit(lambda i: ja.matmul(x, stack, layer=i))(3).block_until_ready()
    assert jnp.isnan(jax.jit(lambda i: ja.matmul(x, stack, layer=i, implementation="xla"))(3)).all()
