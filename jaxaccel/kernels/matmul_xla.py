"""The packed matmul in plain JAX: the reference, and the path where there is no native code."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats import layout
from jaxaccel.formats.loops import repeat
from jaxaccel.formats.spec import FORMATS, GROUP, PANEL, Format


def round_activations(spec: Format, x: jax.Array) -> jax.Array:
    """What is left of `float32[rows, inputs]` in int8, with the scales that suit this format of weights."""
    rows, inputs = x.shape
    span = inputs if spec.rounds_whole_rows else 2 * GROUP if spec.bits == 2 else GROUP
    spans = jnp.pad(x, ((0, 0), (0, -inputs % span))).reshape(rows, -1, span)
    peak = jnp.abs(spans).max(axis=-1, keepdims=True)
    inverse = jnp.where(peak > 2.0**-119, 127 / peak, 0.0)
    return (jnp.round(spans * inverse) * (peak / 127)).reshape(rows, -1)[:, :inputs]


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
    shape = (*x.shape[:-1], width)
    if x.size == 0 or codes.size == 0:
        return jnp.zeros_like(x, shape=shape)
    layers = exponent.size
    codes, scales = (leaf.reshape(layers, *leaf.shape[-3:]) for leaf in (codes, scales))

    def one_layer(operands: tuple[jax.Array, jax.Array]) -> jax.Array:
        rows, index = operands
        product = _panel_by_panel(FORMATS[format], rows.astype(jnp.float32), codes, scales, index, mode)
        gain = layout.power_of_two(exponent.reshape(layers)[index])
        return product[:, :width] * jnp.where((index >= 0) & (index < layers), gain, jnp.nan)

    rows = x.reshape(layer.size, math.prod(x.shape[layer.ndim : -1]), x.shape[-1])
    out = one_layer((rows[0], layer)) if layer.ndim == 0 else lax.map(one_layer, (rows, layer.reshape(-1)))
    return out.reshape(shape).astype(x.dtype)


def _panel_by_panel(
    spec: Format, x: jax.Array, codes: jax.Array, scales: jax.Array, layer: jax.Array, mode: str
) -> jax.Array:
    """The padded product with one layer of a stack. One panel at a time is expanded to floats."""
    panels = jnp.arange(codes.shape[1])
    inputs = codes.shape[2] * 32 // spec.bits

    def expand(panel: jax.Array) -> jax.Array:
        return layout.unpack(spec, *(layout.widened(leaf[layer, panel]) for leaf in (codes, scales)))

    if mode == "transposed":
        parts = jnp.pad(x, ((0, 0), (0, panels.size * PANEL - x.shape[1]))).reshape(x.shape[0], -1, PANEL)

        def add(panel: jax.Array, total: jax.Array) -> jax.Array:
            return total + jnp.dot(parts[:, panel], expand(panel).T, precision="highest")

        return repeat(panels.size, add, jnp.zeros_like(x, shape=(x.shape[0], inputs)))

    x = jnp.pad(x, ((0, 0), (0, inputs - x.shape[1])))
    x = round_activations(spec, x) if mode == "int8" and not spec.floats else x
    out = lax.map(lambda panel: jnp.dot(x, expand(panel), precision="highest"), panels)
    return out.transpose(1, 0, 2).reshape(x.shape[0], -1)
