"""Choosing the scales and codes that minimize a weight's squared error.

Each fit takes `float32[padded inputs, columns]` with magnitudes under `2 ** HEADROOM`, and returns the codes and
the stored scales. Codes are always chosen last, against the scale as it was rounded for storage.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.formats import layout
from jaxaccel.formats.loops import repeat
from jaxaccel.formats.spec import GROUP, SUPER_BLOCK, Format, Scales

HEADROOM = 17
"""Weights are scaled to just under this power of two, where the largest int4 scale still fits a float16."""

_TERNARY_STEPS = 8

# The code that a group's largest value is tried at. Past the last code it clips, and the others get finer steps.
_PEAK_CODES = {
    4: np.linspace(6.75, 9.0, 10),
    5: np.linspace(14.0, 17.0, 10),
    6: np.linspace(29.0, 33.0, 9),
    8: np.array([128.0, 127.0, 126.0, 125.0, 124.0, 123.0]),
}
_RANGE_CODES = np.linspace(14.0, 16.5, 11)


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
      length: of a stored column, which `w` may exceed with rows of zeros.
      shards: the names of the mapped axes along which other rows of the same columns lie.
    """
    codes, scales = fit(spec, w, length, shards)
    words = layout.pack_codes(codes, spec.bits)
    lost = jnp.where(is_real[:, None], layout.unpack(spec, words, scales) - w, 0)
    return (
        words,
        scales,
        jnp.stack([jnp.square(x).reshape(-1, GROUP * w.shape[1]).sum(axis=1) for x in (lost, w)], axis=1),
    )


def fit(
    spec: Format, w: jax.Array, length: jax.Array | int | None = None, shards: tuple[str, ...] = ()
) -> tuple[jax.Array, jax.Array]:
    """Returns `int32[padded inputs, columns]` codes and `uint16[scale rows, columns]` scales."""
    ternary = functools.partial(_fit_ternary, length=len(w) if length is None else length)
    by_column: Any = functools.partial(ternary if spec.bits == 2 else _fit_columns, shards=shards)
    fitter = {Scales.COLUMN: by_column, Scales.GROUP: _fit_groups, Scales.SUPER: _fit_super_blocks}[spec.scales]
    steps, scales = fitter(spec, w)
    return steps.astype(jnp.int32).reshape(w.shape) + spec.offset, scales


def divide(a: jax.Array | float, b: jax.Array) -> jax.Array:
    """`a / b`, and 0 where b is 0, as it is for a block of zeros."""
    return jnp.where(b == 0, 0.0, a / jnp.where(b == 0, 1.0, b))


def _sums(*terms: jax.Array) -> tuple[jax.Array, ...]:
    """Sums each term over the inputs of a group, in one pass."""
    zeros = (np.float32(0),) * len(terms)
    totals = lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b)), (1,))
    return tuple(total[:, None] for total in totals)


def _best(trial: Callable[[jax.Array], tuple[jax.Array, ...]], candidates: np.ndarray) -> list[jax.Array]:
    """Per group, the results of the candidate whose trial has the lowest loss. A trial gives `(loss, *results)`."""

    def keep_better(number: jax.Array, best: list[jax.Array]) -> list[jax.Array]:
        tried = trial(jnp.asarray(candidates, jnp.float32)[number])
        return [jnp.where(tried[0] < best[0], new, old) for new, old in zip(tried, best, strict=True)]

    loss, *results = jax.eval_shape(trial, np.float32(0))
    start = [jnp.full_like(loss, jnp.inf), *map(jnp.zeros_like, results)]
    return repeat(len(candidates), keep_better, start)[1:]


def _fit_ternary(
    spec: Format, w: jax.Array, length: jax.Array | int, shards: tuple[str, ...]
) -> tuple[jax.Array, jax.Array]:
    w = w.reshape(-1, GROUP, w.shape[1])
    peak = lax.pmax(jnp.abs(w).max(axis=(0, 1), keepdims=True), shards)

    def lloyd_step(_: jax.Array, scale: jax.Array) -> jax.Array:
        # The mean is taken as a distance from the peak, which is exactly 0 for a column that is ternary already.
        kept = jnp.maximum(jnp.sign(jnp.abs(w) - scale / 2), 0.0)
        totals = _sums(kept * (peak - jnp.abs(w)), kept)
        shortfall, count = (lax.psum(total.sum(0, keepdims=True), shards) for total in totals)
        return peak - divide(shortfall, count)

    mean = lax.pmean(jnp.abs(w).sum(axis=(0, 1), keepdims=True) / length, shards)
    scale = repeat(_TERNARY_STEPS, lloyd_step, mean)
    return jnp.where(jnp.abs(w) > scale / 2, jnp.sign(w), 0.0), layout.pack_column_scales(scale[0, 0])


def _fit_columns(spec: Format, w: jax.Array, shards: tuple[str, ...]) -> tuple[jax.Array, jax.Array]:
    # Over a whole column the roundings average out, so that a search among scales would gain next to nothing.
    largest_code = spec.offset - 1
    scale = lax.pmax(jnp.abs(w).max(axis=0, keepdims=True), shards) / largest_code
    return jnp.round(divide(w, scale)), layout.pack_column_scales(scale[0])


def _fit_groups(spec: Format, w: jax.Array) -> tuple[jax.Array, jax.Array]:
    w = w.reshape(-1, GROUP, w.shape[1])
    low = w.min(axis=1, keepdims=True)
    high = w.max(axis=1, keepdims=True)
    # There is one more negative step than positive ones, so the scale takes the sign that gives it to the peak.
    per_peak = divide(-1.0, jnp.where(high > -low, high, low))

    def steps(inverse_scale: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(w * inverse_scale), -spec.offset, spec.offset - 1)

    def trial(peak_code: jax.Array) -> tuple[jax.Array, jax.Array]:
        inverse = per_peak * peak_code
        q = steps(inverse)
        # Sums of the small remainder, not of the weights: float32 could not tell int8 candidates apart by those.
        rest = w * inverse - q
        rr, rq, qq = _sums(rest * rest, rest * q, q * q)
        scale = divide(1.0, inverse)
        stretch = divide(rq, qq)
        fitted = scale * (1 + stretch)
        stored = as_stored(fitted.astype(jnp.float16))
        return (rr - stretch * rq) * scale * scale + qq * (stored - fitted) ** 2, stored

    scale = _best(trial, _PEAK_CODES[spec.bits])[0].astype(jnp.float16)
    return steps(divide(1.0, as_stored(scale))), layout.pack_group_scales(scale[:, 0])


def _fit_super_blocks(spec: Format, w: jax.Array) -> tuple[jax.Array, jax.Array]:
    w = w.reshape(-1, GROUP, w.shape[1])
    # GGML subtracts an unsigned minimum, so the lowest code cannot stand for a positive value.
    low = jnp.minimum(w.min(axis=1, keepdims=True), 0.0)
    per_range = divide(1.0, w.max(axis=1, keepdims=True) - low)
    (sum_w,) = _sums(w)

    def steps(minimum: jax.Array, inverse_scale: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round((w + minimum) * inverse_scale), 0, 2**spec.bits - 1)

    def trial(range_code: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        q = steps(-low, per_range * range_code)
        sum_q, qq, wq = _sums(q, q * q, w * q)
        slope = divide(GROUP * wq - sum_w * sum_q, GROUP * qq - sum_q * sum_q)
        minimum = jnp.maximum((slope * sum_q - sum_w) / GROUP, 0.0)
        scale = jnp.maximum(divide(wq + minimum * sum_q, qq), 0.0)
        loss = scale * (scale * qq - 2 * wq - 2 * minimum * sum_q) + minimum * (GROUP * minimum + 2 * sum_w)
        return loss, scale, minimum

    def six_bits(values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        blocks = values.reshape(-1, SUPER_BLOCK // GROUP, values.shape[2])
        unit = (blocks.max(axis=1, keepdims=True) / 63).astype(jnp.float16)
        codes = jnp.minimum(jnp.round(divide(blocks, as_stored(unit))), 63)
        return codes, unit, (codes * as_stored(unit)).reshape(values.shape)

    (scale_codes, d, scale), (minimum_codes, dmin, minimum) = map(six_bits, _best(trial, _RANGE_CODES))
    return steps(minimum, divide(1.0, scale)), layout.pack_super_scales(scale_codes, minimum_codes, d, dmin)


def as_stored(half: jax.Array) -> jax.Array:
    # Through the bits, because XLA may drop a conversion to float16 and back.
    return layout.half_to_float(layout.pack_group_scales(half).astype(jnp.int32))
