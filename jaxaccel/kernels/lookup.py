"""`lookup`: rows of a packed table."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxaccel.formats import hadamard, layout
from jaxaccel.formats.array import QuantizedArray, require_packed
from jaxaccel.formats.spec import PANEL
from jaxaccel.kernels import checks
from jaxaccel.kernels.primitive import without_explicit_axes


def lookup(table: QuantizedArray, ids: ArrayLike) -> jax.Array:
    """`dequantize(table)[ids]`, reading only those rows.

    Pack a `[vocabulary, features]` table with `axes=1`. `matmul(x, table)` then gives `x @ table.T`, so a tied
    embedding is stored once. An id outside the table is an error, or under `jit` a row of NaN.

    >>> import jaxaccel as ja
    >>> ja.lookup(ja.quantize(jnp.eye(3), "ternary", axes=1), [2, 0])
    Array([[0., 0., 1.],
           [1., 0., 0.]], dtype=float32)
    """
    require_packed("lookup", "the table", table)
    if table.stack_shape or table.outer_shape or table.out_axes != (0,):
        raise ValueError(
            f"lookup: the table must be one layer that contracts every axis but its first, as "
            f"quantize(table, format, axes=1) gives; {table} contracts the axes {table.axes} of {table.layer_shape}"
        )
    ids = checks.as_indices("lookup", "ids", ids, 0, table.shape[0] - 1)
    return take_columns(table, jnp.zeros_like(ids), ids).reshape(ids.shape + table.in_shape)


@jax.jit
def take_columns(qw: QuantizedArray, layers: jax.Array, columns: jax.Array) -> jax.Array:
    """`float32[*columns.shape, inputs]`: the values for these outputs of these layers, or NaN where there is none."""
    depth, inputs, outputs = qw.split.matrices
    codes, scales = (leaf.reshape(depth, *leaf.shape[-3:]) for leaf in (qw.codes, qw.scales))

    def take(
        codes: jax.Array, scales: jax.Array, exponent: jax.Array, layer: jax.Array, column: jax.Array
    ) -> jax.Array:
        words, rows = (leaf[layer, column // PANEL, :, column % PANEL, None] for leaf in (codes, scales))
        values = layout.unpack(qw.spec, words, rows)[:inputs, 0] * layout.power_of_two(exponent[layer])
        if qw.rotated:
            values = hadamard.unrotate(values)
        return jnp.where((column >= 0) & (column < outputs), values, jnp.nan)

    for _ in columns.shape:
        take = jax.vmap(take, (None, None, None, 0, 0))
    like_ids = jax.typeof(columns).sharding
    return without_explicit_axes(take, like_ids)(codes, scales, qw.exponent.reshape(depth), layers, columns)
