"""Where the shards of a packed weight lie.

A device holds the packed form of its own part of a weight. So an axis that is sharded gives up its most significant
digit to a new stack axis, and only stack axes are ever sharded: `[in, out]` over 8 devices by columns is packed as 8
matrices of `[in, out / 8]`.

An axis is named here by its span: the strides at which it begins and ends in the flattened weight. Those stay the same
under any reshape.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding

from jaxaccel.formats.array import QuantizedArray, Split

Span = tuple[int, int]


class Cut(NamedTuple):
    """A request to shard one axis.

    Attributes:
      within: the spans of the weight that the axis is made of.
      devices: the number of devices that share it.
    """

    within: tuple[Span, ...]
    devices: int


def spans(shape: Sequence[int]) -> list[Span]:
    """Returns the span of each axis."""
    return [(math.prod(shape[axis + 1 :]), math.prod(shape[axis:])) for axis in range(len(shape))]


def mesh_axes(entry: Any) -> tuple[Any, ...]:
    """Returns the names in one entry of a `PartitionSpec`."""
    if entry is None or entry is jax.P.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def device_count(mesh: Any, entry: Any) -> int:
    """Returns into how many parts one entry of a `PartitionSpec` cuts its axis."""
    return math.prod(mesh.shape[name] for name in mesh_axes(entry))


def sharding_of(w: Any) -> NamedSharding | None:
    """Returns the sharding of an array, a `ShapeDtypeStruct` or a tracer's type, if it names any axis of a mesh.

    Raises:
      ValueError: if it is sharded without a mesh.
    """
    sharding = jax.typeof(w).sharding if isinstance(w, jax.core.Tracer) else getattr(w, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return sharding if any(map(mesh_axes, sharding.spec)) and math.prod(w.shape) else None
    if sharding is not None and not sharding.is_fully_replicated:
        raise ValueError(f"a weight to be packed must have a NamedSharding, not a {type(sharding).__name__}")
    return None


def carrier(split: Split, cut: Cut) -> int | None:
    """Returns the stack axis whose sharding would make a cut, or None if the split has none."""
    within, count = cut
    axis_spans = spans(split.shape)

    def fits(axis: int) -> bool:
        top = axis_spans[axis][1]
        # With one device, an axis that only touches the span would otherwise do.
        is_inside = (low * count <= top <= high and (low < top or low == high) for low, high in within)
        return split.shape[axis] % count == 0 and any(is_inside)

    return next(filter(fits, (*split.shard_axes, *split.stack_axes)), None)


def with_shards(split: Split, shape: Sequence[int], cut: Cut) -> Split | None:
    """Returns a split that has a `carrier` for a cut, or None if no axis can be cut so.

    Args:
      split: the split of a weight.
      shape: the shape of that weight.
      cut: the axis to shard.
    """
    if carrier(split, cut) in split.shard_axes:
        return split
    within, count = cut
    axis_spans = spans(split.shape)
    if finer := finer_shards(split, cut):
        axis, pieces = finer
        sizes = split.shape[axis] * pieces, split.shape[axis + 1] // pieces
        return dataclasses.replace(split, shape=(*split.shape[:axis], *sizes, *split.shape[axis + 2 :]))
    # A product takes one layer of a stack, so each device does better with a part of every layer.
    axes = sorted(range(len(axis_spans)), key=lambda axis: axis in split.stack_axes)
    for axis, (low, high) in itertools.product(axes, within):
        stride, end = axis_spans[axis]
        top = min(high, end)
        only_touches = top == max(low, stride) and low < high
        if only_touches or end % top or top % (max(low, stride) * count) or top % (stride * count):
            continue
        before = [end // top] if end > top else []
        shard_axis = axis + len(before)
        if axis not in split.stack_axes:
            return _with_shard_axis(_divided(split, axis, [*before, count, top // stride // count]), shard_axis)
        split = _divided(split, axis, [*before, top // stride])
        ends_an_axis = any(stride == edge for edge, _ in spans(shape))
        is_shard = top == stride * count and not ends_an_axis and shard_axis + 1 not in split.stack_axes
        return _with_shard_axis(split, shard_axis) if is_shard else split
    return None


def finer_shards(split: Split, cut: Cut) -> tuple[int, int] | None:
    """Returns a shard axis that has too few entries for a cut, and into how many pieces each shard must then go."""
    axis_spans = spans(split.shape)
    for axis, (low, high) in itertools.product(split.shard_axes, cut.within):
        pieces = cut.devices // math.gcd(cut.devices, split.shape[axis])
        starts_the_span = split.shape[axis] > 1 and axis_spans[axis][1] == high >= low * cut.devices
        if starts_the_span and pieces > 1 and axis + 1 not in split.stack_axes and split.shape[axis + 1] % pieces == 0:
            return axis, pieces
    return None


def _divided(split: Split, axis: int, sizes: Sequence[int]) -> Split:
    """Returns the split with several axes of the same role in place of one."""

    def renumbered(axes: Sequence[int]) -> tuple[int, ...]:
        new_axes: list[int] = []
        for old in axes:
            if old == axis:
                new_axes.extend(range(axis, axis + len(sizes)))
            else:
                new_axes.append(old if old < axis else old + len(sizes) - 1)
        return tuple(new_axes)

    shape = (*split.shape[:axis], *sizes, *split.shape[axis + 1 :])
    return Split(shape, *map(renumbered, (split.in_axes, split.stack_axes, split.shard_axes)))


def _with_shard_axis(split: Split, axis: int) -> Split:
    in_axes = tuple(other for other in split.in_axes if other != axis)
    stack_axes = tuple(sorted({*split.stack_axes, axis}))
    shard_axes = tuple(sorted({*split.shard_axes, axis}))
    return Split(split.shape, in_axes, stack_axes, shard_axes)


def cuts_of(shape: Sequence[int], sharding: NamedSharding | None) -> list[tuple[Cut, Any]]:
    """Returns the cut of each axis that a sharding names, with its entry."""
    if sharding is None:
        return []
    pairs = zip(spans(shape), sharding.spec, strict=False)
    return [(Cut((span,), device_count(sharding.mesh, entry)), entry) for span, entry in pairs if mesh_axes(entry)]


def split_for_sharding(split: Split, shape: Sequence[int], sharding: NamedSharding | None) -> Split | None:
    """Returns a split by which a weight of this shape can keep its sharding, or None if there is none."""
    fitted: Split | None = split
    for cut, _ in cuts_of(shape, sharding):
        if fitted and carrier(fitted, cut) is None:
            fitted = with_shards(fitted, shape, cut)
    return fitted


def stack_sharding(split: Split, shape: Sequence[int], sharding: NamedSharding) -> NamedSharding:
    """Returns the sharding of a packed weight's leaves from that of its floats. The split must allow it."""
    entries = {carrier(split, cut): entry for cut, entry in cuts_of(shape, sharding)}
    assert None not in entries
    return sharding.update(spec=jax.P(*map(entries.get, split.stack_axes)))


def float_sharding(split: Split, axes: Sequence[Sequence[Span]], leaf_sharding: NamedSharding) -> NamedSharding:
    """Returns the sharding of floats whose axes are made of these spans, from that of the packed weight's leaves."""
    axis_spans = spans(split.shape)
    ends = [
        (axis_spans[axis][1], mesh_axes(entry))
        for axis, entry in zip(split.stack_axes, leaf_sharding.spec, strict=False)
    ]
    entries = [sum((names for low, high in within for top, names in ends if low < top <= high), ()) for within in axes]
    return leaf_sharding.update(spec=jax.P(*(entry or None for entry in entries)))


def placed(qw: QuantizedArray, sharding: NamedSharding | None) -> QuantizedArray:
    """Puts a packed weight, or the shapes of one, on the devices where floats of this sharding would be."""
    if sharding is None:
        return qw
    leaf_sharding = stack_sharding(qw.split, qw.shape, sharding)

    def place(leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf.update(sharding=leaf_sharding)
        return jax.make_array_from_callback(leaf.shape, leaf_sharding, on_host(leaf).__getitem__)

    result: QuantizedArray = jax.tree.map(place, qw)
    return result


def reshape(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Returns `x.reshape(shape)`. It keeps what it can of a sharding in the type, and never fails for one."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec) or tuple(shape) == x.shape:
        return x.reshape(shape)
    entries: list[tuple[Any, ...]] = [() for _ in shape]
    # What is left to cut of each new axis: where that part ends, and its size.
    remainders = [(top, size) for (_, top), size in zip(spans(shape), shape, strict=True)]
    for (_, top), entry in zip(spans(x.shape), sharding.spec, strict=False):
        for name in mesh_axes(entry):
            count = sharding.mesh.shape[name]
            axis = next((axis for axis, (end, size) in enumerate(remainders) if end == top and size % count == 0), None)
            if axis is None:
                break
            top //= count
            entries[axis] += (name,)
            remainders[axis] = top, remainders[axis][1] // count
    spec = jax.P(*(entry or None for entry in entries))
    return lax.reshape(x, tuple(shape), out_sharding=sharding.update(spec=spec))


def without_explicit_axes(fn: Any, out_shardings: Any) -> Any:
    """Returns `fn` with the sharding of its steps left to XLA. Only its results have shardings to keep."""
    mesh = jax.tree.leaves(out_shardings)[0].mesh
    if not mesh.explicit_axes:
        return fn
    explicit_shardings = jax.tree.map(lambda sharding: _restricted_to(sharding, mesh.explicit_axes), out_shardings)
    return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=explicit_shardings)


def _restricted_to(sharding: NamedSharding, axes: Sequence[Any]) -> NamedSharding:
    """Returns the sharding without the names of any other axes of the mesh."""
    if all(name in axes for entry in sharding.spec for name in mesh_axes(entry)):
        return sharding
    entries = (tuple(name for name in mesh_axes(entry) if name in axes) for entry in sharding.spec)
    return sharding.update(spec=jax.P(*(entry or None for entry in entries)))


def with_sharding(x: jax.Array, sharding: NamedSharding, *, explicit: bool = True, automatic: bool = True) -> jax.Array:
    """Returns `x` with a sharding, whatever the types of its mesh's axes.

    Args:
      x: an array or a tracer.
      sharding: an entry that is `UNCONSTRAINED` leaves its axis as it is.
      explicit: whether the sharding holds for the mesh's explicit axes, as that of `reshard` does.
      automatic: whether it holds for the automatic ones, as that of `with_sharding_constraint` does.
    """
    mesh = sharding.mesh
    if not mesh.explicit_axes:
        x = lax.with_sharding_constraint(x, sharding)
        return x
    wanted = [*sharding.spec, *[None] * (x.ndim - len(sharding.spec))]
    if explicit:
        taken = {name for entry in wanted for name in mesh_axes(entry)}
        present = (None if taken.intersection(mesh_axes(entry)) else entry for entry in jax.typeof(x).sharding.spec)
        chosen = [
            current if entry is jax.P.UNCONSTRAINED else entry for entry, current in zip(wanted, present, strict=True)
        ]
        x = jax.sharding.reshard(x, _restricted_to(sharding.update(spec=jax.P(*chosen)), mesh.explicit_axes))
    if automatic and mesh.auto_axes:
        # JAX cannot leave an axis to XLA if its type shards it.
        entries = [
            entry
            if entry is jax.P.UNCONSTRAINED and typed is None
            else tuple(name for name in mesh_axes(entry) if name in mesh.auto_axes) or None
            for entry, typed in zip(wanted, jax.typeof(x).sharding.spec, strict=True)
        ]
        x = lax.with_sharding_constraint(x, sharding.update(spec=jax.P(*entries)))
    return x


def constrained(x: jax.Array, like: jax.NamedSharding, entries: Any) -> jax.Array:
    """Returns `x` under a sharding constraint with these entries, for a mesh on which XLA chooses shardings."""
    if not any(entries):
        return x
    mesh = jax.typeof(x).sharding.mesh
    sharding = jax.NamedSharding(like.mesh if mesh.empty else mesh, jax.P(*entries))
    result: jax.Array = lax.with_sharding_constraint(x, sharding)
    return result


def unsharded(x: jax.Array) -> jax.Array:
    """Returns `x` with no sharding in its type. On a mesh with explicit axes, that makes it whole on each device."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if sharding.mesh.explicit_axes else x


def on_host(x: Any) -> np.ndarray:
    """Returns an array's values. If other processes hold some of them, all must ask at once."""
    if isinstance(x, jax.Array) and not (x.is_fully_addressable or x.is_fully_replicated):
        x = multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)
