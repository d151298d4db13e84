"""Where each bit of a packed weight lives.

Every function works on `[rows, columns]` arrays, of a panel or of any choice of columns.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats.description import GROUP, PANEL, SUPER_BLOCK, Format, Scales

_GROUPS_PER_SUPER = SUPER_BLOCK // GROUP


def field_shift(bits: int, position: Any) -> Any:
    """Returns the lowest bit of the code that is at this position among a word's inputs."""
    # Input 4f + b is field f of byte b, so one shift and mask gives a CPU dot instruction its four bytes.
    return (position & 3) * 8 + (position >> 2) * bits


def _field_shifts(bits: int, shape: tuple[int, int, int]) -> jax.Array:
    return field_shift(bits, lax.broadcasted_iota(jnp.int32, shape, 1))


def pack_codes(codes: jax.Array, bits: int) -> jax.Array:
    """Packs `int32[inputs, columns]` codes into `int32[inputs * bits / 32, columns]` words."""
    if bits in (5, 6):
        groups = len(codes) // GROUP
        columns = codes.shape[1]
        low = pack_codes(codes & 15, 4).reshape(groups, 4, columns)
        high = pack_codes(codes >> 4, bits - 4).reshape(groups, bits - 4, columns)
        return lax.collapse(jnp.concatenate([low, high], axis=1), 0, 2)
    shape = (codes.shape[0] * bits // 32, 32 // bits, codes.shape[1])
    return jnp.sum(codes.reshape(shape) << _field_shifts(bits, shape), axis=1, dtype=jnp.int32)


def unpack_codes(words: jax.Array, bits: int) -> jax.Array:
    """Returns the `int32[inputs, columns]` codes that `pack_codes` packed into these words."""
    if bits in (5, 6):  # A group has four words of low nibbles, and then the high bits as codes of their own.
        groups = words.reshape(len(words) // bits, bits, words.shape[1])
        low, high = (lax.collapse(part, 0, 2) for part in (groups[:, :4], groups[:, 4:]))
        return unpack_codes(low, 4) | unpack_codes(high, bits - 4) << 4
    shape = (words.shape[0], 32 // bits, words.shape[1])
    codes = (words[:, None, :] >> _field_shifts(bits, shape)) & ((1 << bits) - 1)
    return codes.reshape(shape[0] * shape[1], shape[2])


def pack_column_scales(scale: jax.Array) -> jax.Array:
    """Packs `float32[columns]` scales into `uint16[2, columns]`."""
    bits = lax.bitcast_convert_type(scale, jnp.uint32)
    return jnp.stack([bits & 0xFFFF, bits >> 16]).astype(jnp.uint16)


def pack_group_scales(scale: jax.Array) -> jax.Array:
    """Returns the bits of `float16[groups, columns]` scales as uint16."""
    return lax.bitcast_convert_type(scale, jnp.uint16)


def pack_super_scales(scale: jax.Array, minimum: jax.Array, d: jax.Array, dmin: jax.Array) -> jax.Array:
    """Packs 6-bit `[blocks, 8, columns]` scales and minima with their `float16[blocks, 1, columns]` multipliers."""
    multipliers = pack_group_scales(d).astype(jnp.int32) | (pack_group_scales(dmin).astype(jnp.int32) << 16)
    nibbles = (multipliers >> (4 * lax.broadcasted_iota(jnp.int32, scale.shape, 1))) & 15
    rows = scale.astype(jnp.int32) | (minimum.astype(jnp.int32) << 6) | (nibbles << 12)
    return rows.astype(jnp.uint16).reshape(-1, scale.shape[2])


def widened(leaf: jax.Array) -> jax.Array:
    """Returns codes or scales with a narrow panel padded to 128 columns."""
    return jnp.pad(leaf, [(0, 0)] * (leaf.ndim - 1) + [(0, PANEL - leaf.shape[-1])])


def half_to_float(bits: jax.Array) -> jax.Array:
    """Decodes the float16 in the low half of each int32. TPUs have no float16, and CPUs may flush its subnormals."""
    magnitude = bits & 0x7FFF
    normal = lax.bitcast_convert_type((magnitude << 13) + (112 << 23), jnp.float32)
    value = jnp.where(magnitude < 0x400, magnitude.astype(jnp.float32) * 2.0**-24, normal)
    value = jnp.where(magnitude >= 0x7C00, jnp.nan, value)
    return jnp.where((bits & 0x8000) != 0, -value, value)


def power_of_two(exponent: jax.Array) -> jax.Array:
    """Returns `2 ** exponent` exactly in float32, for an exponent from -126 to 127."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def unpack(spec: Format, words: jax.Array, scales: jax.Array) -> jax.Array:
    """Returns the `float32[padded inputs, columns]` values of some columns, without the layer's exponent."""
    values = _floats(spec, words) if spec.floats else (unpack_codes(words, spec.bits) - spec.offset).astype(jnp.float32)
    inputs, columns = values.shape
    if not values.size:
        return values

    def spread(factor: jax.Array) -> jax.Array:
        factor = factor.reshape(-1, 1, columns)
        return jnp.broadcast_to(factor, (len(factor), inputs // len(factor), columns)).reshape(inputs, columns)

    scale, minimum = factors(spec.scales, scales.astype(jnp.int32))
    return values * spread(scale) if minimum is None else values * spread(scale) - spread(minimum)


def _floats(spec: Format, words: jax.Array) -> jax.Array:
    if spec.bits == 32:
        return lax.bitcast_convert_type(words, jnp.float32)
    halves = lax.collapse(jnp.stack([words, words >> 16], axis=1), 0, 2)
    return half_to_float(halves) if spec.floats == "float16" else lax.bitcast_convert_type(halves << 16, jnp.float32)


def factors(kind: Scales, rows: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """Decodes rows of scales into the scales and any minima of equal runs of inputs, with the columns last."""
    if kind is Scales.COLUMN:
        return lax.bitcast_convert_type(rows[0] | rows[1] << 16, jnp.float32), None
    if kind in (Scales.GROUP, Scales.BLOCK):
        return half_to_float(rows), None
    if kind is Scales.PAIR:
        return half_to_float(rows[::2]), half_to_float(rows[1::2])
    if kind is Scales.HALVES:
        rows = rows.reshape(-1, _GROUPS_PER_SUPER + 1, 1, rows.shape[1])
        halves = jnp.concatenate([rows[:, :-1] << 24, rows[:, :-1] << 16], axis=2) >> 24
        return half_to_float(rows[:, -1:]) * halves.astype(jnp.float32), None
    rows = rows.reshape(-1, _GROUPS_PER_SUPER, rows.shape[1])
    nibbles = (rows >> 12) << (4 * lax.broadcasted_iota(jnp.int32, rows.shape, 1))
    multipliers = jnp.sum(nibbles, 1, jnp.int32, keepdims=True)
    scale = (rows & 63).astype(jnp.float32)
    minimum = ((rows >> 6) & 63).astype(jnp.float32)
    return half_to_float(multipliers) * scale, half_to_float(multipliers >> 16) * minimum
