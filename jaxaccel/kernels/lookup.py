"""`lookup`: rows of a packed table."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxaccel.formats import hadamard, layout
from jaxaccel.formats.array import QuantizedArray, require_packed
from jaxaccel.formats.shards import without_explicit_axes
from jaxaccel.formats.spec import PANEL
from jaxaccel.kernels import checks, stacks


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
    whole = table.split.joined
    if whole.stack_axes or table.outer_shape or whole.out_axes != (0,):
        raise ValueError(
            f"lookup: the table must be one layer that contracts every axis but its first, as "
            f"quantize(table, format, axes=1) gives; {table} contracts the axes {table.axes} of {table.layer_shape}"
        )
    ids = checks.as_indices("lookup", "ids", ids, 0, table.shape[0] - 1)
    split = table.split
    # The shards of the vocabulary come first. Each row is joined from all the shards of the features.
    shard, column = jnp.divmod(ids, split.matrices[2])
    parts = split.sizes(split.row_shard_axes)
    shard, column = (lax.expand_dims(x, range(ids.ndim, ids.ndim + len(parts))) for x in (shard, column))
    layers = shard * math.prod(parts) + np.arange(math.prod(parts), dtype=np.int32).reshape((1,) * ids.ndim + parts)
    columns = jnp.where((layers >= 0) & (layers < split.matrices[0]), column, -1)
    paired = (None,) * ids.ndim + tuple(map(split.stack_axes.index, split.row_shard_axes))
    rows = take_columns(table, layers, columns, paired).reshape(layers.shape + split.sizes(split.in_axes))
    order = ids.ndim + np.argsort(split.row_shard_axes + split.in_axes)
    return rows.transpose(*range(ids.ndim), *order.tolist()).reshape(ids.shape + table.in_shape)


@functools.partial(jax.jit, static_argnums=3)
def take_columns(
    qw: QuantizedArray, layers: jax.Array, columns: jax.Array, paired: tuple[int | None, ...] = ()
) -> jax.Array:
    """`float32[*columns.shape, inputs]`: the values for these outputs of these layers, or NaN where there is none.

    `paired` is as for `Pairing`.
    """
    _, inputs, outputs = qw.split.matrices

    def take(
        column: jax.Array, codes: jax.Array, scales: jax.Array, exponent: jax.Array, layer: jax.Array
    ) -> jax.Array:
        if column.ndim:
            return jax.vmap(take, (0, None, None, None, 0))(column, codes, scales, exponent, layer)
        # Each stack axis has an index of its own, since to merge them would move their shards.
        place = jnp.unravel_index(layer, exponent.shape)
        words, rows = (leaf[*place, column // PANEL, :, column % PANEL, None] for leaf in (codes, scales))
        values = layout.unpack(qw.spec, words, rows)[:inputs, 0] * layout.power_of_two(exponent[place])
        if qw.rotated:
            values = hadamard.unrotate(values)
        return jnp.where((column >= 0) & (column < outputs), values, jnp.nan)

    result = jax.typeof(columns).sharding
    if result.mesh.empty:
        result = jax.typeof(qw.codes).sharding.update(spec=jax.P())
    run = without_explicit_axes(functools.partial(stacks.mapped_over_pairs, take, stacks.Pairing(paired)), result)
    values: jax.Array = run(columns, qw.codes, qw.scales, qw.exponent, layers)
    return values
