"""Our decoder's attention: rotating new positions, writing them to a cache, and attending to it.

With a sliding window the cache is a ring, in which position `p` lies in slot `p % slots`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.kernels import fusion
from jaxaccel.kernels.attention import attention
from jaxaccel.kernels.checks import Implementation
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.kv_cache import KVCache

_KEY_BLOCK = 64
"""The native kernel reads so many slots at once, so a ring must not wrap within them."""


def ring_slots(window: int, longest_chunk: int) -> int:
    """Returns the size of a ring in which no chunk of new positions overwrites one that its first query sees."""
    return ceil_div(window - 1 + longest_chunk, _KEY_BLOCK) * _KEY_BLOCK


def attend_without_cache(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    rotary: jax.Array,
    implementation: Implementation | None,
    window: int | None,
) -> jax.Array:
    """Rotates the queries and keys of whole sequences, and attends causally."""
    q = _rotate(q, rotary)
    k = _rotate(k, rotary)
    if window is None or window >= q.shape[1]:
        return attention(q, k, v, causal=True, implementation=implementation)
    positions = jnp.arange(q.shape[1])[None]
    return _attend_in_window(q, k, v, positions, positions, window)


def attend(
    qkv: jax.Array,
    rotary: jax.Array,
    cache: KVCache,
    start: jax.Array,
    implementation: Implementation | None = None,
    window: int | None = None,
) -> tuple[jax.Array, KVCache]:
    """Rotates queries and keys, writes keys and values to the cache at `start`, and attends causally.

    Args:
      qkv: `[batch, count, heads + 2 * kv_heads, head_size]`.
      rotary: cosines and sines, `[2, batch, count, 1, pairs]`.
      cache: the keys and values of the earlier positions.
      start: `[batch]`, the number of earlier positions in each row.
      implementation: as for `attention`.
      window: how many positions a query sees. The cache has room for all positions, or has `ring_slots`.

    Returns:
      `[batch, count, heads, head_size]`, and the new cache.
    """
    batch, slots, kv_heads, _ = cache.keys.shape
    q, k, v = jnp.split(qkv, [qkv.shape[2] - 2 * kv_heads, qkv.shape[2] - kv_heads], axis=2)
    q = _rotate(q, rotary)
    k = _rotate(k, rotary)
    if window is None or window > slots:
        cache = cache.write(k, v, start)
        lengths = start + qkv.shape[1]
        attended = attention(q, cache.keys, cache.values, causal=True, lengths=lengths, implementation=implementation)
        return attended, cache

    positions = start[:, None] + jnp.arange(qkv.shape[1])[None]
    indices = jnp.arange(batch)[:, None], positions % slots
    keys = cache.keys.at[indices].set(k.astype(cache.keys.dtype), unique_indices=True)
    values = cache.values.at[indices].set(v.astype(cache.values.dtype), unique_indices=True)
    last = positions[:, -1:]
    key_positions = last - (last - jnp.arange(slots)[None]) % slots
    return _attend_in_window(q, keys, values, positions, key_positions, window), KVCache(keys, values)


def empty_cache_by_head(batch: int, slots: int, kv_heads: int, head_size: int) -> KVCache:
    """Returns a cache in float16 that lies head by head, so that each of a CPU's threads reads one stream."""
    shape = (batch, kv_heads, slots, head_size)
    return KVCache(jnp.zeros(shape, jnp.float16), jnp.zeros(shape, jnp.float16))


def attend_by_head(
    qkv: jax.Array, rotary: jax.Array, cache: KVCache, start: jax.Array, window: int | None = None
) -> tuple[jax.Array, KVCache]:
    """Returns what `attend` does, for a cache from `empty_cache_by_head`. On a CPU it is one native call."""
    inputs = qkv, rotary, start, cache.keys, cache.values
    reference = jax.make_jaxpr(functools.partial(_reference, window))(*inputs)
    native = functools.partial(_native, window)
    attended, keys, values = fusion.fused(inputs, name="attention", reference=reference, native=native)
    return attended, KVCache(keys, values)


def _rotate(heads: jax.Array, rotary: jax.Array) -> jax.Array:
    """Returns heads in which each feature of the first run is rotated together with the same one of the second."""
    cos, sin = rotary
    pairs = rotary.shape[-1]
    first, second, rest = jnp.split(heads, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _attend_in_window(
    q: jax.Array, k: jax.Array, v: jax.Array, query_positions: jax.Array, key_positions: jax.Array, window: int
) -> jax.Array:
    """Attends by `[batch, queries]` and `[batch, slots]` positions. A slot with a negative position is empty."""
    batch, queries, heads, size = q.shape
    ages = query_positions[:, :, None] - key_positions[:, None, :]
    visible = (ages >= 0) & (ages < window) & (key_positions[:, None, :] >= 0)
    grouped = q.reshape(batch, queries, k.shape[2], heads // k.shape[2], size) * size**-0.5
    scores = jnp.einsum("bqhgd,bshd->bhgqs", grouped, k.astype(q.dtype), precision="highest")
    weights = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf))
    return jnp.einsum("bhgqs,bshd->bqhgd", weights, v.astype(q.dtype), precision="highest").reshape(q.shape)


def _reference(
    window: int | None, qkv: jax.Array, rotary: jax.Array, start: jax.Array, *cached: jax.Array
) -> list[jax.Array]:
    attended, cache = attend(qkv, rotary, KVCache(*(x.swapaxes(1, 2) for x in cached)), start, window=window)
    return [attended, cache.keys.swapaxes(1, 2), cache.values.swapaxes(1, 2)]


def _native(
    window: int | None, qkv: jax.Array, rotary: jax.Array, start: jax.Array, keys: jax.Array, values: jax.Array
) -> list[jax.Array]:
    batch, count, qkv_heads, head_size = qkv.shape
    attended = jax.ShapeDtypeStruct((batch, count, qkv_heads - 2 * keys.shape[1], head_size), jnp.float32)
    cached = jax.ShapeDtypeStruct(keys.shape, jnp.float16)
    target = library.TARGETS["jaxaccel_cached_attention"]
    call = jax.ffi.ffi_call(target, (attended, cached, cached), input_output_aliases={3: 1, 4: 2})
    return list(call(qkv, rotary[:, :, :, 0], start, keys, values, window=np.int64(window or 0)))
