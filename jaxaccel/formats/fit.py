"""Running a format's fit, and the steps that the fits in `fitted/` share.

A fit chooses the codes last, against the scale as it was rounded for storage.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.formats import layout
from jaxaccel.formats.description import GROUP, Columns, Format
from jaxaccel.formats.loops import repeat

HEADROOM = 17
"""Weights are scaled to just under this power of two, where the largest int4 scale still fits a float16."""


def exponent_for(peak_bits: Any, xp: Any = jnp) -> Any:
    """Returns the power of two to divide a layer by, from the bits of its largest magnitude in float32."""
    return xp.maximum((peak_bits >> 23) - 126 - HEADROOM, -126)


def pack_block(
    spec: Format, w: jax.Array, is_real: jax.Array, length: jax.Array | int, shards: tuple[str, ...] = ()
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the words and scales of some rows, and for each group the sums of its squared errors and values.

    Args:
      spec: the format.
      w: whole columns, or for a format with scales per group, any whole groups or super-blocks.
      is_real: for each row, whether it is no padding.
      length: as in `Columns`.
      shards: as in `Columns`.
    """
    codes, scales = fit(spec, w, Columns(length, shards))
    words = layout.pack_codes(codes, spec.bits)
    error = jnp.where(is_real[:, None], layout.unpack(spec, words, scales) - w, 0)
    squares = [jnp.square(x).reshape(-1, GROUP * w.shape[1]).sum(axis=1) for x in (error, w)]
    return words, scales, jnp.stack(squares, axis=1)


def fit(spec: Format, w: jax.Array, columns: Columns | None = None) -> tuple[jax.Array, jax.Array]:
    """Returns `int32[padded inputs, columns]` codes and `uint16[scale rows, columns]` scales."""
    assert spec.fit is not None
    signed_codes, scales = spec.fit(spec, w, columns or Columns(len(w)))
    return signed_codes.astype(jnp.int32).reshape(w.shape) + spec.offset, scales


def fit_groups(spec: Format, w: jax.Array, columns: Columns, *, peak_codes: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """Fits `Scales.GROUP` for a format whose offset is half of its codes. With `peak_codes` bound, it is a `Fit`.

    Args:
      spec: the format.
      w: the weights.
      columns: is not needed.
      peak_codes: the codes at which a group's largest magnitude is tried. Past the offset it clips, and the other
        values get finer steps.

    Returns:
      The codes less the offset, and the stored scales.
    """
    w = w.reshape(-1, GROUP, w.shape[1])
    low = w.min(axis=1, keepdims=True)
    high = w.max(axis=1, keepdims=True)
    # There is one more negative code than positive ones, so the scale takes the sign that gives it to the peak.
    per_peak = divide(-1.0, jnp.where(high > -low, high, low))

    def signed_codes(inverse_scale: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(w * inverse_scale), -spec.offset, spec.highest_code - spec.offset)

    def trial(peak_code: jax.Array) -> tuple[jax.Array, jax.Array]:
        inverse = per_peak * peak_code
        q = signed_codes(inverse)
        # Sums of the small remainder, not of the weights: float32 could not tell int8 candidates apart by those.
        rest = w * inverse - q
        rr, rq, qq = group_sums(rest * rest, rest * q, q * q)
        scale = divide(1.0, inverse)
        stretch = divide(rq, qq)
        fitted = scale * (1 + stretch)
        stored = as_stored(fitted.astype(jnp.float16))
        return (rr - stretch * rq) * scale * scale + qq * (stored - fitted) ** 2, stored

    scale = best_candidate(trial, peak_codes)[0].astype(jnp.float16)
    return signed_codes(divide(1.0, as_stored(scale))), layout.pack_group_scales(scale[:, 0])


def divide(a: jax.Array | float, b: jax.Array) -> jax.Array:
    """Returns `a / b`, and 0 where `b` is 0, as it is for a block of zeros."""
    return jnp.where(b == 0, 0.0, a / jnp.where(b == 0, 1.0, b))


def as_stored(half: jax.Array) -> jax.Array:
    """Returns float16 values as float32, through their bits, because XLA may drop a conversion there and back."""
    return layout.half_to_float(layout.pack_group_scales(half).astype(jnp.int32))


def group_sums(*terms: jax.Array) -> tuple[jax.Array, ...]:
    """Sums each `[groups, GROUP, columns]` term to `[groups, 1, columns]`, all in one pass."""
    zeros = (np.float32(0),) * len(terms)
    totals = lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b)), (1,))
    return tuple(total[:, None] for total in totals)


def best_candidate(trial: Callable[[jax.Array], tuple[jax.Array, ...]], candidates: np.ndarray) -> list[jax.Array]:
    """Returns, per group, the results of the candidate with the lowest loss. `trial` returns `(loss, *results)`."""

    def keep_better(number: jax.Array, best: list[jax.Array]) -> list[jax.Array]:
        tried = trial(jnp.asarray(candidates, jnp.float32)[number])
        return [jnp.where(tried[0] < best[0], new, old) for new, old in zip(tried, best, strict=True)]

    loss, *results = jax.eval_shape(trial, np.float32(0))
    start = [jnp.full_like(loss, jnp.inf), *map(jnp.zeros_like, results)]
    return repeat(len(candidates), keep_better, start)[1:]
