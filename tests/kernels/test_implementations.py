"""Every implementation against float64. The Pallas kernels run in interpreters that check bounds and races."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.pallas import tpu as pltpu

import jaxaccel as ja
from jaxaccel.formats import layout
from jaxaccel.formats.spec import FORMATS as SPECS
from jaxaccel.formats.spec import Scales
from jaxaccel.kernels.pallas import chips, unpack
from jaxaccel.kernels.pallas.schedule import SERVED
from jaxaccel.kernels.primitive import Kernel
from tests import oracles
from tests.kernels.cases import random_bits
from tests.oracles import error, normal, weight

CHIPS = {"tpu": "v5e", "wgmma": "sm_90", "mma": "sm_80", "triton": "sm_80"}


@pytest.fixture(params=["cpu", "xla", "pallas", *(pytest.param(family, marks=pytest.mark.slow) for family in CHIPS)])
def path(request, monkeypatch, capfd):
    """The `implementation` to ask for."""
    if (family := request.param) not in CHIPS:
        yield family
        return
    interpret = pltpu.InterpretParams(detect_races=True, uninitialized_memory="nan", num_cores_or_threads=2)
    if family == "triton":
        if "matmul" not in request.node.name:
            pytest.skip("Triton serves matmul alone")
        interpret = pltpu.InterpretParams(uninitialized_memory="nan")
    elif family != "tpu":
        if jax.__version_info__ < (0, 12, 1):
            pytest.skip("this JAX cannot interpret Mosaic GPU")
        from jax.experimental.pallas import mosaic_gpu as plgpu

        interpret = plgpu.InterpretGPUParams(detect_races=True, uninitialized_memory="nan")
    chip = dataclasses.replace(chips.named(CHIPS[family]), family=family, cores=4)

    def call(kernel, *operands, implementation, pairing=None, **params):
        # These interpreters have side effects, which the primitive does not.
        return jax.block_until_ready(kernel._pallas(*operands, chip=chip, interpret=interpret, **params))

    monkeypatch.setattr(Kernel, "__call__", call)
    yield "pallas"
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("format", "rows", "inputs", "outputs"),
    [
        ("ternary", 1, 1300, 130),
        ("int4", 3, 1280, 7),
        ("q4_k", 9, 1500, 100),
        ("int8", 1, 33, 129),
        ("ternary", 35, 200, 64),
        ("int4", 131, 600, 65),
        ("q4_k", 40, 700, 30),
        ("int8", 33, 1024, 3),
        ("int8_channel", 2, 70, 129),
        ("int8_channel", 34, 1300, 65),
    ],
)
@pytest.mark.slow
def test_matmul_on_ragged_shapes(path, format, rows, inputs, outputs):
    x = normal(rows, inputs)
    qw, values = weight(format, inputs, outputs)
    assert error(ja.matmul(x, qw, implementation=path), x @ values) < 0.008
    assert error(ja.matmul(x[:9], qw, activations="float", implementation=path), x[:9] @ values) < 2e-6


@pytest.mark.parametrize(("inputs", "layer"), [(768, 2), (70, 1), (70, [2, 0]), (70, [1, 1, 0, 2]), (512, [2, 0])])
@pytest.mark.slow
def test_matmul_picks_layers_from_a_stack(path, inputs, layer):
    x = normal(*np.shape(layer), 2, inputs)
    stack, values = weight("int4", 3, inputs, 5)
    assert error(ja.matmul(x, stack, layer=layer, implementation=path), x @ values[layer]) < 0.008


@pytest.mark.parametrize(
    "hints",
    [ja.KernelHints(16, 128, 512, stages=1, swizzle=32), ja.KernelHints(tile_rows=32, swizzle=64, occupancy=1)],
    ids=repr,
)
def test_matmul_under_hints_keeps_zeros_and_nan_in_their_rows(path, hints):
    x = normal(20, 1000).astype(jnp.float16)
    qw, values = weight("q4_k", 1000, 100)
    x[1], x[2, 999], x[3, 0] = 0, np.nan, np.inf
    y = np.asarray(ja.matmul(x, qw, implementation=path, hints=hints))
    assert y.dtype == jnp.float16 and not y[1].any() and np.isnan(y[2]).all() and not np.isfinite(y[3]).any()
    assert error(y[4:], x[4:] @ values) < 0.008


@pytest.mark.parametrize(
    ("queries", "slots", "size", "causal", "dtypes", "tolerance"),
    [
        (1, 300, 64, True, ("float32", "float32"), 2e-6),
        (2, 136, 80, False, ("float32", "bfloat16"), 2e-6),
        (45, 150, 13, True, ("float32", "float16"), 2e-6),
        (1, 5, 128, True, ("bfloat16", "bfloat16"), 2**-8),
    ],
)
def test_attention_reads_live_positions_alone(path, queries, slots, size, causal, dtypes, tolerance):
    lengths = [slots, slots // 4, 0]
    q = (normal(3, queries, 4, size) * 2).astype(dtypes[0])
    k, v = (normal(3, slots, 2, size, seed=seed).astype(dtypes[1]) for seed in (1, 2))
    for row, length in enumerate(lengths):
        k[row, length:] = v[row, length:] = np.nan
    out = ja.attention(q, k, v, causal=causal, lengths=lengths, implementation=path)
    assert out.dtype == q.dtype and error(out, oracles.attention(q, k, v, lengths, causal)) < tolerance


@pytest.mark.parametrize(("shape", "dtype", "tolerance"), [((2, 9, 37), "float32", 1e-6), ((3, 1100), "float16", 1e-3)])
def test_rms_norm(path, shape, dtype, tolerance):
    x = (normal(*shape) * 1e3).astype(dtype)
    w = normal(shape[-1], seed=1)
    assert error(ja.rms_norm(x, w, implementation=path), oracles.rms_norm(x, w, 1e-6)) < tolerance


@settings(max_examples=12)
@given(st.sampled_from(SERVED), st.integers(0, 999), st.sampled_from([layout.half_to_float, unpack.native_half]))
def test_planes_hold_exactly_the_weights_of_any_bits(format, seed, half):
    spec = SPECS[format]
    qw = dataclasses.replace(random_bits(format, 512, 128, seed), exponent=np.int32(0))
    rows = jnp.int32(qw.scales[0])
    values = np.asarray(ja.dequantize(qw))
    if spec.scales is Scales.COLUMN:
        factors = ((rows[:1] | rows[1:] << 16).view(jnp.float32),)
    else:
        factors = unpack.factors(spec, rows, jnp.int32(np.indices(rows.shape)[0]), 0, half)
    planes = [p for w in range(spec.bits) for p in unpack.planes(spec, jnp.int32(qw.codes[0, w :: spec.bits]), factors)]
    np.testing.assert_array_equal(np.stack(planes, axis=1).reshape(512, 128), values)


@given(st.lists(st.floats(2.0**-100, 2.0**127, width=32), min_size=4, max_size=4), st.sampled_from([-1, 1]))
def test_three_terms_hold_any_float32(values, sign):
    parts = unpack.split(sign * jnp.float32(values), 3)
    assert np.array(parts, np.float64).sum(axis=0).tolist() == [sign * value for value in values]
