"""Rotated weights, and the fitted formats of 5 and 6 bits, on every path."""

import dataclasses

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxaccel as ja
from jaxaccel.formats import layout
from jaxaccel.kernels.products import multiply
from jaxaccel.kernels.programs import Step
from tests.kernels.programs import product
from tests.oracles import error, normal, rotated_weight, weight

INPUTS = 200
OUTPUTS = 130
X = normal(35, INPUTS)


def test_dequantize_and_lookup_undo_the_rotation():
    qw, values = rotated_weight("int4", INPUTS, OUTPUTS)
    assert error(ja.dequantize(qw), values) < 1e-6 and "rotated=True" in repr(qw)
    table = dataclasses.replace(qw, layer_shape=(OUTPUTS, INPUTS), axes=(1,))
    assert error(ja.lookup(table, [129, 0]), values.T[[129, 0]]) < 1e-6


@pytest.mark.parametrize("implementation", ["cpu", "xla", pytest.param("pallas", marks=pytest.mark.slow)])
def test_products_and_gradients_match_float64(implementation):
    qw, values = rotated_weight("int4", INPUTS, OUTPUTS)
    assert error(ja.matmul(X, qw, implementation=implementation), X @ values) < 0.008
    assert error(ja.matmul(X, qw, activations="float", implementation=implementation), X @ values) < 2e-6
    if implementation != "pallas":
        cotangent = normal(35, OUTPUTS)
        (gradient,) = jax.vjp(lambda x: ja.matmul(x, qw, implementation=implementation), X)[1](cotangent)
        assert error(gradient, cotangent @ values.T) < 2e-6


def test_sharded_rows_stay_sharded():
    qw, values = rotated_weight("int4", INPUTS, OUTPUTS)
    with jax.set_mesh(jax.make_mesh((4,), ("data",))):
        x = jax.device_put(X[:32], jax.P("data"))
        y = jax.jit(ja.matmul)(x, qw)
        gradient = jax.jit(jax.grad(lambda x: ja.matmul(x, qw).sum()))(x)
    assert error(gradient, np.ones(y.shape) @ values.T) < 2e-6
    assert y.sharding.spec[0] == "data" and error(y, X[:32] @ values) < 0.008


@pytest.mark.parametrize("format", ["int4", "int8_channel"])
def test_each_instruction_set_rotates_before_it_rounds(isa, format):
    qw, values = rotated_weight(format, INPUTS, OUTPUTS)
    x = X.copy()
    x[3], x[4, 70] = 0, np.nan
    load = (Step("operand", (0,)),)
    options = {"format": format, "rows": len(x), "inputs": INPUTS, "rotated": True}
    y, kept = multiply([x], load, [product(qw)], keep_input=True, **options)
    np.testing.assert_array_equal(kept, x)
    np.testing.assert_array_equal(multiply([x], load, [product(qw)], **options)[0], y)
    assert not y[3].any() and np.isnan(y[4]).all() and error(y[5:], x[5:] @ values) < 0.008


def test_rotated_and_plain_siblings_fuse_apart():
    rotated, first = rotated_weight("int4", INPUTS, OUTPUTS)
    plain, second = weight("int4", INPUTS, OUTPUTS)

    def fn(params, x):
        x = jnp.tanh(x)
        return x @ params[0] + x @ params[1], x

    fast, packed = ja.accelerate(fn, [rotated, plain], jax.ShapeDtypeStruct(X.shape, X.dtype), activations="int8")
    y, x = fast(packed, X)
    assert error(y, np.tanh(X) @ (first + second)) < 0.008 and error(x, np.tanh(X)) < 1e-6
    assert "@jaxaccel_products" in fast.lower(packed, X).as_text()


@pytest.mark.parametrize(("format", "bound"), [("int5", 0.041), ("int6", 0.0205)])
def test_five_and_six_bits_fit_and_multiply(implementation, format, bound):
    qw, values = weight(format, INPUTS, OUTPUTS)
    assert error(values, normal(INPUTS, OUTPUTS, seed=1)) < bound
    assert error(ja.matmul(X, qw, implementation=implementation), X @ values) < 0.008


def test_int5_loses_less_than_ggmls_q5_0_in_the_same_bytes():
    w = normal(OUTPUTS, 192)
    kind = gguf.GGMLQuantizationType.Q5_0
    theirs = gguf.quantize(w, kind)
    assert ja.quantize(w[:128], "int5", axes=1).nbytes == theirs[:128].nbytes + 4
    assert error(weight("int5", INPUTS, OUTPUTS)[1], normal(INPUTS, OUTPUTS, seed=1)) < error(
        gguf.dequantize(theirs, kind), w
    )


@settings(max_examples=8)
@given(st.sampled_from([5, 6]), st.integers(0, 999))
def test_a_group_is_low_nibbles_and_then_high_bits(bits, seed):
    codes = np.random.default_rng(seed).integers(0, 1 << bits, (64, 3))
    words = np.zeros((2, bits, 3), np.int64)
    for group, place in np.ndindex(2, 32):
        code = codes[32 * group + place]
        for first, width, field in ((0, 4, code & 15), (4, bits - 4, code >> 4)):
            word, within = divmod(place, 32 // width)
            words[group, first + word] |= field << (8 * (within % 4) + width * (within // 4))
    packed = layout.pack_codes(jnp.int32(codes), bits)
    np.testing.assert_array_equal(np.asarray(packed).view(np.uint32), words.reshape(-1, 3))
    np.testing.assert_array_equal(layout.unpack_codes(packed, bits), codes)
