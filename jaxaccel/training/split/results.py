"""Combining what each worker holds of a loss function's outputs into what the caller gets."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaccel.tracing import calls
from jaxaccel.training.split.draws import is_key
from jaxaccel.training.split.interpreter import Interpreter
from jaxaccel.training.split.values import Split, Value, Whole
from jaxaccel.training.workers import Workers


@dataclasses.dataclass(frozen=True)
class PreviousValue:
    """The leaf of an NNX variable that an output replaces.

    Attributes:
      variable: the variable.
      array: the leaf's value before the call.
      has_drift: whether it is a parameter that `local_steps` keeps a drift for.
    """

    variable: nnx.Variable[Any]
    array: jax.Array
    has_drift: bool


def values_before(call: Any, structure: Any, drifting: Sequence[jax.Array]) -> dict[int, PreviousValue]:
    """Returns what each output that sets a variable replaces, by the output's index.

    Args:
      call: the arguments, as they were given.
      structure: the tree structure of the result and the changes, as `calls.run_pure` returns them.
      drifting: the parameters among the arguments that have a drift.
    """
    _, changes = jax.tree.unflatten(structure, range(structure.num_leaves))
    variables = calls.variables(call)
    ids = set(map(id, drifting))
    found = {}
    for number, outputs in changes.items():
        old = jax.tree.leaves(variables[number].get_raw_value())
        for output, array in zip(jax.tree.leaves(outputs), old, strict=False):
            found[output] = PreviousValue(variables[number], array, id(array) in ids)
    return found


def with_examples_found(outputs: Sequence[Value], doubled: Sequence[jax.ShapeDtypeStruct]) -> list[Value]:
    """For `per_worker=True`, marks each output that doubles with the batch along one axis as split along it."""
    found = []
    for value, larger in zip(outputs, doubled, strict=True):
        shape = jnp.shape(value.array)
        grown = [axis for axis, size in enumerate(shape) if larger.shape[axis] != size]
        if grown and (len(grown) > 1 or larger.shape[grown[0]] != 2 * shape[grown[0]]):
            raise ValueError(
                f"a result of shape {list(shape)} has neither one entry for each example nor a fixed size, so the "
                "workers' results cannot be joined; reduce it in the loss function"
            )
        found.append(Value(value.array, Split(grown[0], shape[grown[0]])) if grown else value)
    return found


def combine(
    interpreter: Interpreter, outputs: Sequence[Value], before: Mapping[int, PreviousValue]
) -> tuple[dict[int, Any], dict[int, Any]]:
    """Returns two dictionaries by index: the replicated outputs, and the axis and this worker's shard of the others."""
    replicated = {}
    shards = {}
    for number, value in enumerate(outputs):
        split = value.layout
        if not isinstance(split, Split):
            value = interpreter.all_reduce(value, limit=math.inf)
            if number in before:
                replicated[number] = _new_state(interpreter, value, before[number])
            else:
                replicated[number] = _across_workers(interpreter, value)
        elif value.array.shape[split.axis] == split.block:
            shards[number] = split.axis, value.array
        else:
            replicated[number] = _gathered(value.array, split, interpreter.workers)
    return replicated, shards


def gradient(interpreter: Interpreter, value: Value) -> jax.Array:
    """Returns this worker's gradient: the mean of all workers' is the gradient of the loss."""
    if value.layout in (Whole.REPLICATED, Whole.VARYING):
        return jnp.asarray(value.array)
    return jnp.asarray(interpreter.convert(value, Whole.PARTIAL).array) * interpreter.workers.count


def _across_workers(interpreter: Interpreter, value: Value) -> jax.Array:
    """Returns one value for all workers: the mean of floats, the sum of per-worker counts, or else the first's."""
    workers = interpreter.workers
    x = jnp.asarray(value.array)
    if value.layout is Whole.REPLICATED:
        return x
    if is_key(x):
        return jax.random.wrap_key_data(workers.gather(jax.random.key_data(x))[0], impl=jax.random.key_impl(x))
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.asarray(workers.mean(x))
    if not interpreter.per_worker:
        return workers.gather(x)[0]
    if x.dtype == bool:
        raise TypeError(
            "with per_worker=True, a boolean result has no one value; return it as a float, to get its mean"
        )
    return jnp.asarray(workers.sum(x))


def _new_state(interpreter: Interpreter, value: Value, before: PreviousValue) -> jax.Array:
    """Returns the value that a variable takes after the call, on all workers."""
    # NNX's transformations set every variable, but a drift must stay apart from its parameter.
    if before.has_drift:
        return before.array
    counts = value.layout is Whole.VARYING and jnp.issubdtype(before.array.dtype, jnp.integer)
    if interpreter.per_worker and (counts or isinstance(before.variable, nnx.metrics.MetricState)):
        return before.array + jnp.asarray(interpreter.workers.sum(value.array - before.array))
    new = _across_workers(interpreter, value)
    # The optimizer will leave out a gradient with NaN or Inf, and running statistics would never recover from it.
    return jnp.where(jnp.isfinite(new), new, before.array) if isinstance(before.variable, nnx.BatchStat) else new


def _gathered(shard: jax.Array, split: Split, workers: Workers) -> jax.Array:
    """Returns the whole of an array of which each worker holds several blocks."""
    before, size, after = split.around_axis(shard.shape)
    blocks = workers.gather(shard.reshape(*before, size // split.block, split.block, *after))
    return jnp.moveaxis(blocks, 0, split.axis + 1).reshape(*before, size * workers.count, *after)
