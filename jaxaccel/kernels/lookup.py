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
    """Computes `dequantize(table)[ids]`, reading only those rows.

    `matmul(x, table)` computes `x @ table.T` from the same table, so a tied embedding is stored once.

    Args:
      table: a `[vocabulary, features]` table that was packed with `axes=1`.
      ids: integers of any shape.

    Returns:
      `float32[*ids.shape, features]`. Under `jit`, an id outside the table gets a row of NaN.

    Raises:
      TypeError: if `table` is not packed, or `ids` are no integers.
      ValueError: if the table was packed along other axes, or a known id is outside it.

    Examples:
      >>> import jaxaccel as ja
      >>> ja.lookup(ja.quantize(jnp.eye(3), "ternary", axes=1), [2, 0])
      Array([[0., 0., 1.],
             [1., 0., 0.]], dtype=float32)
    """
    require_packed("lookup", "the table", table)
    unsharded = table.split.joined
    if unsharded.stack_axes or table.outer_shape or unsharded.out_axes != (0,):
        raise ValueError(
            f"lookup: the table must be one layer that contracts every axis but its first, as "
            f"quantize(table, format, axes=1) gives; {table} contracts the axes {table.axes} of {table.layer_shape}"
        )
    ids = checks.as_indices("lookup", "ids", ids, 0, table.shape[0] - 1)
    split = table.split
    # The shards of the vocabulary come first. Each row is joined from all the shards of the features.
    shard, column = jnp.divmod(ids, split.matrices[2])
    feature_shards = split.sizes(split.row_shard_axes)
    shard, column = (lax.expand_dims(x, range(ids.ndim, ids.ndim + len(feature_shards))) for x in (shard, column))
    layers = shard * math.prod(feature_shards) + np.arange(math.prod(feature_shards), dtype=np.int32).reshape(
        (1,) * ids.ndim + feature_shards
    )
    columns = jnp.where((layers >= 0) & (layers < split.matrices[0]), column, -1)
    paired = (None,) * ids.ndim + tuple(map(split.stack_axes.index, split.row_shard_axes))
    rows = take_columns(table, layers, columns, paired).reshape(layers.shape + split.sizes(split.in_axes))
    order = ids.ndim + np.argsort(split.row_shard_axes + split.in_axes)
    return rows.transpose(*range(ids.ndim), *order.tolist()).reshape(ids.shape + table.in_shape)


@functools.partial(jax.jit, static_argnums=3)
def take_columns(
    qw: QuantizedArray, layers: jax.Array, columns: jax.Array, paired: tuple[int | None, ...] = ()
) -> jax.Array:
    """Returns `float32[*columns.shape, inputs]`: these output columns of these layers, or NaN where there is none.

    `paired` is as the `axes` of a `Pairing`.
    """
    _, inputs, outputs = qw.split.matrices

    def take(
        column: jax.Array, codes: jax.Array, scales: jax.Array, exponent: jax.Array, layer: jax.Array
    ) -> jax.Array:
        if column.ndim:
            return jax.vmap(take, (0, None, None, None, 0))(column, codes, scales, exponent, layer)
        # Each stack axis has an index of its own, since to merge them would move their shards.
        stack_index = jnp.unravel_index(layer, exponent.shape)
        words, rows = (leaf[*stack_index, column // PANEL, :, column % PANEL, None] for leaf in (codes, scales))
        values = layout.unpack(qw.spec, words, rows)[:inputs, 0] * layout.power_of_two(exponent[stack_index])
        if qw.rotated:
            values = hadamard.unrotate(values)
        return jnp.where((column >= 0) & (column < outputs), values, jnp.nan)

    out_sharding = jax.typeof(columns).sharding
    if out_sharding.mesh.empty:
        out_sharding = jax.typeof(qw.codes).sharding.update(spec=jax.P())
    run = without_explicit_axes(functools.partial(stacks.mapped_over_pairs, take, stacks.Pairing(paired)), out_sharding)
    values: jax.Array = run(columns, qw.codes, qw.scales, qw.exponent, layers)
    return values
