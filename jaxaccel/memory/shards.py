"""The bytes that one device holds of each value.

Types say so under explicit mesh axes and inside `shard_map`. Under automatic axes, the splits of the arguments and of
the function's constraints are followed along the axes that run through each operation, as XLA's partitioner does.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxaccel.memory.program import Operation, Program, Value
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.training.split import axes

Split = dict[tuple[str, int], int]
"""Maps the name and size of each mesh axis that shards an array to the array's axis."""


def total_bytes(aval: Any) -> int:
    """Returns the size of an array of this type, on all devices together."""
    return int(aval.size * aval.dtype.itemsize) if hasattr(aval, "dtype") else 0  # a token has no dtype


def shard_count(value: Value) -> int:
    """Returns the number of different shards that a value is split into."""
    return math.prod(size for _, size in value.split)


def device_bytes(value: Value) -> int:
    """Returns the size of one device's shard of a value."""
    return total_bytes(value.aval) // shard_count(value)


def split_of(sharding: Any) -> Split:
    """Returns the split that a sharding stands for. It is empty for anything but a `NamedSharding`."""
    if not isinstance(sharding, jax.NamedSharding):
        return {}
    sizes = sharding.mesh.shape
    pairs = ((name, axis) for axis, names in enumerate(sharding.spec) for name in jax.tree.leaves(names))
    return {(name, sizes[name]): axis for name, axis in pairs if sizes.get(name, 1) > 1}


def gathered_bytes(operation: Operation) -> int:
    """Returns the size of the parameters that must be gathered, because their mesh axes split the examples too."""
    input_axes = {axis for x in operation.inputs if x.path is None for axis in x.split}
    output_axes = {axis for x in operation.outputs for axis in x.split}
    weights = [x for x in operation.inputs if x.path is not None]
    gather_sizes = [math.prod(size for _, size in x.split.keys() & input_axes & output_axes) for x in weights]
    return sum(device_bytes(x) * count for x, count in zip(weights, gather_sizes, strict=True) if count > 1)


def leading_links(eqn: Equation) -> Iterator[axes.Link]:
    """Yields the axes that run through a primitive. Of axes that a reshape merges or divides, only the first does."""
    for link in axes.links(eqn, {}):
        if eqn.primitive.name == "reshape":
            old = eqn.invars[0].aval.shape[: link.inputs[0]]
            new = eqn.outvars[0].aval.shape[: link.outputs[0]]
            if eqn.params["dimensions"] is not None or math.prod(old) != math.prod(new):
                continue
        yield link


def mark_splits(program: Program, splits: Sequence[Split]) -> None:
    """Sets the `split` of every value, from those of the inputs."""
    for value, split in zip(program.inputs, splits, strict=True):
        value.split = _split_in_type(value) | split
    operations = list(program.nested())
    for operation in operations:
        for x in (*operation.outputs, *(operation.body.inputs if operation.body else ())):
            x.split = _split_in_type(x)
        if sharding := jaxprs.constraint(operation.eqn):
            operation.outputs[0].split |= split_of(sharding)
    has_map = any(isinstance(operation.flow, jaxprs.ShardMap) for operation in operations)
    if has_map or any(splits) or any(x.split for operation in operations for x in operation.outputs):
        _propagate_forward(program)
        _propagate_backward([operation for operation in operations if not operation.body])


def _split_in_type(value: Value) -> Split:
    return split_of(getattr(value.aval, "sharding", None))


def _propagate_forward(program: Program) -> None:
    for operation in program.operations:
        if operation.body:
            _propagate_through_body(operation, operation.body)
        elif not jaxprs.constraint(operation.eqn) and any(x.split for x in operation.inputs):
            links = list(_links(operation))
            # Where a mesh axis splits both examples and weights, XLA gathers the weights.
            for number, source in sorted(enumerate(operation.inputs), key=lambda pair: pair[1].path is not None):
                for link in links:
                    for target, axis in zip(operation.outputs, link.outputs, strict=False):
                        _copy_split(source, link.inputs[number], target, axis)


def _propagate_through_body(operation: Operation, body: Program) -> None:
    is_map = isinstance(operation.flow, jaxprs.ShardMap)
    manual = operation.flow.options["axis_names"] if is_map else ()
    # The second round is for a carry that starts whole, as zeros do, and is split by the body.
    for _ in range(1 if is_map else 2):
        _propagate_over_body_edges(operation, manual)
        _propagate_forward(body)
    _propagate_over_body_edges(operation, manual)
    if is_map:
        options = operation.flow.options
        for x, spec in zip(operation.outputs, options["out_specs"], strict=True):
            x.split |= split_of(jax.NamedSharding(options["mesh"], spec))


def _propagate_over_body_edges(operation: Operation, manual: Any) -> None:
    for source, target in operation.body_edges():
        shift = len(getattr(target.aval, "shape", ())) - len(getattr(source.aval, "shape", ()))
        for (name, size), axis in source.split.items():
            if name not in manual and axis + shift >= 0:
                target.split.setdefault((name, size), axis + shift)


def _propagate_backward(operations: Sequence[Operation]) -> None:
    """Splits values that depend on no argument, such as random bits, like the values that they are combined with."""
    unsplit = {x for operation in operations for x in operation.outputs if not x.split and not x.is_active}
    for operation in reversed(operations):
        if not any(x.split for x in operation.outputs) or unsplit.isdisjoint(operation.inputs):
            continue
        for link in _links(operation):
            for target, axis in zip(operation.inputs, link.inputs, strict=False):
                if target in unsplit:
                    _copy_split(operation.outputs[0], link.outputs[0], target, axis)


def _links(operation: Operation) -> Iterator[axes.Link]:
    """Yields the axes that run through an operation. In a call or a branch, axes are matched by position and length."""
    if links := list(leading_links(operation.eqn)):
        yield from links
        return
    if not any(True for _ in jaxprs.within(operation.eqn)):
        return
    inputs = [getattr(x.aval, "shape", ()) for x in operation.inputs]
    outputs = [getattr(x.aval, "shape", ()) for x in operation.outputs]
    for axis, length in sorted({pair for shape in outputs for pair in enumerate(shape)}):
        yield axes.Link(
            tuple(axis if shape[axis : axis + 1] == (length,) else None for shape in inputs),
            tuple(axis if shape[axis : axis + 1] == (length,) else None for shape in outputs),
        )


def _copy_split(source: Value, source_axis: int | None, target: Value, target_axis: int | None) -> None:
    """Splits `target_axis` over the mesh axes that split `source_axis`, if their sizes divide its length."""
    for (name, size), axis in source.split.items():
        if axis == source_axis and target_axis is not None and target.aval.shape[target_axis] % size == 0:
            target.split.setdefault((name, size), target_axis)
