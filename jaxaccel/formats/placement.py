"""Putting a stored weight on a mesh. It is cut on the host, and each device gets only its own part."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxaccel.formats import parts, shards, static
from jaxaccel.formats.array import QuantizedArray, Split, is_packed
from jaxaccel.formats.floats import FloatWeight


class Unplaceable(ValueError):
    """A packed weight cannot be cut as a sharding asks."""


def wanted_by(like: Any) -> NamedSharding | None:
    """Returns the sharding of an array, or that of a packed weight's floats, if it spans several devices."""
    sharding = getattr(like.exponent if is_packed(like) else like, "sharding", None)
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh)):
        return None
    if is_packed(like):
        sharding = shards.float_sharding(like.split, [[span] for span in shards.spans(like.shape)], sharding)
    return sharding if sharding.mesh.size > 1 else None


def place(value: Any, sharding: NamedSharding, name: str) -> Any:
    """Returns an array or a stored weight with NumPy leaves as one with this sharding of its floats.

    Raises:
      Unplaceable: naming `name`, if a shard would end among inputs that are packed together.
    """
    if isinstance(value, FloatWeight):
        return dataclasses.replace(value, values=place(value.values, sharding, name))
    if not is_packed(value):
        return jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
    split = shards.fitted_to(value.split, value.shape, sharding)
    if split is None:
        raise Unplaceable(f"{name} is packed as {list(value.split.shape)}, which {sharding.spec} cuts across")
    return shards.placed(value if split == value.split else _cut(value, split, name), sharding)


def _cut(qw: QuantizedArray, split: Split, name: str) -> QuantizedArray:
    """Returns the same values under a split that divides some axes of the weight's own."""
    old = qw.split
    ends = shards.spans(old.shape)

    def made_from(axes: tuple[int, ...]) -> tuple[int, ...]:
        own = enumerate(shards.spans(split.shape))
        return tuple(new for new, (_, top) in own if any(ends[axis][0] < top <= ends[axis][1] for axis in axes))

    stack, inputs, outputs = (
        tuple(axis for axis in made_from(axes) if split.shape[axis] > 1)
        for axes in (old.stack_axes, old.in_axes, old.out_axes)
    )
    cuts = [axis for axis in (*inputs, *outputs) if axis in split.stack_axes]

    def chosen(axes: tuple[int, ...], shard: tuple[int, ...]) -> np.ndarray:
        numbers = np.arange(math.prod(split.sizes(axes))).reshape(split.sizes(axes))
        return numbers[tuple(shard[cuts.index(axis)] if axis in cuts else slice(None) for axis in axes)].ravel()

    block = parts.input_block(qw)
    row_cuts = [axis for axis in cuts if axis in inputs]
    run = math.prod(split.shape[axis] for axis in inputs if axis > max(row_cuts, default=0))
    if row_cuts and run % block:
        count = math.prod(split.sizes(tuple(row_cuts)))
        fitting = [n for n in range(1, count * run + 1) if count * run % (n * block) == 0] or [1]
        raise Unplaceable(
            f"{name} is {qw}, whose inputs are packed in runs of {block}, and {count} shards would have {run} each. "
            f"Cut them into {', '.join(map(str, fitting))} shards, or shard the floats and pack those"
        )

    def part(shard: tuple[int, ...]) -> QuantizedArray:
        own = dataclasses.replace(qw, shard_axes=())
        if len(row_cuts) < len(cuts):
            own = parts.take_outputs(own, chosen(outputs, shard))
        return parts.take_inputs(own, chosen(inputs, shard)[::block] // block) if row_cuts else own

    pieces = list(map(part, np.ndindex(*split.sizes(tuple(cuts)))))
    like = split.abstract(qw.format, qw.dtype, qw.shape)
    given = (*cuts, *stack)

    def assembled(field: str) -> np.ndarray:
        leaf = np.stack([getattr(piece, field) for piece in pieces])
        layer = leaf.shape[1 + len(old.stack_axes) :]
        leaf = np.moveaxis(leaf.reshape(split.sizes(given) + layer), np.argsort(given).tolist(), range(len(given)))
        return leaf.reshape(like.stack_shape + layer)

    leaves: dict[str, Any] = {field: assembled(field) for field in static.leaf_names(QuantizedArray)}
    return dataclasses.replace(like, **leaves, activations=qw.activations, settings=qw.settings, rotated=qw.rotated)
