"""Our decoder's attention: rotating new positions, writing them to a cache, and attending to it."""

import jax
import jax.numpy as jnp

from jaxaccel.kernels import fusion
from jaxaccel.kernels.attention import attention
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.kv_cache import KVCache


def rotate(heads: jax.Array, rotary: jax.Array) -> jax.Array:
    """Returns heads with each feature of their first run turned together with the same one of the second run."""
    cos, sin = rotary
    pairs = rotary.shape[-1]
    first, second, rest = jnp.split(heads, [pairs, 2 * pairs], axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def attend(
    qkv: jax.Array, rotary: jax.Array, cache: KVCache, start: jax.Array, implementation: str | None = None
) -> tuple[jax.Array, KVCache]:
    """Rotates queries and keys, writes keys and values to the cache at `start`, and attends causally.

    Args:
      qkv: `[batch, count, heads + 2 * kv_heads, head_size]`.
      rotary: cosines and sines, `[2, batch, count, 1, pairs]`.
      cache: with `start` live slots in each row.
      start: `[batch]`.
      implementation: of `attention`.

    Returns:
      `[batch, count, heads, head_size]`, and the new cache.
    """
    kv_heads = cache.keys.shape[2]
    q, k, v = jnp.split(qkv, [qkv.shape[2] - 2 * kv_heads, qkv.shape[2] - kv_heads], axis=2)
    cache = cache.write(rotate(k, rotary), v, start)
    lengths = start + qkv.shape[1]
    mixed = attention(
        rotate(q, rotary), cache.keys, cache.values, causal=True, lengths=lengths, implementation=implementation
    )
    return mixed, cache


def empty_cache_by_head(batch: int, slots: int, kv_heads: int, head_size: int) -> KVCache:
    """Returns a cache in float16 that lies head by head, so that each of a CPU's threads reads one stream."""
    return KVCache(*(jnp.zeros((batch, kv_heads, slots, head_size), jnp.float16) for _ in "kv"))


def attend_by_head(qkv: jax.Array, rotary: jax.Array, cache: KVCache, start: jax.Array) -> tuple[jax.Array, KVCache]:
    """Returns what `attend` does, for a cache from `empty_cache_by_head`. On a CPU it is one native call."""
    inputs = qkv, rotary, start, cache.keys, cache.values
    reference = jax.make_jaxpr(_reference)(*inputs)
    mixed, keys, values = fusion.fused(inputs, name="attention", reference=reference, native=_native)
    return mixed, KVCache(keys, values)


def _reference(qkv: jax.Array, rotary: jax.Array, start: jax.Array, *cached: jax.Array) -> list[jax.Array]:
    mixed, cache = attend(qkv, rotary, KVCache(*(x.swapaxes(1, 2) for x in cached)), start)
    return [mixed, cache.keys.swapaxes(1, 2), cache.values.swapaxes(1, 2)]


def _native(qkv: jax.Array, rotary: jax.Array, start: jax.Array, keys: jax.Array, values: jax.Array) -> list[jax.Array]:
    batch, count, joined, head_size = qkv.shape
    mixed = jax.ShapeDtypeStruct((batch, count, joined - 2 * keys.shape[1], head_size), jnp.float32)
    cached = jax.ShapeDtypeStruct(keys.shape, jnp.float16)
    target = library.TARGETS["jaxaccel_cached_attention"]
    call = jax.ffi.ffi_call(target, (mixed, cached, cached), input_output_aliases={3: 1, 4: 2})
    return list(call(qkv, rotary[:, :, :, 0], start, keys, values))
