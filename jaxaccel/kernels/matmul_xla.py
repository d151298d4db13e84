"""The packed matmul in plain JAX: the reference, and the path where there is no native code."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats import layout
from jaxaccel.formats.loops import repeat
from jaxaccel.formats.spec import FORMATS, PANEL, Format

_MAX_SUMMED_INPUTS = 1 << 17
"""With more inputs than this, a sum of 8-bit products might not fit an int32."""
_BLOCK_BYTES = 4 << 20
"""The most codes that are unpacked at once for an integer product, unless one panel has more."""


def round_activations(spec: Format, x: jax.Array) -> jax.Array:
    """Returns `float32[rows, inputs]` rounded to int8 and back, with the scales that suit this format of weights."""
    rows, inputs = x.shape
    span = spec.activation_span(inputs)
    spans = jnp.pad(x, ((0, 0), (0, -inputs % span))).reshape(rows, -1, span)
    codes, scale = _to_codes(spans)
    return (codes * scale).reshape(rows, -1)[:, :inputs]


def _to_codes(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns whole numbers from -127 to 127 in float32, and their scale along the last axis."""
    peak = jnp.abs(x).max(axis=-1, keepdims=True)
    inverse = jnp.where(peak > 2.0**-119, 127 / peak, 0.0)
    return jnp.round(x * inverse), peak / 127


def matmul(
    x: jax.Array,
    codes: jax.Array,
    scales: jax.Array,
    exponent: jax.Array,
    layer: jax.Array,
    *,
    format: str,
    mode: str,
    width: int,
) -> jax.Array:
    """Returns the product with the layers that `layer` picks, with `width` columns. A layer out of range gives NaN."""
    shape = (*x.shape[:-1], width)
    if x.size == 0 or codes.size == 0:
        return jnp.zeros_like(x, shape=shape)
    spec = FORMATS[format]
    layers = exponent.size
    codes, scales = (leaf.reshape(layers, *leaf.shape[-3:]) for leaf in (codes, scales))

    def one_layer(operands: tuple[jax.Array, jax.Array]) -> jax.Array:
        rows, index = operands
        rows = rows.astype(jnp.float32)
        if mode == "int8" and spec.rounds_whole_rows and rows.shape[1] <= _MAX_SUMMED_INPUTS:
            product = _in_integers(spec, rows, codes, scales, index)
        else:
            product = _panel_by_panel(spec, rows, codes, scales, index, mode)
        gain = layout.power_of_two(exponent.reshape(layers)[index])
        return product[:, :width] * jnp.where((index >= 0) & (index < layers), gain, jnp.nan)

    rows = x.reshape(layer.size, math.prod(x.shape[layer.ndim : -1]), x.shape[-1])
    out = one_layer((rows[0], layer)) if layer.ndim == 0 else lax.map(one_layer, (rows, layer.reshape(-1)))
    return out.reshape(shape).astype(x.dtype)


def _in_integers(spec: Format, x: jax.Array, codes: jax.Array, scales: jax.Array, layer: jax.Array) -> jax.Array:
    """Returns the padded product with one layer as `int8 x int8 -> int32`, with a scale per row and per column."""
    _, panels, words, _ = codes.shape
    rounded, row_scale = _to_codes(x)
    row_scale = jnp.where(jnp.isfinite(x).all(axis=1, keepdims=True), row_scale, jnp.nan)  # Integers hold no NaN.
    rounded = jnp.pad(rounded.astype(jnp.int8), ((0, 0), (0, 4 * words - x.shape[1])))
    # The activations take the order of the weight's bytes, since they are the smaller operand.
    by_byte = rounded.reshape(x.shape[0], words, 4).swapaxes(1, 2)

    def signed_bytes(block: jax.Array) -> list[jax.Array]:
        return [((block >> 8 * byte) & 255) - spec.offset for byte in range(4)]

    def multiply(block: jax.Array) -> jax.Array:
        planes = [plane.astype(jnp.int8).swapaxes(0, 1) for plane in signed_bytes(block)]
        matrix = jnp.concatenate(planes).reshape(4 * words, -1)
        return lax.dot(by_byte.reshape(x.shape[0], -1), matrix, preferred_element_type=jnp.int32)

    max_panels = max(_BLOCK_BYTES // (4 * words * PANEL), 1)
    block_panels = max(count for count in range(1, min(panels, max_panels) + 1) if panels % count == 0)
    if x.shape[0] == 1:
        # XLA fuses the unpacking into a sum, but not into a product, so this reads the weight once and stores nothing.
        row = by_byte[0].astype(jnp.int32)
        sums = sum(plane * row[byte][None, :, None] for byte, plane in enumerate(signed_bytes(codes[layer])))
        sums = jnp.sum(sums, axis=1, dtype=jnp.int32).reshape(1, -1)
    elif block_panels == panels:
        sums = multiply(codes[layer])
    else:
        blocks = codes.reshape(-1, panels // block_panels, block_panels, *codes.shape[2:])
        sums = lax.map(lambda number: multiply(blocks[layer, number]), jnp.arange(blocks.shape[1]))
        sums = sums.swapaxes(0, 1).reshape(x.shape[0], -1)
    column_scale, _ = layout.factors(spec.scales, scales[layer].swapaxes(0, 1).reshape(2, 1, -1).astype(jnp.int32))
    return sums.astype(jnp.float32) * column_scale * row_scale


def _panel_by_panel(
    spec: Format, x: jax.Array, codes: jax.Array, scales: jax.Array, layer: jax.Array, mode: str
) -> jax.Array:
    """Returns the padded product with one layer of a stack. One panel at a time is expanded to floats."""
    panels = jnp.arange(codes.shape[1])
    inputs = codes.shape[2] * 32 // spec.bits

    def expand(panel: jax.Array) -> jax.Array:
        return layout.unpack(spec, *(layout.widened(leaf[layer, panel]) for leaf in (codes, scales)))

    if mode == "transposed":
        x_panels = jnp.pad(x, ((0, 0), (0, panels.size * PANEL - x.shape[1]))).reshape(x.shape[0], -1, PANEL)

        def add(panel: jax.Array, total: jax.Array) -> jax.Array:
            return total + jnp.dot(x_panels[:, panel], expand(panel).T, precision="highest")

        return repeat(panels.size, add, jnp.zeros_like(x, shape=(x.shape[0], inputs)))

    x = jnp.pad(x, ((0, 0), (0, inputs - x.shape[1])))
    x = round_activations(spec, x) if mode == "int8" and not spec.floats else x
    out = lax.map(lambda panel: jnp.dot(x, expand(panel), precision="highest"), panels)
    return out.transpose(1, 0, 2).reshape(x.shape[0], -1)
