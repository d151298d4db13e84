"""From packed words and floats to what a matrix unit takes.

The TPU and Triton kernels multiply by *planes*. Plane `i` of a span holds input `i` of each of its 16 groups, so it has
the shape of the span's scales, and of one word of each group. Unpacking is then elementwise: no value crosses a lane.
The activations are put in the same order beforehand.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats import layout
from jaxaccel.formats.spec import Format, Scales

Factors = tuple[jax.Array, ...]
"""A span's scales and then its minima, as far as the format has them per group."""


def factors(
    spec: Format,
    rows: jax.Array,
    group: jax.Array,
    axis: int,
    half: Callable[[jax.Array], jax.Array] = layout.half_to_float,
) -> Factors:
    """Decodes a span's rows of scales, which are widened to int32. `group` counts from 0 to 15 along `axis`."""
    if spec.scales is Scales.GROUP:
        return (half(rows),)
    nibbles = (rows >> 12) << ((group & 7) * 4)
    in_first_block = group < 8

    def total(values: jax.Array) -> jax.Array:
        return lax.broadcast_in_dim(jnp.sum(values, axis, jnp.int32), rows.shape, (1 - axis,))

    multipliers = jnp.where(
        in_first_block, total(jnp.where(in_first_block, nibbles, 0)), total(jnp.where(in_first_block, 0, nibbles))
    )
    scale = (rows & 63).astype(jnp.float32)
    minimum = ((rows >> 6) & 63).astype(jnp.float32)
    return half(multipliers) * scale, half(multipliers >> 16) * minimum


def native_half(bits: jax.Array) -> jax.Array:
    """Computes `layout.half_to_float` in one instruction, where the chip has it."""
    return lax.bitcast_convert_type(bits.astype(jnp.int16), jnp.float16).astype(jnp.float32)


def planes(spec: Format, words: jax.Array, factors: Factors) -> Iterator[jax.Array]:
    """Yields the float32 planes that one word of each group holds, in the order of their inputs."""
    halves = words, words >> 16
    for position in range(32 // spec.bits):
        half, shift = divmod(layout.field_shift(spec.bits, position), 16)
        # Under this exponent the field counts whole numbers where it lies. GPUs convert integers far more slowly.
        bits = (halves[half] & (((1 << spec.bits) - 1) << shift)) | ((150 - shift) << 23)
        value = lax.bitcast_convert_type(bits, jnp.float32) - float((1 << (23 - shift)) + spec.offset)
        if factors:
            value *= factors[0]
        yield value - factors[1] if len(factors) > 1 else value


def terms_of(dtype: Any) -> int:
    """Returns how many bfloat16 values it takes to hold one value of this dtype."""
    return {"bfloat16": 1, "float16": 2, "float32": 3}[jnp.dtype(dtype).name]


def split(x: jax.Array, terms: int) -> list[jax.Array]:
    """Returns `terms` bfloat16 arrays whose sum is `x`, to 8 bits for each."""
    parts = []
    for _ in range(terms - 1):
        x = x.astype(jnp.float32)
        # A mask, because XLA would remove a conversion there and back.
        parts.append(lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -0x10000, jnp.float32))
        x -= parts[-1]
    return [part.astype(jnp.bfloat16) for part in (*parts, x)]


def pairs(left: Sequence[Any], right: Sequence[Any]) -> Iterable[tuple[Any, Any]]:
    """Returns the pairs of terms of two split values whose products float32 would notice, the smallest first."""
    orders = [(i, j) for i in range(len(left)) for j in range(len(right)) if i + j < 3]
    return [(left[i], right[j]) for i, j in sorted(orders, key=sum, reverse=True)]
