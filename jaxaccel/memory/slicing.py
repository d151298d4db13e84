"""A checkpoint that runs on one slice of its examples at a time, in a `scan`.

It keeps and recomputes what it would whole, but its backward pass works on a fraction of the memory. That leaves room
to save more elsewhere, and it is the only way to shrink one large step, such as the softmax over a vocabulary.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.memory import resizing
from jaxaccel.memory.program import Operation, Value
from jaxaccel.tracing import jaxprs
from jaxaccel.training.split.axes import Link

Part = tuple[Value, int | None]
"""A value with the axis along which it is sliced, or with None for all of it."""


@dataclasses.dataclass
class Slicing:
    """How some operations divide into those on slices, and those that run whole before and after them.

    Attributes:
      before: those that read nothing that is sliced, such as a mask or the draw of random bits.
      inside: those on slices, each with the axis that runs through it.
      after: those that join the slices, such as a mean over the batch, and all that follows from them.
      inputs: what `inside` reads from elsewhere.
      length: the largest number of slices, of which any divisor will do.
    """

    before: list[Operation] = dataclasses.field(default_factory=list)
    inside: list[tuple[Operation, Link]] = dataclasses.field(default_factory=list)
    after: list[Operation] = dataclasses.field(default_factory=list)
    inputs: list[Part] = dataclasses.field(default_factory=list)
    length: int = 0


def find(operations: Sequence[Operation], axis: int) -> Slicing | None:
    """Follows an axis of the largest input that is no parameter. Returns None if no operation can be sliced on it."""
    makers = {x: operation for operation in operations for x in operation.outputs}
    outer = [x for op in operations for x in op.inputs if x not in makers and x.path is None and x.constant is None]
    outer = [x for x in outer if isinstance(x.aval, jax.core.ShapedArray) and x.aval.ndim > axis]
    if not outer or any(x.split for operation in operations for x in (*operation.inputs, *operation.outputs)):
        return None
    sliced = {max(outer, key=lambda x: (x.is_active, x.aval.size)): axis}
    joined: set[Value] = set()
    known: set[Part] = set()
    slicing = Slicing()

    def add(operation: Operation, link: Link) -> None:
        for part in zip(operation.inputs, link.inputs, strict=True):
            if part not in known:
                provide(*part)
        slicing.inside.append((operation, link))
        known.update(zip(operation.outputs, link.outputs, strict=True))
        slicing.length = math.gcd(slicing.length, *resizing.lengths(operation.eqn, link))

    def provide(value: Value, at: int | None) -> None:
        """A broadcast is made again for each slice, so that it is never stored whole."""
        maker = makers.get(value)
        if at is not None and maker and maker.name == "broadcast_in_dim":
            for link in resizing.links(maker.eqn):
                if link.outputs == (at,):
                    return add(maker, link)
        known.add((value, at))
        return slicing.inputs.append((value, at))

    for operation in operations:
        given = tuple(map(sliced.get, operation.inputs))
        is_late = not operation.outputs or not joined.isdisjoint(operation.inputs)
        if not is_late and all(at is None for at in given):
            slicing.before.append(operation)
            continue
        if not is_late and given not in operation.sliceable:
            operation.sliceable[given] = resizing.link_for(operation.eqn, given)
        if not is_late and (link := operation.sliceable[given]):
            add(operation, link)
            sliced |= {x: at for x, at in zip(operation.outputs, link.outputs, strict=True) if at is not None}
        else:
            slicing.after.append(operation)
            joined.update(operation.outputs)
    return slicing if slicing.length > 1 else None


def run(
    slicing: Slicing,
    count: int,
    groups: int,
    inputs: Mapping[Part, Any],
    results: Sequence[Part],
    checkpoint: Callable[[Callable[..., Any]], Callable[..., Any]],
    named: Callable[[Value, Any], Any],
) -> list[Any]:
    """Runs the operations `inside`, and returns some of their values whole.

    Args:
      slicing: from `find`.
      count: the number of slices.
      groups: each slice takes an equal share of this many parts of the axis, so that every worker has some of it.
      inputs: the whole array for each of `slicing.inputs`.
      results: the values to return.
      checkpoint: wraps the work on one slice.
      named: from a value and its slice, returns the slice as later operations are to see it.
    """
    stacked = [part for part in inputs if part[1] is not None]
    widened = {(x, at): jnp.astype(array, jnp.float32) for (x, at), array in inputs.items() if is_widened(x, at)}

    def step(slices: list[Any]) -> list[Any]:
        # JAX hoists these casts out of the loop, but not their transposes, so the sums stay in float32.
        narrowed = [array.astype(x.aval.dtype) for (x, _), array in widened.items()]
        return list(checkpoint(on_slice)([*slices, *narrowed]))

    def on_slice(given: list[Any]) -> list[Any]:
        arrays = {**inputs, **dict(zip([*stacked, *widened], given, strict=True))}
        for operation, link in slicing.inside:
            operands = [arrays[part] for part in zip(operation.inputs, link.inputs, strict=True)]
            outputs = jaxprs.in_context(resizing.on_slices(link, count))(operation.eqn, operands)
            for value, at, array in zip(operation.outputs, link.outputs, outputs, strict=True):
                arrays[value, at] = named(value, array)
        return [arrays[part] for part in results]

    stacks = [_stack(inputs[value, at], at, count, groups) for value, at in stacked if at is not None]
    outputs = lax.map(step, stacks)
    return [_join(x, at, groups) for x, (_, at) in zip(outputs, results, strict=True) if at is not None]


def is_widened(value: Value, axis: int | None) -> bool:
    """Whether an input's gradient is summed over the slices in float32, as within one product, and not in its dtype."""
    return axis is None and value.is_active and value.aval.dtype.itemsize < 4


def _stack(x: Any, axis: int, count: int, groups: int) -> Any:
    before = jnp.shape(x)[:axis]
    after = jnp.shape(x)[axis + 1 :]
    parts = jnp.reshape(x, (*before, groups, count, -1, *after))
    return jnp.moveaxis(parts, axis + 1, 0).reshape(count, *before, -1, *after)


def _join(stack: Any, axis: int, groups: int) -> Any:
    before = stack.shape[1 : axis + 1]
    after = stack.shape[axis + 2 :]
    parts = stack.reshape(len(stack), *before, groups, -1, *after)
    return jnp.moveaxis(parts, 0, axis + 1).reshape(*before, -1, *after)
