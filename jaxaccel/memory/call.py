"""One traced call of a loss function: its program, what is differentiated, and XLA's memory for a plan of it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.formats import trees
from jaxaccel.memory import program as programs
from jaxaccel.memory import replay, shards
from jaxaccel.memory.segment import Segment
from jaxaccel.tracing import calls, jaxprs
from jaxaccel.tracing.trainable import Slot, Trainable, is_float


@dataclasses.dataclass(frozen=True)
class LossSpec:
    """A loss function, and how it will be differentiated. The fields are the arguments of `fit_memory`."""

    fn: Callable[..., Any]
    argnums: tuple[int, ...]
    has_aux: bool | None
    wrt: Any


class TracedLoss:
    """One trace of a loss function, which can be replayed by any plan.

    Args:
      loss: the function.
      frame: the call without its arrays.
      arrays: the arrays of the call, or their shapes.

    Attributes:
      program: the function without its own checkpoints. Its inputs are the leaves of `arrays`.
      structure: the tree structure of its outputs, which are the result and the changes of NNX state.
    """

    def __init__(self, loss: LossSpec, frame: calls.Frame, arrays: Sequence[Any]) -> None:
        pure = functools.partial(calls.run_pure, loss.fn, frame)
        jaxpr, outputs = jax.make_jaxpr(pure, return_shape=True)(*arrays)
        self._jaxpr = jaxprs.without_dead_code(jaxpr)
        self.program = programs.flatten(self._jaxpr)
        self.structure = jax.tree.structure(outputs)
        self._result_count = len(jax.tree.leaves(outputs[0]))

        owners = [number for number, x in enumerate(arrays) for _ in jax.tree.leaves(x)]
        trained, paths = _parameters(loss, frame, arrays)
        self._trained = [leaf for leaf, owner in enumerate(owners) if owner in trained]
        self._losses = _differentiated_outputs(outputs[0], loss.has_aux)
        inputs = self.program.inputs
        for value, owner in zip(inputs, owners, strict=True):
            value.path = paths.get(owner)
        programs.mark_paths(self.program)
        programs.mark_active(
            self.program, [inputs[i] for i in self._trained], [self.program.outputs[i] for i in self._losses]
        )

    @functools.cached_property
    def dataflow(self) -> tuple[Any, ...]:
        """`Program.dataflow`, together with which inputs and outputs are differentiated."""
        return self.program.dataflow(), self._trained, self._losses

    @functools.cached_property
    def sizes(self) -> list[Any]:
        """The shape and dtype of every value at any depth, and the length of every `scan`, which no shape need show."""
        eqns = list(jaxprs.equations(self._jaxpr))
        values = [*self.program.inputs, *(x for eqn in eqns for x in eqn.outvars)]
        types = [(getattr(x.aval, "shape", None), getattr(x.aval, "dtype", None)) for x in values]
        return [*types, *(flow.length for flow in map(jaxprs.control_flow, eqns) if isinstance(flow, jaxprs.Scan))]

    @property
    def has_checkpoints(self) -> bool:
        """Whether the function calls `jax.checkpoint` itself."""
        flows = map(jaxprs.control_flow, jaxprs.equations(self._jaxpr))
        return any(isinstance(flow, jaxprs.Call) and flow.kind == "checkpoint" for flow in flows)

    @property
    def closes_over_tracers(self) -> bool:
        """Whether the function uses values of an enclosing trace, so that it cannot be compiled alone."""
        return any(isinstance(x, jax.core.Tracer) for x in self._jaxpr.consts)

    def fixed_bytes(self) -> int:
        """Returns one device's share of the arguments, results and gradients. Call `shards.mark_splits` first."""
        inputs = self.program.inputs
        results = [self.program.outputs[i] for i in self._new_outputs()]
        return sum(map(shards.device_bytes, [*inputs, *results, *(inputs[i] for i in self._trained)]))

    def run(self, plan: Sequence[Segment] | None, inputs: Sequence[Any], workers: int = 1) -> list[Any]:
        """Returns the outputs, as `replay.run` does. A plan of None runs the function with its own checkpoints."""
        if plan is not None:
            return replay.run(self.program, plan, inputs, workers)
        original = programs.flatten(self._jaxpr, keep_checkpoints=True)
        return replay.run(original, [Segment(len(original.operations), 0, 0)], inputs)

    def trace_gradient(self, plan: Sequence[Segment] | None, shapes: Sequence[Any]) -> jax.stages.Traced:
        """Traces `jax.jit(jax.value_and_grad(f))`, where `f` is the function that follows a plan."""
        new_outputs = self._new_outputs()

        @jax.jit
        def fitted(inputs: list[Any]) -> dict[int, Any]:
            outputs = self.run(plan, inputs)
            return {number: outputs[number] for number in {*new_outputs, *self._losses}}

        def value_and_grad(*inputs: Any) -> Any:
            def loss(trained: list[Any]) -> tuple[list[Any], dict[int, Any]]:
                replaced = dict(zip(self._trained, trained, strict=True))
                outputs = fitted([replaced.get(number, x) for number, x in enumerate(inputs)])
                return [outputs[number] for number in self._losses], outputs

            losses, pullback, outputs = jax.vjp(loss, [inputs[number] for number in self._trained], has_aux=True)
            return outputs, pullback(list(map(jnp.ones_like, losses)))

        return jax.jit(value_and_grad).trace(*shapes)

    def _new_outputs(self) -> list[int]:
        """Returns the indices of the outputs, without state that only passes through, as NNX's transforms omit it."""
        inputs = set(self.program.inputs)
        return [
            number for number, x in enumerate(self.program.outputs) if number < self._result_count or x not in inputs
        ]


def _parameters(loss: LossSpec, frame: calls.Frame, arrays: Sequence[Any]) -> tuple[set[int], dict[int, str]]:
    """Returns the indices of the arrays that are trained, and the paths of the first argument's arrays."""
    shapes = [x if trees.is_array(x) else jnp.asarray(x) for x in arrays]
    args, _ = frame.unflatten(shapes)
    slots, _ = frame.unflatten([Slot(number) for number in range(len(arrays))])
    trained: set[int] = set()
    for rank, argument in enumerate(loss.argnums):
        if not -len(args) <= argument < len(args):
            raise ValueError(f"argnums names argument {argument}, but the call has {len(args)} positional arguments")
        numbers = [x.number for x in trees.flatten(slots[argument])[0] if isinstance(x, Slot)]
        wrt = loss.wrt if rank == 0 or calls.variables(args[argument]) else ...
        trained.update(numbers[index] for index in Trainable(args[argument], wrt).numbers)
    return trained, dict(enumerate(trees.arrays_by_path(args[0])))


def _differentiated_outputs(result: Any, has_aux: bool | None) -> list[int]:
    """Returns the indices of the result's leaves that get a cotangent: its floats, apart from those of `aux`."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError("with has_aux=True, the function must return a pair: (loss, aux)")
    if has_aux is None:
        has_aux = is_pair and getattr(result[0], "shape", None) == ()
    numbers = [number for number, x in enumerate(jax.tree.leaves(result[0] if has_aux else result)) if is_float(x)]
    if not numbers:
        raise TypeError("the function returns no floats to differentiate; fit_memory takes a loss function")
    return numbers
