"""`int8_channel`: a code from -127 to 127, times a float32 scale per column."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats import layout
from jaxaccel.formats.description import Columns, Format, Scales
from jaxaccel.formats.fit import divide


def _fit(spec: Format, w: jax.Array, columns: Columns) -> tuple[jax.Array, jax.Array]:
    """Maps each column's largest magnitude to the highest code."""
    # Over a whole column the roundings average out, so that a search among scales would gain next to nothing.
    peak = lax.pmax(jnp.abs(w).max(axis=0, keepdims=True), columns.shards)
    scale = peak / (spec.highest_code - spec.offset)
    return jnp.round(divide(w, scale)), layout.pack_column_scales(scale[0])


FORMAT = Format(
    "int8_channel",
    bits=8,
    offset=128,
    scales=Scales.COLUMN,
    fit=_fit,
    typical_error=0.0078,
    finer="int8",
)
