"""One call of a loss function and its gradient, on each worker's part of the batch."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.display.terminal import printable
from jaxaccel.tracing import calls, jaxprs
from jaxaccel.tracing.trainable import Trainable
from jaxaccel.training import relocation
from jaxaccel.training.split import batch as batches
from jaxaccel.training.split import results, statistics
from jaxaccel.training.split.interpreter import Interpreter, uses_axis
from jaxaccel.training.split.values import TRAINED, Layout, MixesExamples, Split, Value, Whole
from jaxaccel.training.workers import Workers


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The arguments of `worker_value_and_grad`."""

    loss_fn: Callable[..., Any]
    workers: Workers
    has_aux: bool
    wrt: Any
    replicated: calls.Statics
    per_worker: bool


def run_loss(options: Options, frame: calls.Frame, arrays: list[Any], drift: dict[str, jax.Array]) -> tuple[Any, ...]:
    """Returns the function's result, the workers' gradients, and the new values of the NNX variables that it set.

    If an array that was taken for part of the batch turns out to be a lookup table, it tries again with that array
    replicated.
    """
    trainable = Trainable(frame.unflatten(arrays)[0][0], options.wrt)
    index_of = dict(zip(trainable.paths, trainable.numbers, strict=True))
    if unknown := drift.keys() - index_of.keys():
        path = printable(min(unknown))
        raise ValueError(f"opt_state holds a drift for {path}, which is not among the trained parameters")
    drifts = {index_of[path]: x for path, x in drift.items()}
    batch = batches.find_batch(frame, arrays, options.replicated, options.workers.count)
    split = set(batch)
    first_error = None
    while True:
        try:
            value, changes, grads = _Call(options, frame, trainable.numbers, split).run(arrays, drifts)
            return value, trainable.tree(grads), changes
        except MixesExamples as mixing:
            first_error = first_error or batches.mixing_error(mixing, batch)
            tables = batches.tables_among(mixing, arrays, split)
        if not tables:
            raise first_error
        split -= tables


@dataclasses.dataclass(frozen=True)
class _Traced:
    """The loss function and its gradient, as one jaxpr.

    Attributes:
      jaxpr: returns the leaves of the function's result and changes, and then the gradients.
      structure: the tree structure of the result and the changes.
      doubled: for `per_worker=True`, their shapes for twice the examples. It is empty if all are scalars.
    """

    jaxpr: Any
    structure: Any
    doubled: Sequence[jax.ShapeDtypeStruct]


@dataclasses.dataclass(frozen=True)
class _Call:
    """One attempt to run the loss function, with a given choice of the arrays that are the batch.

    Attributes:
      options: the arguments of `worker_value_and_grad`.
      frame: the static part of the call.
      trained: the indices of the arrays that are differentiated.
      split: the indices of the arrays that hold examples.
    """

    options: Options
    frame: calls.Frame
    trained: Sequence[int]
    split: Collection[int]

    def run(self, arrays: list[Any], drifts: dict[int, jax.Array]) -> tuple[Any, Any, list[jax.Array]]:
        """Returns the result, the changes and the gradients. It traces inside the `shard_map` unless JAX refuses."""
        try:
            return self._run(arrays, drifts, None)
        except relocation.NeedsWholeMesh:
            pass
        with relocation.tracing_outside(self.options.workers):
            outside = self._trace(arrays, Fraction(1, self.options.workers.count))
        return self._run(arrays, drifts, outside)

    def _run(
        self, arrays: list[Any], drifts: dict[int, jax.Array], outside: _Traced | None
    ) -> tuple[Any, Any, list[jax.Array]]:
        workers = self.options.workers
        structure: Any = None
        example_axes: dict[int, int] = {}

        def on_worker(
            common: tuple[dict[int, Any], list[Any]], per_worker: tuple[dict[int, Any], ...]
        ) -> tuple[Any, Any]:
            nonlocal structure
            shared, closure = common
            examples, drifts = per_worker
            given = [x for _, x in sorted((shared | examples).items())]
            drifted = [(x + drifts[n][0]).astype(x.dtype) if n in drifts else x for n, x in enumerate(given)]
            traced = self._moved_inside(outside, closure, drifted) if outside else self._traced_inside(drifted)
            structure = traced.structure
            interpreter = Interpreter(workers, self.options.per_worker)
            outputs, grads = self._interpret(interpreter, traced, drifted, drifts)
            before = results.values_before(self.frame.unflatten(given), structure, [given[n] for n in drifts])
            combined, shards = results.combine(interpreter, outputs, before)
            example_axes.update({number: axis for number, (axis, _) in shards.items()})
            shards = {number: jnp.moveaxis(shard, axis, 0) for number, (axis, shard) in shards.items()}
            return combined, (shards, [results.gradient(interpreter, grad)[None] for grad in grads])

        shared = {number: x for number, x in enumerate(arrays) if number not in self.split}
        closure = relocation.closure_of(outside.jaxpr) if outside else []
        batch = {number: arrays[number] for number in self.split}
        combined, (shards, grads) = workers.run(on_worker, (shared, closure), (batch, drifts))
        leaves = combined | {number: jnp.moveaxis(x, 0, example_axes[number]) for number, x in shards.items()}
        value, changes = jax.tree.unflatten(structure, [x for _, x in sorted(leaves.items())])
        return value, changes, grads

    @property
    def _traced_workers(self) -> int:
        """The number of workers whose examples the function is traced for."""
        return 1 if self.options.per_worker else self.options.workers.count

    def _traced_inside(self, arrays: list[Any]) -> _Traced:
        workers = self.options.workers
        with relocation.tracing_inside(workers):
            traced = self._trace(arrays, Fraction(1))
        if self._traced_workers > 1 and uses_axis(list(jaxprs.equations(traced.jaxpr)), workers.axis):
            raise ValueError(
                f"the loss function uses the workers' axis {workers.axis!r} itself, but it is run as if on the "
                f"whole batch; take that use out, or, {batches.PER_WORKER}"
            )
        if relocation.has_outside_sharding(traced.jaxpr, workers):
            raise relocation.NeedsWholeMesh
        return traced

    def _moved_inside(self, outside: _Traced, closure: list[Any], arrays: list[Any]) -> _Traced:
        """Returns a trace from outside the `shard_map`, traced again for inside it."""

        def replay(*arrays: Any) -> list[Any]:
            return relocation.replay(outside.jaxpr, self.options.workers, closure, jax.tree.leaves(arrays))

        jaxpr = jax.make_jaxpr(replay)(*self._with_batch(arrays, Fraction(self._traced_workers)))
        return dataclasses.replace(outside, jaxpr=jaxprs.without_dead_code(jaxpr))

    def _interpret(
        self, interpreter: Interpreter, traced: _Traced, arrays: list[Any], drifting: Collection[int]
    ) -> tuple[list[Value], list[Value]]:
        """Returns the leaves of the result and the changes, and the gradients."""
        workers = self.options.workers
        inputs = []
        for number, leaf in zip(_array_of_each_input(arrays), jax.tree.leaves(arrays), strict=True):
            layout: Layout = Whole.REPLICATED
            if number in self.split and self._traced_workers > 1:
                layout = Split(0, len(leaf))
            elif workers.count > 1 and (number in self.split or number in drifting):
                layout = Whole.VARYING
            sources = set()
            if number in self.trained:
                sources.add(TRAINED)
            if number in self.split:
                sources.add(number)
            inputs.append(Value(leaf, layout, frozenset(sources)))
        if workers.count == 1:
            outputs = jaxprs.walk(traced.jaxpr, jax.tree.leaves(arrays), jaxprs.in_context(jaxprs.bind))
            values = list(map(Value, outputs))
        else:
            values = interpreter.run(traced.jaxpr, inputs)
        outputs = values[: traced.structure.num_leaves]
        if traced.doubled:
            outputs = results.with_examples_found(outputs, traced.doubled)
        return outputs, values[len(outputs) :]

    def _trace(self, arrays: list[Any], share: Fraction) -> _Traced:
        """Traces the function and its gradient. One worker has this `share` of the examples in `arrays`."""
        loss, shapes = self._trace_loss(self._with_batch(arrays, share * self._traced_workers))
        owners = _array_of_each_input(arrays)
        if self._traced_workers > 1:
            is_batch = [number in self.split for number in owners]
            loss = statistics.with_statistics_marked(loss, is_batch, [number in self.trained for number in owners])
        both = jax.make_jaxpr(functools.partial(_value_and_grad, loss, [owners.index(n) for n in self.trained]))
        doubled = []
        if self.options.per_worker and any(aval.ndim for aval in loss.out_avals):
            doubled = jax.tree.leaves(self._trace_loss(self._with_batch(arrays, share * 2))[1])
        return _Traced(jaxprs.without_dead_code(both(*loss.in_avals)), jax.tree.structure(shapes), doubled)

    def _with_batch(self, arrays: list[Any], factor: Fraction) -> list[Any]:
        """Returns the arrays, with types for `factor` times as many examples in place of the batch."""
        inputs = list(arrays)
        for number in self.split:
            aval = jax.typeof(arrays[number])
            inputs[number] = aval.update(shape=(int(aval.shape[0] * factor), *aval.shape[1:]))
        return inputs

    def _trace_loss(self, inputs: list[Any]) -> tuple[Any, Any]:
        """Returns the function's jaxpr and its result's shapes."""
        pure = functools.partial(calls.run_pure, self.options.loss_fn, self.frame)
        jaxpr, (value, changes) = jax.make_jaxpr(pure, return_shape=True)(*inputs)
        if self.options.has_aux and not (isinstance(value, tuple | list) and len(value) == 2):
            raise TypeError("with has_aux=True, the loss function must return a pair: (loss, aux)")
        if not isinstance(value[0] if self.options.has_aux else value, jax.ShapeDtypeStruct):
            raise TypeError("the loss must be one scalar; for a function that returns (loss, aux), pass has_aux=True")
        return jaxpr, (value, changes)


def _array_of_each_input(arrays: list[Any]) -> list[int]:
    """Returns the index of the array behind each input of the jaxpr. A packed weight is several inputs."""
    return [number for number, x in enumerate(arrays) for _ in jax.tree.leaves(x)]


def _value_and_grad(jaxpr: Any, trained: Sequence[int], *inputs: Any) -> list[Any]:
    """Returns the outputs of a jaxpr, and then the gradients of the first of them."""

    def loss(parameters: list[jax.Array]) -> tuple[jax.Array, list[Any]]:
        given = dict(zip(trained, parameters, strict=True))
        outputs = jaxprs.walk(jaxpr, [given.get(n, x) for n, x in enumerate(inputs)], jaxprs.in_context(jaxprs.bind))
        return outputs[0], outputs

    grads, outputs = jax.grad(loss, has_aux=True)([inputs[number] for number in trained])
    return [*outputs, *grads]
