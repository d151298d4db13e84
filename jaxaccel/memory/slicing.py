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

ValueSlice = tuple[Value, int | None]
"""A value with the axis along which it is sliced, or with None for all of it."""


@dataclasses.dataclass
class Slicing:
    """How some operations divide into those that run on slices, and those that run whole before and after them.

    Attributes:
      before: the operations that read nothing sliced, such as a mask or the draw of random bits.
      inside: the operations on slices, each with the axis that runs through it.
      after: the operations that combine the slices, such as a mean over the batch, and all that depend on them.
      inputs: the values that `inside` reads from elsewhere.
      length: the largest possible number of slices. Any divisor of it works too.
    """

    before: list[Operation] = dataclasses.field(default_factory=list)
    inside: list[tuple[Operation, Link]] = dataclasses.field(default_factory=list)
    after: list[Operation] = dataclasses.field(default_factory=list)
    inputs: list[ValueSlice] = dataclasses.field(default_factory=list)
    length: int = 0


def find(operations: Sequence[Operation], axis: int) -> Slicing | None:
    """Slices the largest input that is not a parameter along `axis`, and follows that axis through the operations.

    Returns None if no operation can run on such slices.
    """
    producers = {x: operation for operation in operations for x in operation.outputs}
    outer = [x for op in operations for x in op.inputs if x not in producers and x.path is None and x.constant is None]
    outer = [x for x in outer if isinstance(x.aval, jax.core.ShapedArray) and x.aval.ndim > axis]
    if not outer or any(x.split for operation in operations for x in (*operation.inputs, *operation.outputs)):
        return None
    sliced_axes = {max(outer, key=lambda x: (x.is_active, x.aval.size)): axis}
    after_slices: set[Value] = set()
    available: set[ValueSlice] = set()
    slicing = Slicing()

    def add(operation: Operation, link: Link) -> None:
        for key in zip(operation.inputs, link.inputs, strict=True):
            if key not in available:
                provide(*key)
        slicing.inside.append((operation, link))
        available.update(zip(operation.outputs, link.outputs, strict=True))
        slicing.length = math.gcd(slicing.length, *resizing.lengths(operation.eqn, link))

    def provide(value: Value, value_axis: int | None) -> None:
        """Makes a value an input. A broadcast is instead repeated for each slice, so that it is never stored whole."""
        producer = producers.get(value)
        if value_axis is not None and producer and producer.name == "broadcast_in_dim":
            for link in resizing.links(producer.eqn):
                if link.outputs == (value_axis,):
                    add(producer, link)
                    return
        available.add((value, value_axis))
        slicing.inputs.append((value, value_axis))

    for operation in operations:
        input_axes = tuple(map(sliced_axes.get, operation.inputs))
        must_run_after = not operation.outputs or not after_slices.isdisjoint(operation.inputs)
        if not must_run_after and all(x is None for x in input_axes):
            slicing.before.append(operation)
            continue
        link = None if must_run_after else _cached_link(operation, input_axes)
        if link:
            add(operation, link)
            outputs = zip(operation.outputs, link.outputs, strict=True)
            sliced_axes |= {x: output_axis for x, output_axis in outputs if output_axis is not None}
        else:
            slicing.after.append(operation)
            after_slices.update(operation.outputs)
    return slicing if slicing.length > 1 else None


def _cached_link(operation: Operation, input_axes: tuple[int | None, ...]) -> Link | None:
    if input_axes not in operation.slice_links:
        operation.slice_links[input_axes] = resizing.link_for(operation.eqn, input_axes)
    link: Link | None = operation.slice_links[input_axes]
    return link


def run(
    slicing: Slicing,
    count: int,
    groups: int,
    inputs: Mapping[ValueSlice, Any],
    results: Sequence[ValueSlice],
    checkpoint: Callable[[Callable[..., Any]], Callable[..., Any]],
    named: Callable[[Value, Any], Any],
) -> list[Any]:
    """Runs the operations in `slicing.inside` on each slice in turn, and returns some of their values whole.

    Args:
      slicing: the result of `find`.
      count: the number of slices.
      groups: the number of equal blocks along the axis. Each slice takes an equal share of every block, so that every
        worker has some of it.
      inputs: the whole array for each of `slicing.inputs`.
      results: the values to return.
      checkpoint: wraps the function that works on one slice.
      named: takes a value and its slice, and returns the slice as later operations are to see it.
    """
    stacked = [key for key in inputs if key[1] is not None]
    widened = {
        (x, axis): jnp.astype(array, jnp.float32)
        for (x, axis), array in inputs.items()
        if accumulates_in_float32(x, axis)
    }

    def step(slices: list[Any]) -> list[Any]:
        # JAX hoists these casts out of the loop, but not their transposes, so the sums stay in float32.
        narrowed = [array.astype(x.aval.dtype) for (x, _), array in widened.items()]
        return list(checkpoint(on_slice)([*slices, *narrowed]))

    def on_slice(step_inputs: list[Any]) -> list[Any]:
        arrays = {**inputs, **dict(zip([*stacked, *widened], step_inputs, strict=True))}
        for operation, link in slicing.inside:
            operands = [arrays[key] for key in zip(operation.inputs, link.inputs, strict=True)]
            outputs = jaxprs.in_context(resizing.on_slices(link, count))(operation.eqn, operands)
            for value, axis, array in zip(operation.outputs, link.outputs, outputs, strict=True):
                arrays[value, axis] = named(value, array)
        return [arrays[key] for key in results]

    stacks = [_stack(inputs[value, axis], axis, count, groups) for value, axis in stacked if axis is not None]
    outputs = lax.map(step, stacks)
    return [_join(x, axis, groups) for x, (_, axis) in zip(outputs, results, strict=True) if axis is not None]


def accumulates_in_float32(value: Value, axis: int | None) -> bool:
    """Returns whether an input's gradient is summed over the slices in float32, as it would be within one matmul."""
    return axis is None and value.is_active and value.aval.dtype.itemsize < 4


def _stack(x: Any, axis: int, count: int, groups: int) -> Any:
    """Cuts an array into `count` slices along `axis`, and stacks them on a new first axis."""
    before = jnp.shape(x)[:axis]
    after = jnp.shape(x)[axis + 1 :]
    blocks = jnp.reshape(x, (*before, groups, count, -1, *after))
    return jnp.moveaxis(blocks, axis + 1, 0).reshape(count, *before, -1, *after)


def _join(stack: Any, axis: int, groups: int) -> Any:
    """Undoes `_stack`."""
    before = stack.shape[1 : axis + 1]
    after = stack.shape[axis + 2 :]
    blocks = stack.reshape(len(stack), *before, groups, -1, *after)
    return jnp.moveaxis(blocks, 0, axis + 1).reshape(*before, -1, *after)
