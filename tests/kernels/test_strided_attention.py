import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.strided_attention import MAX_OUTER_AXES, Axes, attend
from tests.kernels.strided_cases import HIDING, LOWEST, assert_close, random_call, reference
from tests.oracles import error, normal, temporary_bytes

PLAIN = Axes("qd", "kd", "ke", "qk", "qk", "qe")


def on_each_isa(*arrays, **options):
    before = library.active_isa()
    try:
        results = []
        for isa in library.supported_isas():
            library.select_isa(isa)
            results.append(np.asarray(attend(*arrays, **options)))
        return results
    finally:
        library.select_isa(before)


def plain_inputs(queries, keys=200):
    return normal(queries, 32), normal(keys, 32, seed=1), normal(keys, 16, seed=2)


@settings(max_examples=60)
@given(st.integers(0, 2**32), st.booleans())
def test_any_layout_mask_and_bias_match_float64(seed, rounded):
    arrays, options = random_call(seed)
    expected = reference(*arrays, **options)
    for out in on_each_isa(*arrays, **options, rounded=rounded):
        assert_close(out, expected, arrays, rounded)


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("hiding", [-5, *HIDING])
@pytest.mark.parametrize("as_bias", [False, True])
def test_a_row_that_sees_nothing_gives_what_jax_gives(queries, hiding, as_bias):
    q, k, v = plain_inputs(queries)
    seen = np.tile((np.arange(200) >= 70) & (np.arange(200) < 100), (queries, 1))
    seen[1] = False
    bias = np.where(seen, 0, hiding).astype(np.float32)
    scores = q @ k.T / 4
    expected = jax.nn.softmax(scores + bias if as_bias else np.where(seen, scores, np.float32(hiding))) @ v
    terms = (bias, None) if as_bias else (None, seen)
    for out in on_each_isa(q, k, v, *terms, axes=PLAIN, scale=0.25, fill=hiding):
        assert_close(out, expected, (q, k, v, *terms))


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("hiding", HIDING)
@pytest.mark.parametrize("as_bias", [False, True])
def test_hidden_blocks_are_skipped(queries, hiding, as_bias):
    """A NaN in a value that was read would spread, even with a weight of zero."""
    q, k, v = plain_inputs(queries, 500)
    seen = np.tile(np.isin(np.arange(500) // 50, [2, 7]), (queries, 1))
    terms = (np.where(seen, 0, hiding).astype(np.float32), None) if as_bias else (None, seen)
    options = {"axes": PLAIN, "scale": 0.25, "fill": hiding}
    for out in on_each_isa(q, k, np.where(seen[0, :, None], v, np.nan), *terms, **options):
        assert error(out, reference(q, k, v, *terms, **options)) < 2e-6


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize("hiding", [-1e4, -1e9])
def test_a_score_that_outweighs_its_bias_is_not_skipped(queries, hiding):
    q, k, v = plain_inputs(queries)
    k[150] = q[1] * -hiding
    bias = np.tile(np.where(np.arange(200) < 10, 0, hiding).astype(np.float32), (queries, 1))
    for out in on_each_isa(q, k, v, bias, None, axes=PLAIN, scale=0.25):
        np.testing.assert_allclose(out[1], v[150], rtol=1e-6)


@pytest.mark.parametrize("queries", [2, 40])
def test_a_bias_after_the_mask_can_outweigh_the_fill_and_its_nan_spreads(queries):
    q, k, v = plain_inputs(queries)
    seen = np.tile(np.arange(200) < 10, (queries, 1))
    bias = np.zeros((queries, 200), np.float32)
    options = {"axes": PLAIN, "scale": 0.25, "fill": -1e4, "bias_after_mask": True}
    for value, expected in (2e4, v[150]), (np.nan, np.full(16, np.nan)):
        bias[1, 150] = value
        for out in on_each_isa(q, k, v, bias, seen, **options):
            np.testing.assert_allclose(out[1], expected, rtol=1e-6)
            assert np.isfinite(out[0]).all()


@pytest.mark.parametrize("cap", [1, 50, 1e4])
def test_a_cap_is_exact_for_small_and_large_scores(cap):
    arrays = (*plain_inputs(40), None, None)
    options = {"axes": PLAIN, "scale": 0.5 / cap, "cap": cap}
    for out in on_each_isa(*arrays, **options):
        assert error(out, reference(*arrays, **options)) < 2e-6


def hard_to_round(case):
    """Inputs whose 16-bit sums could overflow, or whose small parts could drown."""
    q, k, v = plain_inputs(70, 4200)
    mask = np.ones((70, 4200), bool)
    if case == "all alike":
        q = np.ones_like(q)
        k = np.ones_like(k)
        v = np.ones_like(v)
    elif case == "a large part that all keys share":
        k[:, 3] += 3000
    elif case == "a sink and many small weights":
        q[:, 0], k[:, 0], k[0, 0] = 7, 0, 7
        v = v + 1
        v[0] = 0
    elif case == "huge hidden keys and values":
        mask[:, 5::7] = False
        k[5::14] *= 1e8
        v[12::14] *= 1e8
    elif case == "features of unlike sizes":
        v *= np.logspace(-6, 6, 16, dtype=np.float32)
    else:
        v *= np.float32({"tiny values": 1e-25, "huge values": 1e25}[case])
    return q, k, v, None, mask


@pytest.mark.parametrize(
    "case",
    [
        "all alike",
        "a large part that all keys share",
        "a sink and many small weights",
        "huge hidden keys and values",
        "features of unlike sizes",
        "tiny values",
        "huge values",
    ],
)
def test_rounding_keeps_every_feature_within_a_thousandth(case):
    arrays = hard_to_round(case)
    options = {"axes": PLAIN, "scale": 0.25}
    expected = reference(*arrays, **options)
    for out in on_each_isa(*arrays, **options, rounded=True):
        assert max(error(ours, theirs) for ours, theirs in zip(out.T, expected.T, strict=True)) < 1e-3


def test_rounding_keeps_nan_in_its_query_and_spreads_that_of_a_seen_key_or_value():
    call = functools.partial(on_each_isa, axes=PLAIN, scale=0.25, rounded=True)
    for which, count in enumerate([16, 40 * 16, 40]):
        arrays = plain_inputs(40)
        arrays[which][7, 3] = np.nan
        assert {np.isnan(out).sum() for out in call(*arrays, None, None)} == {count}


def test_the_scalars_may_be_traced_and_nothing_is_copied():
    axes = Axes("bqhgd", "bkhd", "bhke", "hgqk", "bk", "bqhge")
    q = normal(2, 30, 2, 3, 8)
    k = normal(2, 90, 2, 8).astype(jnp.bfloat16)
    v = normal(2, 2, 90, 4)
    arrays = q, k, v, normal(2, 3, 30, 90), normal(2, 90) > 0

    def call(arrays, scale, cap, fill, function=attend):
        return function(*arrays, axes=axes, scale=scale, cap=cap, fill=fill)

    assert error(jax.jit(call)(arrays, 0.3, 2.0, -1.0), call(arrays, 0.3, 2.0, -1.0, reference)) < 2e-6
    assert temporary_bytes(call, arrays, 0.3, 2.0, LOWEST) < 256


def test_the_most_outer_axes_and_empty_axes():
    outer = "ABCDEFGHIJKL"[:MAX_OUTER_AXES]
    axes = Axes(outer + "d", outer[::2] + "kd", "ke", "", "", outer[::-1] + "e")
    arrays = normal(*[2] * len(outer), 4), normal(*[2] * len(outer[::2]), 5, 4), normal(5, 3), None, None
    assert error(attend(*arrays, axes=axes, scale=1), reference(*arrays, axes=axes, scale=1)) < 2e-6

    call = functools.partial(attend, bias=None, mask=None, axes=PLAIN, scale=1)
    q, k, v = plain_inputs(20)
    np.testing.assert_array_equal(call(q, k[:0], v[:0]), np.zeros((20, 16)))
    np.testing.assert_allclose(call(q[:, :0], k[:, :0], v), np.tile(v.mean(0), (20, 1)), atol=1e-6)
    assert call(q[:0], k, v).shape == (0, 16)


@pytest.mark.parametrize(
    ("axes", "dtype", "message"),
    [
        (Axes("d", "kd", "ke", "", "", "e"), "float32", r"q has the shape \[4, 4\] but the axes 'd'"),
        (Axes("qd", "kd", "ek", "", "", "qe"), "float32", "axis 'k' has size 3 in v but 4 before it"),
        (Axes("qd", "kd", "ke", "", "", "bqe"), "float32", "no input has the output's axis 'b'"),
        (Axes("qd", "kd", "ke", "", "", "e"), "float32", "missing from an array that needs it"),
        (Axes("kd", "kd", "ke", "", "", "e"), "float32", "is in one that cannot have it"),
        (Axes("dd", "kd", "ke", "", "", "e"), "float32", "a letter twice"),
        (PLAIN, "int8", "float32, bfloat16 or float16"),
    ],
)
def test_bad_arguments_are_named(axes, dtype, message):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        np.asarray(attend(normal(4, 4), normal(4, 4).astype(dtype), normal(4, 3), None, None, axes=axes, scale=1))
