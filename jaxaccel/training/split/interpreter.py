"""Runs a jaxpr for the whole batch on one worker's examples, with a collective wherever the batch is reduced.

Nothing but small reductions is ever exchanged. Where a worker would need more from another, `MixesExamples` is raised.
"""

import collections
import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.tracing import jaxprs, narrow
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.training.relocation import behind_barrier
from jaxaccel.training.split import axes, draws, indices, linearity, loops, statistics
from jaxaccel.training.split.values import SMALL, Layout, MixesExamples, Origin, Split, Value, Whole, sources_of
from jaxaccel.training.workers import Workers

_MAX_DEPTH = 64
"""How many equations back a value is recomputed. This keeps within Python's limit on recursion."""

_ONE_TO_ONE = ("optimization_barrier", "device_put")
"""Each output of these is the input at the same position."""

_OPAQUE = ("shard_map", "run_state")
"""The bodies of these do not work on plain arrays of their operands' shapes."""


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Interprets one scope: a jaxpr, or the body of a loop or branch in it.

    Attributes:
      workers: the workers of the `shard_map` that this runs in.
      per_worker: whether the jaxpr was traced for one worker's examples, so that each worker must draw its own numbers.
      diverged: whether some workers may not run this scope, so that a collective would deadlock.
      converted: a cache of the values that were converted to another layout, in this scope and those around it.
    """

    workers: Workers
    per_worker: bool = False
    diverged: bool = False
    converted: collections.ChainMap[tuple[Value, Layout], Value] = dataclasses.field(
        default_factory=collections.ChainMap
    )

    def run(self, jaxpr: Any, inputs: Sequence[Value]) -> list[Value]:
        """Returns the jaxpr's outputs, as this worker holds them."""
        return jaxprs.walk(jaxpr, inputs, jaxprs.in_context(self._located_step), Value)

    def nested(self, diverged: bool = False) -> "Interpreter":
        """Returns the interpreter for the body of a loop or branch."""
        return dataclasses.replace(self, diverged=self.diverged or diverged, converted=self.converted.new_child())

    def convert(self, value: Value, layout: Layout) -> Value:
        """Returns `value` in a wider layout: see `Whole` for their order."""
        if isinstance(layout, Split):
            return self.shard(value, layout)
        if layout is not Whole.PARTIAL or value.layout is Whole.PARTIAL:
            return dataclasses.replace(value, layout=layout)
        if isinstance(value.layout, Split):
            return Value(self._among_zeros(value.array, value.layout), layout, value.sources)
        return Value(jnp.asarray(value.array) / self.workers.count, layout, value.sources)

    def all_reduce(self, value: Value, limit: float = SMALL, depth: int = 0) -> Value:
        """Returns the total of a partial sum, and any other value as it is.

        If it sends less, it all-reduces the inputs of the value's origin and recomputes the value. `limit` is the most
        values that one all-reduce may have.
        """
        if value.layout is not Whole.PARTIAL:
            return value
        if (value, Whole.REPLICATED) not in self.converted:
            if value.origin and value.earlier_sum_cost is not None and depth < _MAX_DEPTH:
                inputs = [self.all_reduce(x, limit, depth + 1) for x in value.origin.inputs]
                total = self._on_whole_values(value.origin.eqn, inputs)[value.origin.number]
            else:
                total = Value(self._reduce(value, "sum", limit), Whole.REPLICATED, value.sources)
            self.converted[value, Whole.REPLICATED] = total
        return self.converted[value, Whole.REPLICATED]

    def shard(self, value: Value, split: Split, depth: int = 0) -> Value:
        """Returns this worker's shard of a value. Where it can, it computes that from shards of the value's inputs."""
        if isinstance(value.layout, Split):
            if value.layout != split:
                raise MixesExamples("pairs examples with others", [value])
            return value
        value = self.all_reduce(value)
        if (value, split) not in self.converted:
            array = None
            if value.origin and depth < _MAX_DEPTH:
                array = self._computed_shard(value.origin, split, depth)
            if array is None:
                array = self._sliced(value.array, split)
            self.converted[value, split] = Value(array, split, value.sources)
        return self.converted[value, split]

    def shard_in_use(self, value: Value) -> Value | None:
        """Returns the shard of a value that this very scope has needed, if there is one."""
        taken = self.converted.maps[0].items()
        return next((shard for (whole, layout), shard in taken if whole is value and isinstance(layout, Split)), None)

    def reduced(self, value: Value, reduction: str) -> Value:
        """Returns a reduction of the whole batch from that of this worker's examples. A float sum stays partial."""
        if reduction != "sum":
            return Value(self._reduce(value, reduction, SMALL), Whole.REPLICATED, value.sources)
        if linearity.is_inexact(value.array):
            return Value(value.array, Whole.PARTIAL, value.sources)
        return Value(self._reduce(value, "sum", float("inf")), Whole.REPLICATED, value.sources)

    def summand(self, value: Value) -> Value:
        """Returns what each worker adds to its partial sum, so that `value` is added once in all."""
        if linearity.is_inexact(jax.typeof(value.array)):
            return self.convert(value, Whole.PARTIAL)
        return Value(jnp.where(self.workers.index == 0, value.array, 0), Whole.VARYING, value.sources)

    def _located_step(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        try:
            return self._step(eqn, inputs)
        except MixesExamples as mixing:
            mixing.eqn = mixing.eqn or eqn
            raise

    def _step(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        layouts = {value.layout for value in inputs}
        needs_rule = bool(layouts - {Whole.REPLICATED, Whole.VARYING})
        flow = jaxprs.executed_flow(eqn) if needs_rule and name not in _OPAQUE else jaxprs.control_flow(eqn)
        if isinstance(flow, jaxprs.Call):
            return self.run(flow.body, _behind_barrier(eqn, inputs))
        if isinstance(flow, jaxprs.Inline):
            return self.run(flow.body, _behind_barrier(eqn, [inputs[number] for number in flow.operands]))
        if flow and (self.per_worker or layouts - {Whole.REPLICATED}):
            return loops.run(self, eqn, flow, inputs)
        if name in _ONE_TO_ONE:
            return _with_arrays(inputs, jaxprs.bind(eqn, [value.array for value in inputs]))
        if not eqn.outvars:  # such as jax.debug.print
            jaxprs.bind(eqn, [self.all_reduce(value).array for value in inputs])
            return []
        if needs_rule and _stays_on_worker(eqn):
            inputs = [self._local_estimate(value) for value in inputs]
        if name == "random_gamma" and isinstance(inputs[1].layout, Split) and not inputs[0].array.ndim:
            return [self._gamma(eqn, inputs[0], inputs[1], inputs[1].layout)]
        if any(isinstance(layout, Split) for layout in layouts):
            return self._on_examples(eqn, inputs)
        if any(value.layout is Whole.PARTIAL for value in inputs):
            return self._on_partial_sums(eqn, inputs)
        return self._on_whole_values(eqn, inputs)

    def _on_whole_values(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        """Runs an equation whose inputs are neither split nor partial sums."""
        if self.per_worker and draws.draws_numbers(eqn):
            inputs = list(map(self._with_worker_key, inputs))
        differs = any(value.layout is Whole.VARYING for value in inputs)
        differs |= self.per_worker and uses_axis([eqn, *jaxprs.within(eqn)], self.workers.axis)
        outputs = jaxprs.bind(eqn, [value.array for value in inputs])
        return _results(eqn, inputs, outputs, [Whole.VARYING if differs else Whole.REPLICATED] * len(outputs))

    def _on_partial_sums(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        """Runs an equation on partial sums where it is linear in them, and all-reduces its other inputs."""
        costs = {n: self._all_reduce_cost(value) for n, value in enumerate(inputs) if value.layout is Whole.PARTIAL}
        linear = linearity.linear_operands(eqn, sorted(costs, key=lambda number: -costs[number]))
        inputs = [value if number in linear else self.all_reduce(value) for number, value in enumerate(inputs)]
        if not any(value.layout is Whole.PARTIAL for value in inputs):
            return self._on_whole_values(eqn, inputs)
        operands = [self.convert(value, Whole.PARTIAL) if n in linear else value for n, value in enumerate(inputs)]
        outputs = jaxprs.bind(eqn, [value.array for value in operands])
        cost = sum(costs.get(number, 0) for number in linear)
        results = _results(eqn, inputs, outputs, [Whole.PARTIAL] * len(outputs))
        if any(value.layout is Whole.VARYING for value in inputs):
            return results  # Each worker's examples go with its own parameters, so the sum cannot come first.
        return [dataclasses.replace(x, earlier_sum_cost=cost) if cost <= x.array.size else x for x in results]

    def _on_examples(self, eqn: Equation, inputs: list[Value]) -> list[Value]:
        """Runs an equation that has split inputs, along the first link that agrees with all of them."""
        splits = {number: x.layout for number, x in enumerate(inputs) if isinstance(x.layout, Split)}
        block = next(iter(splits.values())).block
        for link in axes.links(eqn, indices.counting_columns(eqn, inputs)):
            agrees = all(link.inputs[n] == split.axis and split.block == block for n, split in splits.items())
            if agrees and link.fits(eqn, Fraction(block), self.workers.count):
                break
        else:
            raise MixesExamples("needs the examples of other workers", inputs)
        outputs = self._along(eqn, inputs, link, block, depth=0)
        if link.reduction is None:
            layouts = [Split(axis or 0, int(block * link.stretch)) for axis in link.outputs]
            return _results(eqn, inputs, outputs, layouts)
        results = [Value(output, Whole.VARYING, sources_of(inputs)) for output in outputs]
        if _stays_on_worker(eqn):
            return [self._local_estimate(self.reduced(x, "sum")) if link.reduction == "sum" else x for x in results]
        return [self.reduced(result, link.reduction) for result in results]

    def _gamma(self, eqn: Equation, key: Value, alpha: Value, split: Split) -> Value:
        """Draws gamma variates at the full shape, since each entry's key depends on its position in the whole array."""
        (whole,) = jaxprs.bind(eqn, [key.array, self._among_zeros(alpha.array, split)])
        return Value(self._sliced(whole, split), split, sources_of([key, alpha]))

    def _along(self, eqn: Equation, inputs: Sequence[Value], link: axes.Link, block: int, depth: int) -> list[Any]:
        """Runs an equation on this worker's shards along a link."""
        operands = []
        for value, axis in zip(inputs, link.inputs, strict=True):
            if axis is not None:
                operands.append(self.shard(value, Split(axis, block), depth).array)
            elif link.reduction == "sum":  # the array that a scatter adds to
                operands.append(self.summand(value).array)
            else:
                operands.append(self.all_reduce(value).array)
        if link.column is not None:
            rows = lax.broadcasted_iota(operands[1].dtype, operands[1].shape[:-1], link.inputs[1] or 0)
            operands[1] = operands[1].at[..., link.column].set(rows)
        return jaxprs.bind(eqn.replace(params=axes.local_params(eqn, link, self.workers.count)), operands)

    def _computed_shard(self, origin: Origin, split: Split, depth: int) -> Any:
        """Computes a shard of a whole value without computing the rest. Returns None if that is not possible."""

        def compute(eqn: Equation, inputs: list[Value]) -> list[Any]:
            if inputs and draws.can_draw_part(eqn, inputs[0].array):
                rows = self._sliced(jnp.arange(eqn.params["shape"][split.axis]), Split(0, split.block))
                return [draws.draw_part(eqn, inputs[0].array, split.axis, rows)]
            for link in axes.links(eqn, {}):
                block = split.block / link.stretch
                if link.outputs[origin.number] == split.axis and link.fits(eqn, block, self.workers.count):
                    return [self._along(eqn, inputs, link, int(block), depth + 1)[origin.number]]
            return [None]

        # The value may come from under `auto_axes`, where the mesh has other types than where it is used.
        return jaxprs.in_context(compute)(origin.eqn, list(origin.inputs))[0]

    def _sliced(self, whole: Any, split: Split) -> jax.Array:
        """Returns this worker's blocks of a whole array."""
        before, size, after = split.around_axis(whole.shape)
        cycles = size // (split.block * self.workers.count)
        blocks = jnp.reshape(whole, (*before, cycles, self.workers.count, split.block, *after))
        local = lax.dynamic_index_in_dim(blocks, self.workers.index, split.axis + 1)
        return local.reshape(*before, cycles * split.block, *after)

    def _among_zeros(self, shard: jax.Array, split: Split) -> jax.Array:
        """Returns an array of the full shape, with this worker's blocks in place and zeros elsewhere."""
        before, size, after = split.around_axis(shard.shape)
        blocks = shard.reshape(*before, size // split.block, 1, split.block, *after)
        shape = (*before, size // split.block, self.workers.count, split.block, *after)
        is_local = lax.broadcasted_iota(jnp.int32, shape, split.axis + 1) == self.workers.index
        return jnp.where(is_local, blocks, 0).reshape(*before, size * self.workers.count, *after)

    def _reduce(self, value: Value, reduction: str, limit: float) -> Any:
        """Runs the collective that reduces a value over the workers, unless it is too large or might deadlock."""
        if self.diverged:
            raise MixesExamples("reduces the batch in a branch or loop that only some workers may run", [value])
        if value.array.size > limit:
            raise MixesExamples(
                f"needs {value.array.size:,} values of every worker, and {SMALL:,} is the most", [value]
            )
        if reduction == "sum":
            return self.workers.sum(value.array)
        return getattr(jnp, reduction)(self.workers.gather(value.array), axis=0).astype(value.array.dtype)

    def _all_reduce_cost(self, value: Value) -> int:
        if (value, Whole.REPLICATED) in self.converted:
            return 0
        return int(value.array.size if value.earlier_sum_cost is None else value.earlier_sum_cost)

    def _local_estimate(self, value: Value) -> Value:
        """Scales a partial sum up to this worker's estimate of the total, as if all had the same examples."""
        if value.layout is not Whole.PARTIAL:
            return value
        return Value(value.array * self.workers.count, Whole.VARYING, value.sources)

    def _with_worker_key(self, value: Value) -> Value:
        """Folds the worker's index into a key. Keys that come with the examples differ between workers already."""
        if not draws.is_key(jax.typeof(value.array)) or (value.array.ndim and value.layout is Whole.VARYING):
            return value
        return Value(draws.folded(value.array, self.workers.index), Whole.VARYING, value.sources)


def uses_axis(equations: Sequence[Equation], axis: str | None) -> bool:
    """Whether any of the equations is a collective over a mesh axis, or asks for a device's index along it."""
    named = (eqn.params.get(key) for eqn in equations for key in ("axes", "axis_name"))
    return any(names == axis or (isinstance(names, tuple) and axis in names) for names in named)


def _stays_on_worker(eqn: Equation) -> bool:
    """Whether an equation computes a batch statistic or a loss scale, which each worker keeps for itself."""
    scopes = str(eqn.source_info.name_stack)
    return statistics.SCOPE in scopes or narrow.SCALE_SCOPE in scopes


def _results(eqn: Equation, inputs: list[Value], outputs: list[Any], layouts: Sequence[Layout]) -> list[Value]:
    sources = sources_of(inputs)
    pairs = enumerate(zip(outputs, layouts, strict=True))
    return [Value(output, layout, sources, Origin(eqn, inputs, number)) for number, (output, layout) in pairs]


def _with_arrays(values: Sequence[Value], arrays: Sequence[Any]) -> list[Value]:
    return [dataclasses.replace(value, array=array) for value, array in zip(values, arrays, strict=True)]


def _behind_barrier(eqn: Equation, inputs: list[Value]) -> list[Value]:
    return _with_arrays(inputs, behind_barrier(eqn, [value.array for value in inputs]))
