"""Rounding to ternary values, in a way that can be trained through. Tracing recognises the function by its name."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats.array import Split


@functools.partial(jax.jit, static_argnums=1)
def round_to_ternary(w: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """`-s`, 0 or `s`, with one `s` for each vector along `axes`. The gradient passes straight through.

    Values under 0.7 of the mean magnitude become 0, and `s` is the mean magnitude of the rest (Li et al., 2016).
    """
    fixed = lax.stop_gradient(w)
    size = jnp.abs(fixed).astype(jnp.float32)
    kept = size > 0.7 * size.mean(axes, keepdims=True)
    count = kept.sum(axes, keepdims=True, dtype=jnp.float32)
    scale = (jnp.where(kept, size, 0).sum(axes, keepdims=True) / jnp.maximum(count, 1)).astype(w.dtype)
    return jnp.where(kept, jnp.sign(fixed) * scale, 0) + (w - fixed)


def round_as(w: jax.Array, split: Split) -> jax.Array:
    """Rounded so that `split` packs it to `"ternary"` without loss."""
    return round_to_ternary(w.reshape(split.shape), split.in_axes).reshape(w.shape)
