"""Rounding to the values of a packed format, in a way that can be trained through.

It is a primitive, so that tracing can tell it from any function of a user's, under every transformation.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxaccel.formats.array import Split
from jaxaccel.formats.convert import dequantize, quantize_as
from jaxaccel.formats.shards import reshape

primitive = Primitive("round_to_format")


def round_to(w: jax.Array, format: str, axes: tuple[int, ...]) -> jax.Array:
    """Returns the values that `w` has once it is packed along `axes`. The gradient passes straight through.

    For `"ternary"`, values under 0.7 of a vector's mean magnitude become 0, and the rest get their own mean magnitude
    (Li et al., 2016). For any other format, the values are those that `quantize` fits.
    """
    return primitive.bind(jnp.asarray(w), format=format, axes=axes)


def round_as(w: jax.Array, format: str, split: Split) -> jax.Array:
    """Returns the values that `w` has once it is packed by `split`, as `round_to` does."""
    split = split.joined
    return reshape(round_to(reshape(w, split.shape), format, split.in_axes), w.shape)


@functools.partial(jax.jit, static_argnames=("format", "axes"))
def arithmetic(w: jax.Array, *, format: str, axes: tuple[int, ...]) -> jax.Array:
    """Implements the primitive in plain JAX."""
    if format != "ternary":
        return dequantize(quantize_as(w, format, Split(w.shape, axes), "the weight")[0]).astype(w.dtype)
    magnitude = jnp.abs(w).astype(jnp.float32)
    kept = magnitude > 0.7 * magnitude.mean(axes, keepdims=True)
    count = kept.sum(axes, keepdims=True, dtype=jnp.float32)
    scale = (jnp.where(kept, magnitude, 0).sum(axes, keepdims=True) / jnp.maximum(count, 1)).astype(w.dtype)
    return jnp.where(jnp.isfinite(w), jnp.where(kept, jnp.sign(w) * scale, 0), jnp.nan)


def _batch(
    operands: Sequence[jax.Array], mapped: Sequence[int], *, format: str, axes: tuple[int, ...]
) -> tuple[jax.Array, int]:
    return round_to(operands[0], format, tuple(axis + (axis >= mapped[0]) for axis in axes)), mapped[0]


primitive.def_impl(arithmetic)
primitive.def_abstract_eval(lambda w, **_: w)
mlir.register_lowering(primitive, mlir.lower_fun(arithmetic, multiple_results=False))
ad.defjvp(primitive, lambda tangent, w, **_: tangent)
batching.primitive_batchers[primitive] = _batch
