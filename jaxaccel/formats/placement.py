"""Putting a stored weight on a mesh. It is cut on the host, and each device gets only its own part."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxaccel.formats import parts, shards, static
from jaxaccel.formats.array import QuantizedArray, Split, is_packed
from jaxaccel.formats.floats import FloatWeight


class PlacementError(ValueError):
    """A packed weight cannot be cut into the shards that a sharding asks for."""


def requested_sharding(like: Any) -> NamedSharding | None:
    """Returns the sharding of an array, or that of a packed weight's floats, if it spans several devices.

    `eval_shape` gives shardings without devices. They are taken to mean the current mesh, if that has their axes.
    """
    sharding = getattr(like.exponent if is_packed(like) else like, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return None
    if not isinstance(sharding.mesh, jax.sharding.Mesh):
        current = jax.sharding.get_mesh()
        if current.empty or current.shape_tuple != sharding.mesh.shape_tuple:
            return None
        sharding = NamedSharding(current, sharding.spec)
    if is_packed(like):
        sharding = shards.float_sharding(like.split, [[span] for span in shards.spans(like.shape)], sharding)
    return sharding if sharding.mesh.size > 1 else None


def place(value: Any, sharding: NamedSharding, name: str) -> Any:
    """Puts an array or a stored weight with NumPy leaves on a mesh, with this sharding of its floats.

    Raises:
      PlacementError: naming `name`, if a shard would end among inputs that are packed together.
    """
    if isinstance(value, FloatWeight):
        return dataclasses.replace(value, values=place(value.values, sharding, name))
    if not is_packed(value):
        return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
    for cut, _ in shards.cuts_of(value.shape, sharding):
        value = _with_more_shards(value, cut, name)
    split = shards.split_for_sharding(value.split, value.shape, sharding)
    if split is None:
        raise PlacementError(f"{name} is packed as {list(value.split.shape)}, which {sharding.spec} cuts across")
    return shards.placed(value if split == value.split else _cut(value, split, name), sharding)


def _with_more_shards(qw: QuantizedArray, cut: shards.Cut, name: str) -> QuantizedArray:
    """Divides each of a weight's shards along the cut's axis, until every device can have a run of them."""
    old = qw.split
    finer = shards.finer_shards(old, cut)
    if shards.carrier(old, cut) in old.shard_axes or not finer:
        return qw
    axis, pieces = finer
    split = shards.with_shards(old, qw.shape, cut)
    nested = shards.with_shards(old, qw.shape, shards.Cut((shards.spans(old.shape)[axis + 1],), pieces))
    assert split is not None and nested is not None
    divided = _cut(qw, nested, name)
    return _with_split(qw, split, {field: getattr(divided, field) for field in static.leaf_names(QuantizedArray)})


def _with_split(qw: QuantizedArray, split: Split, leaves: Mapping[str, np.ndarray]) -> QuantizedArray:
    """Returns the weight under another split, from leaves whose layers are in the order of that split."""
    like = split.abstract(qw.format, qw.dtype, qw.shape)
    stacked: dict[str, Any] = {
        field: leaf.reshape(like.stack_shape + (() if field == "exponent" else leaf.shape[-3:]))
        for field, leaf in leaves.items()
    }
    return dataclasses.replace(like, **stacked, activations=qw.activations, settings=qw.settings, rotated=qw.rotated)


def _cut(qw: QuantizedArray, split: Split, name: str) -> QuantizedArray:
    """Returns the same values under a split that divides some axes of the weight's own."""
    old = qw.split
    old_spans = shards.spans(old.shape)

    def new_axes(old_axes: tuple[int, ...]) -> tuple[int, ...]:
        """Returns the axes of the new split that these were divided into, without those of size 1."""
        return tuple(
            new
            for new, (_, top) in enumerate(shards.spans(split.shape))
            if split.shape[new] > 1 and any(old_spans[axis][0] < top <= old_spans[axis][1] for axis in old_axes)
        )

    stack = new_axes(old.stack_axes)
    inputs = new_axes(old.in_axes)
    outputs = new_axes(old.out_axes)
    cuts = [axis for axis in (*inputs, *outputs) if axis in split.stack_axes]

    def indices_of_shard(axes: tuple[int, ...], shard: tuple[int, ...]) -> np.ndarray:
        numbers = np.arange(math.prod(split.sizes(axes))).reshape(split.sizes(axes))
        return numbers[tuple(shard[cuts.index(axis)] if axis in cuts else slice(None) for axis in axes)].ravel()

    block = parts.input_block(qw)
    row_cuts = [axis for axis in cuts if axis in inputs]
    run = math.prod(split.shape[axis] for axis in inputs if axis > max(row_cuts, default=0))
    if row_cuts and run % block:
        count = math.prod(split.sizes(tuple(row_cuts)))
        stored_shards = math.prod(old.sizes(old.row_shard_axes))
        divisors = [n for n in range(1, count * run + 1) if count * run % (n * block) == 0]
        valid_counts = [n * stored_shards for n in divisors or [1]]
        raise PlacementError(
            f"{name} is {qw}, whose inputs are packed in runs of {block}, and {count * stored_shards} shards would "
            f"have {run} each. Cut them into {', '.join(map(str, valid_counts))} shards, or shard the floats and pack "
            "those"
        )

    def take_shard(shard: tuple[int, ...]) -> QuantizedArray:
        weight = dataclasses.replace(qw, shard_axes=())
        if len(row_cuts) < len(cuts):
            weight = parts.take_outputs(weight, indices_of_shard(outputs, shard))
        return parts.take_inputs(weight, indices_of_shard(inputs, shard)[::block] // block) if row_cuts else weight

    pieces = list(map(take_shard, np.ndindex(*split.sizes(tuple(cuts)))))
    leading_axes = (*cuts, *stack)

    def assembled(field: str) -> np.ndarray:
        leaf = np.stack([getattr(piece, field) for piece in pieces])
        layer = leaf.shape[1 + len(old.stack_axes) :]
        leaf = leaf.reshape(split.sizes(leading_axes) + layer)
        return np.moveaxis(leaf, np.argsort(leading_axes).tolist(), range(len(leading_axes)))

    return _with_split(qw, split, {field: assembled(field) for field in static.leaf_names(QuantizedArray)})
