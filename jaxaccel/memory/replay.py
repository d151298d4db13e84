"""Runs a program by a plan, with `jax.checkpoint` around its segments."""

import collections
import functools
from collections.abc import Callable, Collection, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.xla_metadata import set_xla_metadata

from jaxaccel.memory import slicing
from jaxaccel.memory.liveness import is_deferred
from jaxaccel.memory.program import Operation, Program, Value
from jaxaccel.memory.segment import Segment
from jaxaccel.tracing import jaxprs

_SAVED_NAME = "jaxaccel_saved"
_POLICY = jax.checkpoint_policies.save_only_these_names(_SAVED_NAME)

_Arrays = MutableMapping[Value, Any]


def run(
    program: Program, plan: Sequence[Segment], inputs: Sequence[Any], workers: int = 1, outer: _Arrays | None = None
) -> list[Any]:
    """Returns the program's outputs.

    Args:
      program: the program.
      plan: the segments that cover its operations, in order.
      inputs: its arguments.
      workers: how many workers will each run the result on a share of its batch.
      outer: for a body, the values that it reads from the program around it.
    """
    arrays = {**(outer or {}), **dict(zip(program.inputs, inputs, strict=True))}
    start = 0
    for segment in plan:
        operations = program.operations[start : start + segment.length]
        start += segment.length
        if segment.body is not None:
            outputs = _run_with_body(operations[0], segment, arrays, workers)
            arrays.update(zip(operations[0].outputs, outputs, strict=True))
        elif segment.saved is None:
            _bind(operations, arrays)
        else:
            wanted = {x for op in operations for x in op.outputs if program.last_use.get(x, -1) >= start}
            saved = {operations[number].outputs[output] for number, output in segment.saved}
            if segment.slices > 1 and (sliced := slicing.find(operations, segment.axis)):
                _checkpoint_in_slices(sliced, segment.slices, workers, saved, wanted, arrays)
            else:
                _checkpoint(operations, saved, wanted, arrays)
    return _read(program.outputs, arrays)


def _read(values: Sequence[Value | None], arrays: _Arrays) -> list[Any]:
    """Returns the array of each value, and None for None."""
    return [x and (arrays[x] if x.constant is None else x.constant) for x in values]


def _named(saved: Collection[Value], value: Value, array: Any) -> Any:
    """Returns the array, with the name that the checkpoint policy looks for if its value is to be saved."""
    return checkpoint_name(array, _SAVED_NAME) if value in saved else array


def _bind(operations: Sequence[Operation], arrays: _Arrays, saved: Collection[Value] = ()) -> None:
    """Runs operations as they are, and adds their outputs to `arrays`."""
    for operation in operations:
        outputs = jaxprs.in_context(jaxprs.bind)(operation.eqn, _read(operation.inputs, arrays))
        arrays.update({x: _named(saved, x, array) for x, array in zip(operation.outputs, outputs, strict=True)})


def _checkpoint(operations: Sequence[Operation], saved: set[Value], wanted: set[Value], arrays: _Arrays) -> None:
    """Runs operations in a checkpoint, and adds the `wanted` outputs to `arrays`.

    Effects run after the checkpoint, in their order, because inside it JAX would repeat a print.
    """
    deferred = list(filter(is_deferred, operations))
    wanted = wanted.union(*(operation.inputs for operation in deferred))
    results = [x for operation in operations for x in operation.outputs if x in wanted]

    def compute() -> list[Any]:
        scope = collections.ChainMap({}, arrays)
        _bind([operation for operation in operations if not is_deferred(operation)], scope, saved)
        return _read(results, scope)

    arrays.update(zip(results, _call_in_order(jax.checkpoint(compute, policy=_POLICY if saved else None)), strict=True))
    _bind(deferred, arrays)


def _checkpoint_in_slices(
    sliced: slicing.Slicing, count: int, workers: int, saved: set[Value], wanted: set[Value], arrays: _Arrays
) -> None:
    """Does what `_checkpoint` does, on about `count` slices of the batch in turn."""
    groups = workers if sliced.length % workers == 0 else 1
    # Where a worker's share is too short for that many slices, each of fewer is still no larger than was planned.
    max_count = sliced.length // groups
    count = next(number for number in range(min(count, max_count), max_count + 1) if max_count % number == 0)
    _bind(sliced.before, arrays)
    wanted = wanted.union(*(operation.inputs for operation in sliced.after))
    produced = (output for op, link in sliced.inside for output in zip(op.outputs, link.outputs, strict=True))
    results = [(x, axis) for x, axis in produced if x in wanted and x not in arrays]
    inputs = dict(zip(sliced.inputs, _read([x for x, _ in sliced.inputs], arrays), strict=True))
    checkpoint = functools.partial(jax.checkpoint, policy=_POLICY if saved else None)
    outputs = slicing.run(sliced, count, groups, inputs, results, checkpoint, functools.partial(_named, saved))
    arrays.update(zip((x for x, _ in results), outputs, strict=True))
    _bind(sliced.after, arrays)


def _call_in_order(checkpoint: Callable[[], list[Any]]) -> list[Any]:
    """Calls a checkpoint so that its recomputation waits for its cotangents.

    Before jax 0.12, XLA's CPU compiler drops the barrier that sees to this, and then recomputes all layers at once. It
    does respect a call that it may not inline.
    """
    if jax.__version_info__ >= (0, 12) or jax.default_backend() != "cpu":
        return checkpoint()
    jaxpr = jax.make_jaxpr(jax.jit(checkpoint))()
    with set_xla_metadata(inlineable="false"):
        return jaxprs.walk(jaxpr, [], jaxprs.bind)


def _run_with_body(operation: Operation, segment: Segment, arrays: _Arrays, workers: int) -> Sequence[Any]:
    """Runs a `scan` or a `shard_map` whose body follows the plan `segment.body`, and returns its outputs."""
    assert operation.body is not None and segment.body is not None
    flow = operation.flow
    constants = operation.inputs[: len(operation.inputs) - len(operation.body.inputs)]
    outer = dict(zip(constants, _read(constants, arrays), strict=True))
    body = functools.partial(run, operation.body, segment.body, workers=workers, outer=outer)

    def rebuild(eqn: jaxprs.Equation, inputs: list[Any]) -> Sequence[Any]:
        if isinstance(flow, jaxprs.ShardMap):
            mapped = jax.shard_map(lambda *shards: tuple(body(shards)), in_specs=tuple(flow.in_specs), **flow.options)
            return list(mapped(*inputs))

        def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
            outputs = body([*carry, *slices])
            return outputs[: flow.carried], outputs[flow.carried :]

        _, carry, stacks = jaxprs.cut(inputs, flow.constants, flow.carried)
        scan = functools.partial(lax.scan, step, reverse=eqn.params["reverse"], unroll=eqn.params["unroll"])
        if segment.chunk:
            carry, results = _scan_in_chunks(scan, carry, stacks, flow.length, segment.chunk, eqn.params["reverse"])
        else:
            carry, results = scan(carry, stacks, length=flow.length)
        return [*carry, *results]

    return jaxprs.in_context(rebuild)(operation.eqn, _read(operation.inputs, arrays))


def _scan_in_chunks(
    scan: Callable[..., Any], carry: list[Any], stacks: list[Any], length: int, size: int, reverse: bool
) -> tuple[list[Any], list[Any]]:
    """Runs `scan` on chunks of `size` iterations, each in a checkpoint, and then on the iterations left over."""
    chunks, rest = divmod(length, size)
    chunked = slice(rest, None) if reverse else slice(0, chunks * size)
    left_over = slice(0, rest) if reverse else slice(chunks * size, None)
    grouped = [x[chunked].reshape(chunks, size, *x.shape[1:]) for x in map(jnp.asarray, stacks)]
    chunk = jax.checkpoint(lambda carry, slices: scan(carry, slices, length=size))
    carry, results = lax.scan(chunk, carry, grouped, length=chunks, reverse=reverse)
    results = jax.tree.map(lambda x: x.reshape(chunks * size, *x.shape[2:]), results)
    if rest:
        carry, last = scan(carry, [x[left_over] for x in stacks], length=rest)
        results = jax.tree.map(lambda *pair: jnp.concatenate(pair[::-1] if reverse else pair), results, last)
    return carry, results
