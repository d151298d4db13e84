import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax

import jaxaccel as ja
from jaxaccel.kernels.cpu import library
from tests.kernels.convolutions import Case, cases, exact_images, simple
from tests.oracles import error, normal, temporary_bytes


def packed_filter(case, format):
    """Returns a packed filter in the case's order, and its values in the first."""
    order = case.orders[1] if case.orders else tuple(range(len(case.filter)))
    qw = ja.quantize(case.stored(normal(*case.filter, seed=1), 1), format, axes=order[1:])
    return qw, np.float64(ja.dequantize(qw)).transpose(order)


def on_each_isa(fn, *args):
    before = library.active_isa()
    try:
        for isa in library.supported_isas():
            library.select_isa(isa)
            yield np.asarray(fn(*args))
    finally:
        library.select_isa(before)


@settings(max_examples=40)
@given(
    cases(),
    st.sampled_from(["int8_channel", "int8_channel", "int4", "ternary"]),
    st.sampled_from(["relu", "gelu", "signed", "pixels"]),
)
@example(simple(32, 300, size=25, batch=2), "int8_channel", "relu")
@example(simple(64, 40, taps=1, size=12), "int8_channel", "gelu")
@example(simple(16, 16, taps=4, input_dilation=2), "int8_channel", "relu")
@example(simple(3, 24, taps=7, size=40, stride=2), "int8_channel", "signed")
def test_any_convolution_matches_float64(case, format, kind):
    qw, values = packed_filter(case, format)
    x = exact_images(case.images, 0, kind)
    expected = case.in_float64(values, x)
    bias = normal(1, case.filter[0], *[1] * len(case.counts)) * 100
    residual = normal(*expected.shape) * 100

    def block(w, x):
        return jax.nn.relu(case(w, x) * 0.5 + case.stored(bias, 2) + case.stored(residual, 2))

    rounded, kept = (ja.with_packed_weights(block, activations=activations) for activations in ("int8", "float"))
    floats = jnp.float32(case.stored(values, 1))
    every = jax.jit(lambda qw, w, x: jnp.stack([rounded(qw, x), kept(qw, x), kept(w, x)]))
    expected = case.stored(np.maximum(expected * 0.5 + bias + residual, 0), 2)
    # A product by rows rounds each with a scale of its own, and scales per group are rounded to one per column.
    is_product = case.groups == 1 and all(n in (1, s) for n, s in zip(case.filter[2:], case.strides, strict=True))
    for results in on_each_isa(every, qw, floats, case.stored(x, 0)):
        assert error(results[0], expected) < (0.02 if is_product or format == "int4" else 2e-6)
        assert error(results[1], expected) < 2e-6 and error(results[2], expected) < 2e-6


@settings(max_examples=10)
@given(cases())
def test_derivatives_and_other_platforms_expand_the_filter(case):
    qw, values = packed_filter(case, "int8_channel")
    x = normal(*case.images)
    fast = ja.with_packed_weights(case, activations="float")
    _, tangent = jax.jit(lambda x: jax.jvp(lambda x: fast(qw, x), (x,), (x,)))(case.stored(x, 0))
    assert error(tangent, case.stored(case.in_float64(values, x), 2)) < 2e-6


def test_a_gradient_keeps_no_expanded_filter():
    case = simple(64, 64, size=2)
    qw, values = packed_filter(case, "int4")
    x = case.stored(normal(*case.images), 0)
    y, pullback = jax.vjp(lambda x: ja.with_packed_weights(case)(qw, x), x)
    assert max(leaf.nbytes for leaf in jax.tree.leaves(pullback)) <= qw.nbytes
    _, expected = jax.vjp(lambda x: case(jnp.float32(case.stored(values, 1)), x), x)
    assert error(pullback(y)[0], expected(y)[0]) < 1e-5


def test_each_image_has_a_scale_of_its_own(isa):
    case = simple(16, 24, batch=5)
    qw, values = packed_filter(case, "int8_channel")
    x = normal(*case.images)
    x[1] *= 1e20
    x[2] = 0
    x[3, 5, 2, 2] = np.nan
    fast = ja.with_packed_weights(case)
    y = np.asarray(fast(qw, case.stored(x, 0)))
    expected = case.stored(case.in_float64(values, x), 2)
    assert all(error(y[image], expected[image]) < 0.012 for image in (0, 1, 4))
    assert not y[2].any() and np.isnan(y[3]).all()
    np.testing.assert_array_equal(fast(qw, case.stored(x[4:], 0)), y[4:])


def test_the_outputs_of_a_relu_get_their_eighth_bit():
    case = simple(32, 32)
    qw, values = packed_filter(case, "int8_channel")
    x = np.abs(normal(*case.images))
    step = x.max() / 255
    expected = case.stored(case.in_float64(values, np.round(x / step) * step), 2)
    assert error(ja.with_packed_weights(case)(qw, case.stored(x, 0)), expected) < 1e-4


@pytest.mark.parametrize("taps", [4096, 4097])
def test_the_largest_codes_do_not_overflow(isa, taps):
    case = Case((1, 16, taps + 1), (2, 16, taps), (1,), ((0, 0),), (1,), (1,))
    qw = ja.quantize(
        np.ones(case.filter, np.float32) * np.float32([127, -127])[:, None, None], "int8_channel", axes=(1, 2)
    )
    y = ja.with_packed_weights(case)(qw, np.full(case.images, 255, np.float32))
    np.testing.assert_allclose(y[0, :, 0], np.array([1, -1]) * 16 * taps * 127 * 255, rtol=1e-3)


@pytest.mark.parametrize(("shape", "dilation"), [((1, 8, 5, 6, 7), 1), ((1, 8, 4, 4), 3000)])
def test_what_the_kernel_does_not_take_runs_through_xla(shape, dilation):
    rank = len(shape) - 2
    case = Case(shape, (8, 8, *[3] * rank), *((x,) * rank for x in (1, (dilation, dilation), 1, dilation)))
    qw, values = packed_filter(case, "int8")
    x = normal(*shape)
    assert error(ja.with_packed_weights(case)(qw, x), case.in_float64(values, x)) < 2e-6


def test_a_scanned_stack_of_scaled_filters_is_read_in_place():
    def fn(params, x):
        def layer(x, own):
            w, gain = own
            return jnp.tanh(lax.conv_general_dilated(x, w * gain[:, None, None, None], (1, 1), "SAME")), None

        return lax.scan(layer, x, params)[0]

    params = (normal(3, 64, 64, 3, 3) / 24, 1 + normal(3, 64) / 8)
    x = normal(1, 64, 4, 4, seed=2)
    fast, packed = ja.accelerate(fn, params, x)
    assert packed[0].format == "int8_channel" and error(fast(packed, x), fn(params, x)) < 0.03
    assert temporary_bytes(fast, packed, x) < packed[0].nbytes / 3


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_residual_block_is_one_call_for_each_convolution(layout):
    channels = layout.index("C")

    def fn(params, x):
        def layer(x, w, norm):
            x = jnp.pad(x, [(0, 0) if axis in "NC" else (1, 1) for axis in layout])
            y = lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=(layout, "OIHW", layout))
            mean, variance = (jnp.expand_dims(v, [axis for axis in range(4) if axis != channels]) for v in norm)
            return (y - mean) * lax.rsqrt(variance + 1e-5)

        return jax.nn.relu(x + layer(jax.nn.relu(layer(x, *params[0])), *params[1]))

    params = [(normal(32, 32, 3, 3, seed=seed) / 17, (normal(32), 1 + normal(32) ** 2)) for seed in (1, 2)]
    x = np.moveaxis(normal(2, 32, 8, 8), 1, channels)
    fast, packed = ja.accelerate(fn, params, x)
    text = fast.lower(packed, x).compile().as_text()
    assert text.count('custom_call_target="jaxaccel_convolution_v1"') == 2
    assert " maximum(" not in text and (layout == "NCHW" or " pad(" not in text)
    assert error(fast(packed, x), fn(params, x)) < 0.02


def test_the_entry_point_refuses_what_does_not_fit():
    library.active_isa()

    def call(
        rows=9,
        windows=(3, 1, 1, 1, 1, 0, 3, 3, 1, 1, 1, 1, 0, 1),
        code=(1, 3, -1, -1, 0, 0, 0, 0, 2, 0, 0, 0, 0, 0),
        **changes,
    ):
        attributes = {"format": "", "rounds": False, "groups": np.int64(1), "channel_step": np.int64(1)} | changes
        run = jax.ffi.ffi_call("jaxaccel_convolution_v1", jax.ShapeDtypeStruct((1, 4, 4, 2), jnp.float32))
        return run(
            jnp.ones((1, 4, 4, 1)), jnp.ones((rows, 2)), windows=np.int64(windows), code=np.int32(code), **attributes
        )

    assert call()[0, 1, 1, 0] == 9
    bad_windows = [(3, 0, 1, 1, 1, 0, 3, 3, 1, 1, 1, 1, 0, 1), (3, 1, 1, 1, 1, 0, 9, 3, 1, 1, 1, 1, 0, 1), (3,)]
    for changes in [
        {"rows": 8},
        {"groups": np.int64(2)},
        {"rounds": True},
        {"format": "int8"},
        {"code": (1,)},
        *({"windows": x} for x in bad_windows),
    ]:
        with pytest.raises(jax.errors.JaxRuntimeError, match="jaxaccel convolution"):
            jax.block_until_ready(call(**changes))


@pytest.mark.parametrize("outputs", [1, 3])
@pytest.mark.parametrize("is_packed", [True, False])
def test_later_steps_may_read_a_value_for_each_pixel(outputs, is_packed):
    case = simple(16, outputs, batch=2)
    qw, values = packed_filter(case, "int8_channel")
    x = normal(*case.images)
    mask = normal(2, 9, 9, 1, seed=3)
    fast = ja.with_packed_weights(lambda w, x: mask - jnp.tanh(case(w, x) / 12) * mask, activations="float")
    y = fast(qw if is_packed else jnp.float32(case.stored(values, 1)), case.stored(x, 0))
    assert error(y, mask - np.tanh(case.stored(case.in_float64(values, x), 2) / 12) * mask) < 2e-6


@pytest.mark.parametrize("settings", [{}, pytest.param({"max_bytes": 6000}, marks=pytest.mark.slow)])
def test_by_default_a_causal_convolution_stays_causal(settings):
    case = Case((1, 32, 20), (32, 32, 4), (1,), ((3, 0),), (1,), (1,))
    x = normal(*case.images)
    fast, packed = ja.accelerate(case, normal(*case.filter, seed=1), x, **settings)
    changed = x * np.where(np.arange(20) == 19, np.float32(100), 1)
    assert packed.format == "int8_channel"
    np.testing.assert_array_equal(fast(packed, changed)[..., :19], fast(packed, x)[..., :19])
