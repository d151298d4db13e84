"""`lookup`: rows of a packed table."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxaccel.formats import layout
from jaxaccel.formats.array import QuantizedArray, require_packed
from jaxaccel.formats.spec import PANEL
from jaxaccel.kernels import checks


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
    if table.stack_shape or table.out_axes != (0,):
        raise ValueError(
            f"lookup: the table must be one layer that contracts every axis but its first, as "
            f"quantize(table, format, axes=1) gives; {table} contracts the axes {table.axes} of {table.layer_shape}"
        )
    return take_columns(table, checks.as_indices("lookup", "ids", ids, 0, table.shape[0] - 1))


@jax.jit
def take_columns(qw: QuantizedArray, ids: jax.Array) -> jax.Array:
    """`float32[*ids.shape, *qw.in_shape]`: one layer's values for the given outputs, or NaN where there is none."""
    inputs = math.prod(qw.in_shape)

    def take(codes: jax.Array, scales: jax.Array, exponent: jax.Array, column: jax.Array) -> jax.Array:
        words, rows = (leaf[column // PANEL, :, column % PANEL, None] for leaf in (codes, scales))
        values = layout.unpack(qw.spec, words, rows)[:inputs, 0] * layout.power_of_two(exponent)
        return jnp.where((column >= 0) & (column < math.prod(qw.out_shape)), values, jnp.nan).reshape(qw.in_shape)

    for _ in ids.shape:
        take = jax.vmap(take, in_axes=(None, None, None, 0))
    return take(qw.codes, qw.scales, qw.exponent, ids)
