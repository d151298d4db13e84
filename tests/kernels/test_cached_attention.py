import functools

import jax
import numpy as np
import pytest

import jaxaccel as ja
from jaxaccel.kernels import cached_attention
from tests import oracles
from tests.oracles import error, normal


@pytest.mark.parametrize(("size", "pairs", "count"), [(64, 32, 70), (21, 4, 3), (16, 0, 1)])
def test_attention_rotates_rounds_to_float16_and_keeps_earlier_positions(isa, size, pairs, count):
    qkv = normal(2, count, 10, size)
    angles = normal(2, count, 1, pairs)
    start = np.int32([5, 66])
    qkv[0, 0, -1, :6] = 1e-6, 6e-5, 65519, 1 + 2**-11, 1 + 3 * 2**-11, -0.0
    old = ja.KVCache(*(normal(2, 2, 140, size, seed=seed).astype(np.float16) for seed in (1, 2)))
    out, new = jax.jit(cached_attention.attend_by_head)(qkv, np.stack([np.cos(angles), np.sin(angles)]), old, start)
    jax.block_until_ready(new)  # The call reads NumPy's own memory, which is overwritten below.

    turned = (qkv[:, :, :8, :pairs] + 1j * qkv[:, :, :8, pairs : 2 * pairs]) * np.exp(1j * np.float64(angles))
    qkv[:, :, :8, : 2 * pairs] = np.concatenate([turned.real, turned.imag], axis=-1)
    for row in (0, 1):
        for cache, own in ((old.keys, qkv[row, :, 6:8]), (old.values, qkv[row, :, 8:])):
            cache[row, :, start[row] : start[row] + count] = own.swapaxes(0, 1)
    np.testing.assert_array_equal(new.values, old.values)
    assert error(new.keys, old.keys) < 1e-4
    k, v = (np.asarray(x).swapaxes(1, 2) for x in (new.keys, new.values))
    assert error(out, oracles.attention(qkv[:, :, :6], k, v, start + count, True)) < 2e-6


def test_positions_that_do_not_fit_are_errors():
    cache = cached_attention.empty_cache_by_head(1, 8, 1, 4)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="3 positions after 6 do not fit"):
        attend = jax.jit(cached_attention.attend_by_head)
        jax.block_until_ready(attend(normal(1, 3, 3, 4), normal(2, 1, 3, 1, 2), cache, np.int32([6])))


def test_the_native_call_and_its_equations_agree():
    cache = ja.KVCache(*(normal(2, 2, 9, 16, seed=seed).astype(np.float16) for seed in (1, 2)))
    args = normal(2, 3, 8, 16), normal(2, 2, 3, 1, 8), cache, np.int32([0, 4])
    native = jax.jit(cached_attention.attend_by_head)(*args)
    equations = cached_attention.attend_by_head(*args)
    assert max(map(error, jax.tree.leaves(native), jax.tree.leaves(equations))) < 1e-4


def in_chunks(attend, qkv, cache, sizes, window):
    """Without rotation."""
    attend = jax.jit(functools.partial(attend, window=window))
    results = []
    for start, size in zip(np.cumsum([0, *sizes[:-1]]), sizes, strict=True):
        out, cache = attend(
            qkv[:, start : start + size], np.ones((2, 1, size, 1, 0), np.float32), cache, np.int32([start])
        )
        results.append(out)
    return np.concatenate(results, axis=1)


@pytest.mark.parametrize("window", [1, 37, 64, 129])
def test_a_ring_gives_attention_over_the_window(implementation, window):
    qkv = normal(1, 420, 8, 24).astype(np.float16).astype(np.float32)
    cache = cached_attention.empty_cache_by_head(1, cached_attention.ring_slots(window, 64), 2, 24)
    attend = cached_attention.attend_by_head
    if implementation == "xla":
        attend = cached_attention.attend
        cache = jax.tree.map(lambda x: x.swapaxes(1, 2), cache)
    out = in_chunks(attend, qkv, cache, [64, 1, 64, 64, 1, 1, 64, 64, 64, *[1] * 33], window)
    q, k, v = np.split(np.float64(qkv[0]).swapaxes(0, 1), [4, 6])
    weights = np.exp(q @ k.repeat(2, 0).mT / 24**0.5) * (np.tri(420) - np.tri(420, k=-window))
    assert error(out[0], (weights @ v.repeat(2, 0) / weights.sum(-1, keepdims=True)).swapaxes(0, 1)) < 2e-6


@pytest.mark.parametrize(("heads", "size", "window"), [(1, 64, None), (3, 21, None), (4, 32, 70)])
def test_a_position_gives_the_same_bits_alone_as_in_a_chunk(isa, heads, size, window):
    qkv = normal(1, 200, heads + 2, size)
    cache = cached_attention.empty_cache_by_head(1, 320, 1, size)
    whole, apart = (
        in_chunks(cached_attention.attend_by_head, qkv, cache, sizes, window) for sizes in ([200], [40, *[1] * 120, 40])
    )
    np.testing.assert_array_equal(whole, apart)


def test_a_ring_that_is_too_small_for_a_chunk_is_an_error():
    cache = cached_attention.empty_cache_by_head(1, 64, 1, 4)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="40 positions after 40 do not fit"):
        in_chunks(cached_attention.attend_by_head, normal(1, 80, 3, 4), cache, [40, 40], window=26)
