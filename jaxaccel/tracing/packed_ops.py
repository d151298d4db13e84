"""Carrying out products and lookups on a view of a packed weight."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.formats import shards
from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.convert import dequantize
from jaxaccel.kernels.lookup import take_columns
from jaxaccel.kernels.matmul import flat_matmul
from jaxaccel.tracing import uses
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.taps import TappedWeight
from jaxaccel.tracing.views import Factor, View, clamp, digits, extent


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SwitchedWeight(QuantizedArray):
    """A packed weight whose activations are rounded if `rounds` is true, so that one program can try both ways."""

    rounds: Any = False


def _paired(weight: QuantizedArray, factors: Sequence[Factor]) -> tuple[int | None, ...]:
    """Returns the stack axis that each factor is, if it is a whole one."""
    spans = shards.spans(weight.split.shape)
    stack = {spans[axis]: number for number, axis in enumerate(weight.split.stack_axes)}
    return tuple(stack.get((factor.stride, factor.top)) for factor in factors)


def _matmul(x: jax.Array, weight: QuantizedArray, layer: jax.Array, mode: str, layers: Sequence[Factor]) -> jax.Array:
    """Calls the packed matmul, or its tap. `layers` are the factors that the first axes of `x` run along."""

    def run(mode: str) -> jax.Array:
        return flat_matmul(x, weight, layer, mode, None, paired=_paired(weight, layers))

    if isinstance(weight, TappedWeight):
        return weight.multiply(x, layer, mode == "transposed")
    if isinstance(weight, SwitchedWeight) and mode != "transposed":
        return lax.cond(weight.rounds, lambda: run("int8"), lambda: run("float"))
    return run(mode)


def _in_order(factors: Any) -> list[Factor]:
    """Sorts factors from the most significant to the least."""
    return sorted(factors, reverse=True)


def _arrange(array: jax.Array, labels: Sequence[Any], wanted: Sequence[Any]) -> jax.Array:
    """Sums over the axes whose labels are not wanted, and puts the others in the wanted order."""
    if summed := [axis for axis, label in enumerate(labels) if label not in wanted]:
        array = lax.reduce_sum(array, summed)
    kept = [label for label in labels if label in wanted]
    return array.transpose([kept.index(label) for label in wanted])


def position(roles: dict[Factor, str], role: str, indices: dict[Factor, Any], shape: Sequence[int]) -> Any:
    """Returns the flat index among the layers or the outputs, as `role` says, from an index for each factor."""
    flat: Any = np.int32(0)
    for factor in _in_order(factor for factor in roles if roles[factor] == role):
        flat = flat * factor.size + indices[factor]
    xp = jnp if isinstance(flat, jax.Array) or shape else np
    return xp.broadcast_to(flat, shape).astype(np.int32)


def _every_index(factors: Sequence[Factor], lead: int = 0) -> dict[Factor, Any]:
    """Returns a grid of all indices for each factor. The grids broadcast together, after `lead` axes of size 1."""
    grids = np.indices([1] * lead + [factor.size for factor in factors], np.int32, sparse=True)
    return dict(zip(factors, grids[lead:], strict=True))


def product(eqn: Equation, view: View, use: uses.Product, x: jax.Array, activations: str | None) -> jax.Array:
    """Runs a `dot_general`, or a convolution over patches, of `x` with a view whose weight serves this use."""
    result = eqn.outvars[0].aval
    activations = activations or view.source.activations
    x = jnp.asarray(x, jnp.float32)
    if eqn.primitive.name == "dot_general":
        contracted, batch = (pair[1 - use.operand] for pair in eqn.params["dimension_numbers"])
        y = _contract(x, contracted, batch, view, use, activations, sum_dtype=result.dtype)
        return shards.reshape(y, result.shape).astype(result.dtype)

    numbers = eqn.params["dimension_numbers"]
    windows = [view.shape[axis] for axis in numbers.rhs_spec[2:]]
    counts = [result.shape[axis] for axis in numbers.out_spec[2:]]
    x = x.transpose(numbers.lhs_spec)
    # Each spatial axis becomes two: which patch, and where in it.
    spatial = zip(windows, counts, eqn.params["window_strides"], eqn.params["padding"], strict=True)
    for axis, (window, count, stride, (before, _)) in reversed(list(enumerate(spatial, 2))):
        padding = [(0, 0, 0)] * x.ndim
        padding[axis] = (before, count * stride - before - x.shape[axis], 0)
        x = lax.pad(x, np.float32(0), padding).reshape(*x.shape[:axis], count, stride, *x.shape[axis + 1 :])
        x = lax.slice_in_dim(x, 0, window, axis=axis + 1)
    y = _contract(x, range(1, x.ndim, 2), (), view, use, activations).reshape(x.shape[0], *counts, -1)
    return jnp.moveaxis(y, -1, 1).transpose(np.argsort(numbers.out_spec).tolist()).astype(result.dtype)


def multiply(view: View, axes: uses.Axes, x: jax.Array, layers: jax.Array | None, activations: str | None) -> jax.Array:
    """Returns `[batch, rows, free]` from `x[batch, rows, contracted]`.

    `layers` routes each entry of the batch to a matrix. An entry with -1 has a result of zeros, and no derivative.
    """
    if layers is not None:
        x = jnp.where(layers[:, None, None] < 0, 0, x)
    batch = [view.shape[axis] for axis in axes.batch] if layers is None else [len(x)]
    inputs = x.reshape(*batch, x.shape[1], *(view.shape[axis] for axis in axes.contracted))
    paired = range(len(batch) if layers is None else 0)
    use = uses.Product(1, axes.contracted, axes.batch)
    contracted = range(len(batch) + 1, inputs.ndim)
    y = _contract(inputs, contracted, paired, view, use, activations or view.source.activations, layers)
    free = sorted(axes.free)
    y = y.reshape(*x.shape[:2], *(view.shape[axis] for axis in free))
    y = y.transpose(0, 1, *(2 + free.index(axis) for axis in axes.free)).reshape(*x.shape[:2], -1)
    return y if layers is None else jnp.where(layers[:, None, None] < 0, 0, y)


def _contract(
    x: jax.Array,
    contracted: Sequence[int],
    batch: Sequence[int],
    view: View,
    use: uses.Product,
    activations: str,
    routes: jax.Array | None = None,
    sum_dtype: Any = jnp.float32,
) -> jax.Array:
    """Returns the product, with its axes in the order of `dot_general` but the weight's still cut into factors.

    With `routes`, `x` has no batch axes, and each entry of its first axis takes the matrix that its route indexes.
    The products of shards of rows are summed in `sum_dtype`, so that devices send no more than they would for floats.
    """
    aligned = uses.align(view, view.source.split)
    assert aligned is not None
    view, roles = aligned
    inner_role = uses.contracted_role(view, roles, use)
    partner = dict(zip([*contracted, *batch], use.contracted + use.batch, strict=False))
    # An axis is labelled by its factor of the weight, or by its number if it belongs to x alone.
    labels = [label for axis in range(x.ndim) for label in (view.axes[partner[axis]] if axis in partner else [axis])]
    rows = [axis for axis in range(x.ndim) if axis not in partner]
    row_shape = [x.shape[axis] for axis in rows]
    inner = _in_order(factor for factor in roles if roles[factor] == inner_role)
    summed = tuple(factor for factor in view.factors(use.contracted) if roles[factor] == "stack")
    batch_factors = view.factors(use.batch)
    kept = batch_factors if routes is None else ()
    paired = summed + kept
    broadcast_layers = [
        factor for factor in roles if roles[factor] == "stack" and factor not in view.picked + batch_factors + summed
    ]
    outer = _in_order(factor for factor in roles if roles[factor] not in ("stack", inner_role))

    x = shards.reshape(x, [label.size if isinstance(label, Factor) else x.shape[label] for label in labels])
    x = _arrange(x, labels, [*paired, *rows, *inner])
    x = shards.reshape(x, [*(factor.size for factor in paired), *row_shape, extent(inner)])
    x = lax.broadcast(x, [factor.size for factor in broadcast_layers])
    layers = [*broadcast_layers, *paired]
    indices = dict(zip(view.picked, view.indices, strict=True)) | _every_index(layers)
    if routes is None:
        layer = position(roles, "stack", indices, x.shape[: len(layers)])
    else:
        routes = lax.expand_dims(routes, range(len(layers)))
        indices |= {factor: index[..., None] for factor, index in _every_index(layers).items()}
        indices |= dict(zip(batch_factors, digits(routes, batch_factors), strict=False))
        layer = jnp.where(routes < 0, -1, position(roles, "stack", indices, x.shape[: len(layers) + 1]))
    y = _matmul(x, view.source, layer, activations if inner_role == "in" else "transposed", layers)
    y = y.reshape(*y.shape[:-1], *(factor.size for factor in outer))
    y = y.astype(sum_dtype) if summed and view.source.shard_axes else y
    free = view.factors([axis for axis in range(len(view.axes)) if axis not in use.contracted + use.batch])
    return _arrange(y, [*layers, *rows, *outer], [*kept, *rows, *free] if use.operand else [*kept, *free, *rows])


def rows(eqn: Equation, axis: int, view: View, others: Sequence[Any]) -> jax.Array:
    """Runs a gather or a slice along `axis` of a view whose weight serves this use. `others` are its indices."""
    params = eqn.params
    count = view.shape[axis]
    if eqn.primitive.name != "gather":
        size = eqn.outvars[0].aval.shape[axis]
        if eqn.primitive.name == "slice":
            start = params["start_indices"][axis]
            step = params["strides"][axis] if params["strides"] else 1
        else:
            start = clamp(others[axis], count - size)
            step = 1
        return jnp.moveaxis(_read_columns(view, axis, start + step * jnp.arange(size, dtype=jnp.int32)), 0, axis)
    numbers = params["dimension_numbers"]
    sizes = params["slice_sizes"]
    starts = {indexed: others[0][..., i] for i, indexed in enumerate(numbers.start_index_map)}
    lead = starts[axis].shape
    values = _read_columns(view, axis, clamp(starts[axis], count - 1))
    values = values.reshape(*lead, *(size for i, size in enumerate(sizes) if i not in numbers.collapsed_slice_dims))
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        for indexed, start in starts.items():
            inside = clamp(start, view.shape[indexed] - sizes[indexed]).astype(start.dtype) == start
            values = jnp.where(lax.expand_dims(inside, range(len(lead), values.ndim)), values, params["fill_value"])
    return jnp.moveaxis(values, range(len(lead), values.ndim), numbers.offset_dims)


def _read_columns(view: View, axis: int, ids: jax.Array) -> jax.Array:
    """Returns `[*ids.shape, *other_axes]`, for a view none of whose input factors are picked or lie along `axis`."""
    aligned = uses.align(view, view.source.split)
    assert aligned is not None
    view, roles = aligned
    inner = _in_order(factor for factor in roles if roles[factor] == "in")
    rest = view.factors([other for other in range(len(view.axes)) if other != axis])
    enumerated = [factor for factor in rest + view.summed if roles[factor] != "in"]
    expanded_ids = ids.reshape(ids.shape + (1,) * len(enumerated))
    indices = dict(
        zip(view.picked + view.axes[axis], view.indices + digits(expanded_ids, view.axes[axis]), strict=True)
    )
    indices |= _every_index(enumerated, ids.ndim)
    shape = (*ids.shape, *(factor.size for factor in enumerated))
    layers, columns = (position(roles, role, indices, shape) for role in ("stack", "out"))
    if isinstance(view.source, TappedWeight):
        values = view.source.take_columns(layers, columns)
    else:
        values = take_columns(view.source, layers, columns, (None,) * ids.ndim + _paired(view.source, enumerated))
    values = values.reshape(*shape, *(factor.size for factor in inner))
    values = _arrange(values, [*range(ids.ndim), *enumerated, *inner], [*range(ids.ndim), *rest])
    return values.reshape(*ids.shape, *map(extent, view.without([axis]))).astype(view.dtype)


def float_sharding(view: View, of_leaves: jax.NamedSharding) -> jax.NamedSharding:
    """Returns the sharding of the floats that a view stands for, from that of its weight's leaves."""
    within = [[(factor.stride, factor.top) for factor in factors] for factors in view.axes]
    return shards.float_sharding(view.source.split, within, of_leaves)


def expand(view: View, shape: Sequence[int]) -> jax.Array:
    """Dequantizes a view whose true shape is `shape`. Picked layers and rows are expanded without the others."""
    if math.prod(shape) == 0:
        return jnp.zeros(shape, view.dtype)
    aligned = uses.align(view, view.source.split)
    if view.picked and aligned and all(aligned[1][factor] != "in" for factor in aligned[0].picked):
        return _read_columns(dataclasses.replace(view, axes=((), *view.axes)), 0, jnp.zeros((), jnp.int32))
    kept = view.factors(range(len(view.axes)))
    labels = _in_order(kept + view.picked + view.summed)
    whole = view.source.dequantize() if isinstance(view.source, TappedWeight) else dequantize(view.source)
    values = whole.reshape([factor.size for factor in labels])
    fixed = dict(zip(view.picked, view.indices, strict=True))
    for factor, index in fixed.items():
        values = lax.dynamic_index_in_dim(values, index, labels.index(factor), keepdims=False)
        labels.remove(factor)
    return _arrange(values, labels, kept).reshape(shape).astype(view.dtype)
