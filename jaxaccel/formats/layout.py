"""Where each bit of a packed weight lives.

Every function works on `[rows, columns]` arrays, of a panel or of any choice of columns.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats.spec import GROUP, SUPER_BLOCK, Format, Scales

_GROUPS_PER_SUPER = SUPER_BLOCK // GROUP


def field_shift(bits: int, position: Any) -> Any:
    """The lowest bit of a word's input at this position."""
    # Input 4f + b is field f of byte b, so one shift and mask gives a CPU dot instruction its four bytes.
    return (position & 3) * 8 + (position >> 2) * bits


def _field_shifts(bits: int, shape: tuple[int, int, int]) -> jax.Array:
    return field_shift(bits, lax.broadcasted_iota(jnp.int32, shape, 1))


def pack_codes(codes: jax.Array, bits: int) -> jax.Array:
    """`int32[inputs, columns]` codes to `int32[inputs * bits / 32, columns]` words."""
    shape = (codes.shape[0] * bits // 32, 32 // bits, codes.shape[1])
    return jnp.sum(codes.reshape(shape) << _field_shifts(bits, shape), axis=1, dtype=jnp.int32)


def unpack_codes(words: jax.Array, bits: int) -> jax.Array:
    shape = (words.shape[0], 32 // bits, words.shape[1])
    codes = (words[:, None, :] >> _field_shifts(bits, shape)) & ((1 << bits) - 1)
    return codes.reshape(shape[0] * shape[1], shape[2])


def pack_column_scales(scale: jax.Array) -> jax.Array:
    """`float32[columns]` to `uint16[2, columns]`."""
    bits = lax.bitcast_convert_type(scale, jnp.uint32)
    return jnp.stack([bits & 0xFFFF, bits >> 16]).astype(jnp.uint16)


def pack_group_scales(scale: jax.Array) -> jax.Array:
    """`float16[groups, columns]` to `uint16[groups, columns]`."""
    return lax.bitcast_convert_type(scale, jnp.uint16)


def pack_super_scales(scale: jax.Array, minimum: jax.Array, d: jax.Array, dmin: jax.Array) -> jax.Array:
    """6-bit `[blocks, 8, columns]` scales and minima, and their `float16[blocks, 1, columns]` multipliers."""
    multipliers = pack_group_scales(d).astype(jnp.int32) | (pack_group_scales(dmin).astype(jnp.int32) << 16)
    nibbles = (multipliers >> (4 * lax.broadcasted_iota(jnp.int32, scale.shape, 1))) & 15
    rows = scale.astype(jnp.int32) | (minimum.astype(jnp.int32) << 6) | (nibbles << 12)
    return rows.astype(jnp.uint16).reshape(-1, scale.shape[2])


def half_to_float(bits: jax.Array) -> jax.Array:
    """The float16 in the low half of each int32. TPUs have no float16, and CPUs may flush its subnormals."""
    magnitude = bits & 0x7FFF
    normal = lax.bitcast_convert_type((magnitude << 13) + (112 << 23), jnp.float32)
    value = jnp.where(magnitude < 0x400, magnitude.astype(jnp.float32) * 2.0**-24, normal)
    value = jnp.where(magnitude >= 0x7C00, jnp.nan, value)
    return jnp.where((bits & 0x8000) != 0, -value, value)


def power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def unpack(spec: Format, words: jax.Array, scales: jax.Array) -> jax.Array:
    """The `float32[padded inputs, columns]` values of some columns, before the layer's exponent."""
    values = (unpack_codes(words, spec.bits) - spec.offset).astype(jnp.float32)
    rows = scales.astype(jnp.int32)
    inputs, columns = values.shape
    if spec.scales is Scales.COLUMN:
        halves = rows << (16 * lax.broadcasted_iota(jnp.int32, rows.shape, 0))
        return values * lax.bitcast_convert_type(jnp.sum(halves, 0, jnp.int32, keepdims=True), jnp.float32)

    def spread(per_group: jax.Array) -> jax.Array:
        per_group = per_group.reshape(inputs // GROUP, 1, columns)
        return jnp.broadcast_to(per_group, (inputs // GROUP, GROUP, columns)).reshape(inputs, columns)

    if spec.scales is Scales.GROUP:
        return values * spread(half_to_float(rows))
    rows = rows.reshape(inputs // SUPER_BLOCK, _GROUPS_PER_SUPER, columns)
    nibbles = (rows >> 12) << (4 * lax.broadcasted_iota(jnp.int32, rows.shape, 1))
    multipliers = jnp.sum(nibbles, 1, jnp.int32, keepdims=True)
    scale = half_to_float(multipliers) * (rows & 63).astype(jnp.float32)
    minimum = half_to_float(multipliers >> 16) * ((rows >> 6) & 63).astype(jnp.float32)
    return values * spread(scale) - spread(minimum)
