"""`ternary`: -1, 0 or 1, times a float32 scale per column."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats import layout
from jaxaccel.formats.description import GROUP, Columns, Format, Scales
from jaxaccel.formats.fit import divide, group_sums
from jaxaccel.formats.loops import repeat

_LLOYD_STEPS = 8


def _fit(spec: Format, w: jax.Array, columns: Columns) -> tuple[jax.Array, jax.Array]:
    """Finds each column's scale by Lloyd's algorithm, from the column's mean magnitude."""
    w = w.reshape(-1, GROUP, w.shape[1])
    peak = lax.pmax(jnp.abs(w).max(axis=(0, 1), keepdims=True), columns.shards)

    def lloyd_step(_: jax.Array, scale: jax.Array) -> jax.Array:
        # The mean is taken as a distance from the peak, which is exactly 0 for a column that is ternary already.
        kept = jnp.maximum(jnp.sign(jnp.abs(w) - scale / 2), 0.0)
        totals = group_sums(kept * (peak - jnp.abs(w)), kept)
        shortfall, count = (lax.psum(total.sum(0, keepdims=True), columns.shards) for total in totals)
        return peak - divide(shortfall, count)

    mean = lax.pmean(jnp.abs(w).sum(axis=(0, 1), keepdims=True) / columns.length, columns.shards)
    scale = repeat(_LLOYD_STEPS, lloyd_step, mean)
    return jnp.where(jnp.abs(w) > scale / 2, jnp.sign(w), 0.0), layout.pack_column_scales(scale[0, 0])


FORMAT = Format(
    "ternary",
    bits=2,
    offset=1,
    scales=Scales.COLUMN,
    levels=3,
    fit=_fit,
    typical_error=0.436,
    finer="int4",
)
