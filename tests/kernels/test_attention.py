import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxaccel as ja
from tests import oracles
from tests.oracles import error, normal, temporary_bytes


def inputs(batch, queries, slots, kv_heads, sharing, size, dtype=np.float32):
    k, v = (normal(batch, slots, kv_heads, size, seed=seed).astype(dtype) for seed in (1, 2))
    return normal(batch, queries, kv_heads * sharing, size) * 2, k, v


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [1, 2, 70])
@pytest.mark.parametrize(("size", "dtype"), [(64, np.float32), (13, np.float32), (80, jnp.bfloat16), (21, np.float16)])
def test_live_positions_alone_decide_the_result(implementation, causal, queries, size, dtype):
    q, k, v = inputs(4, queries, 150, 2, 3, size, dtype)
    lengths = [150, 71, 1, 0]
    for row, length in enumerate(lengths):
        k[row, length:] = v[row, length:] = np.nan
    out = ja.attention(q, k, v, causal=causal, lengths=lengths, implementation=implementation)
    assert error(out, oracles.attention(q, k, v, lengths, causal)) < 2e-6


@given(st.integers(1, 20), st.integers(1, 140), st.integers(1, 3), st.integers(1, 9), st.integers(1, 70), st.booleans())
def test_any_sizes_match_float64(queries, slots, kv_heads, sharing, size, causal):
    q, k, v = inputs(2, queries, slots, kv_heads, sharing, size)
    lengths = [slots, slots // 2]
    out = ja.attention(q, k, v, causal=causal, lengths=lengths, scale=0.3)
    assert error(out, oracles.attention(q, k, v, lengths, causal, 0.3)) < 3e-6


@pytest.mark.parametrize("queries", [1, 40])
def test_huge_scores_do_not_overflow_and_nan_stays_in_its_query(implementation, queries):
    q, k, v = inputs(2, queries, 100, 1, 2, 16)
    q *= 1e4
    q[1, 0, 1, 3] = np.nan
    out = np.asarray(ja.attention(q, k, v, implementation=implementation))
    assert error(out[0], oracles.attention(q, k, v, [100, 0], False)[0]) < 1e-4
    assert np.isnan(out[1, 0, 1]).all() and np.isnan(out).sum() == 16


def test_values_gradients_and_vmap_match_jax():
    q, k, v = inputs(2, 9, 9, 2, 2, 8)
    ours = functools.partial(ja.attention, causal=True)
    theirs = functools.partial(jax.nn.dot_product_attention, is_causal=True)

    def gradients(fn):
        return jax.grad(lambda *qkv: jnp.sin(fn(*qkv)).sum(), (0, 1, 2))(q, k, v)

    assert all(error(a, b) < 1e-5 for a, b in zip(gradients(ours), gradients(theirs), strict=True))
    many = np.stack([q, -q, 2 * q], axis=1)
    assert error(*(jax.vmap(fn, (1, None, None))(many, k, v) for fn in (ours, theirs))) < 1e-6


def step(cache, q, k, v, start):
    cache = cache.write(k, v, start)
    return ja.attention(q, cache.keys, cache.values, causal=True, lengths=start + q.shape[1]), cache


def test_decoding_through_a_cache_equals_one_causal_pass():
    q, k, v = inputs(2, 6, 6, 2, 2, 8)
    cache = ja.KVCache.empty(2, 10, 2, 8)
    outs = []
    for span in (slice(0, 4), slice(4, 5), slice(5, 6)):
        out, cache = jax.jit(step, donate_argnums=0)(cache, q[:, span], k[:, span], v[:, span], span.start)
        outs.append(out)
    assert error(np.concatenate(outs, 1), oracles.attention(q, k, v, [6, 6], True)) < 1e-6


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_donated_cache_is_written_in_place_at_each_rows_position(dtype):
    if dtype == "bfloat16" and jax.__version_info__ < (0, 11):
        pytest.skip("this XLA widens a bfloat16 array to scatter into it")
    arguments = ja.KVCache.empty(2, 4096, 2, 8, dtype), *inputs(2, 1, 1, 2, 2, 8), np.array([7, 300], np.int32)
    assert temporary_bytes(step, *arguments, donate_argnums=0) < 4096
    address = arguments[0].keys.unsafe_buffer_pointer()
    _, cache = jax.jit(step, donate_argnums=0)(*arguments)
    assert cache.keys.unsafe_buffer_pointer() == address
    assert np.argwhere(np.asarray(cache.keys).any((2, 3))).tolist() == [[0, 7], [1, 300]]


def test_a_cache_of_an_impossible_size_or_dtype_is_refused():
    with pytest.raises(ValueError, match="slots must be a whole number, 0 or more, not -1"):
        ja.KVCache.empty(1, -1, 1, 4)
    with pytest.raises(TypeError, match="not int8"):
        ja.KVCache.empty(1, 8, 1, 4, "int8")


def test_a_cache_may_have_a_symbolic_batch():
    (batch,) = jax.export.symbolic_shape("batch")
    assert jax.eval_shape(lambda: ja.KVCache.empty(batch, 8, 1, 4)).keys.shape == (batch, 8, 1, 4)


def test_outgrowing_the_cache_is_an_error():
    cache = ja.KVCache.empty(1, 8, 1, 4)
    q, k, v = inputs(1, 3, 3, 1, 1, 4)
    with pytest.raises(ValueError, match="3 positions in a cache of 8 must lie from 0 to 5, and 6 does not"):
        step(cache, q, k, v, 6)
    with pytest.raises(jax.errors.JaxRuntimeError, match="a length of 9 does not fit a cache of 8"):
        jax.block_until_ready(jax.jit(step)(cache, q, k, v, 6))
    assert jnp.isnan(jax.jit(lambda n: ja.attention(q, k, v, lengths=n, implementation="xla"))(4)).all()


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"q": normal(2, 4, 8)}, ValueError, r"\[batch, positions, heads, head_size\]"),
        ({"q": normal(2, 1, 3, 8)}, ValueError, "3 query heads cannot share 2"),
        ({"q": normal(2, 1, 4, 7)}, ValueError, "one head size"),
        ({"v": normal(2, 5, 2, 8).astype(np.float16)}, TypeError, "k is float32 but v is float16"),
        ({"lengths": [1, 6]}, ValueError, "from 0 to 5, and 6"),
        ({"lengths": [1, 2, 3]}, ValueError, r"one number or \[2\]"),
        ({"lengths": 1.5}, TypeError, "integers"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message):
        ja.attention(**dict(zip("qkv", inputs(2, 1, 5, 2, 2, 8), strict=True)) | arguments)


def test_vmap_over_queries_shares_the_cache_and_over_keys_does_not():
    q, k, v = inputs(1, 2, 4096, 2, 2, 8)
    many = np.stack([q, -q, 2 * q])
    attend = functools.partial(ja.attention, causal=True, lengths=5)
    assert temporary_bytes(jax.vmap(attend, (0, None, None)), many, k, v) < k.nbytes
    mapped = jax.vmap(attend, (None, 0, None))(q, np.stack([k, -k]), v)
    assert error(mapped[1], oracles.attention(q, -k, v, [5], True)) < 1e-6


def test_the_scale_may_be_traced():
    q, k, v = inputs(1, 2, 5, 2, 2, 8)
    out = jax.jit(lambda scale: ja.attention(q, k, v, scale=scale))(0.3)
    assert error(out, oracles.attention(q, k, v, [5], False, 0.3)) < 1e-6
