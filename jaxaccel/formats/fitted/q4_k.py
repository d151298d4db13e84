"""`q4_k`: the values of GGML's Q4_K. A code from 0 to 15, times a 6-bit scale, less a 6-bit minimum, per group."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats import layout
from jaxaccel.formats.description import GROUP, SUPER_BLOCK, Columns, Format, Scales
from jaxaccel.formats.fit import as_stored, best_candidate, divide, group_sums

_RANGE_CODES = np.linspace(14.0, 16.5, 11)
"""The numbers of codes that a group's range is tried at."""


def _fit(spec: Format, w: jax.Array, columns: Columns) -> tuple[jax.Array, jax.Array]:
    """Fits each group's scale and minimum by least squares, and then rounds those to 6 bits."""
    w = w.reshape(-1, GROUP, w.shape[1])
    # GGML subtracts an unsigned minimum, so the lowest code cannot stand for a positive value.
    low = jnp.minimum(w.min(axis=1, keepdims=True), 0.0)
    per_range = divide(1.0, w.max(axis=1, keepdims=True) - low)
    (sum_w,) = group_sums(w)

    def codes(minimum: jax.Array, inverse_scale: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round((w + minimum) * inverse_scale), 0, spec.highest_code)

    def trial(range_code: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        q = codes(-low, per_range * range_code)
        sum_q, qq, wq = group_sums(q, q * q, w * q)
        slope = divide(GROUP * wq - sum_w * sum_q, GROUP * qq - sum_q * sum_q)
        minimum = jnp.maximum((slope * sum_q - sum_w) / GROUP, 0.0)
        scale = jnp.maximum(divide(wq + minimum * sum_q, qq), 0.0)
        loss = scale * (scale * qq - 2 * wq - 2 * minimum * sum_q) + minimum * (GROUP * minimum + 2 * sum_w)
        return loss, scale, minimum

    best_scale, best_minimum = best_candidate(trial, _RANGE_CODES)
    scale_codes, d, scale = _to_six_bits(best_scale)
    minimum_codes, dmin, minimum = _to_six_bits(best_minimum)
    return codes(minimum, divide(1.0, scale)), layout.pack_super_scales(scale_codes, minimum_codes, d, dmin)


def _to_six_bits(values: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns a 6-bit code for each group's value, each super-block's float16 multiplier, and the rounded values."""
    blocks = values.reshape(-1, SUPER_BLOCK // GROUP, values.shape[2])
    multiplier = (blocks.max(axis=1, keepdims=True) / 63).astype(jnp.float16)
    codes = jnp.minimum(jnp.round(divide(blocks, as_stored(multiplier))), 63)
    return codes, multiplier, (codes * as_stored(multiplier)).reshape(values.shape)


FORMAT = Format(
    "q4_k",
    bits=4,
    offset=0,
    scales=Scales.SUPER,
    fit=_fit,
    typical_error=0.071,
    finer="int8",
    is_budget_choice=True,
)
