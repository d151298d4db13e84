"""`Accelerated`: the function that `accelerate` returns."""

import copy
import dataclasses
from typing import Any

import jax

from jaxaccel.formats import trees
from jaxaccel.pipeline.batching import Batcher
from jaxaccel.pipeline.graph import Graph, Params
from jaxaccel.pipeline.report import Report
from jaxaccel.tracing import ahead, calls
from jaxaccel.tracing.function import PackedFunction


class Accelerated:
    """A jitted function of packed parameters, from `accelerate`. New shapes and static values trace it again.

    Attributes:
      graph: the graph that it was built from.
      report: each weight's format, size and error, and the error of the output.
    """

    def __init__(self, function: PackedFunction, batcher: Batcher | None, graph: Graph, report: Report) -> None:
        self._function = function
        self._batcher = batcher
        self.graph = graph
        self.report = report

    def __call__(self, params: Params, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the function.

        Args:
          params: the packed parameters.
          *args: the original function's other positional arguments.
          **kwargs: its keyword arguments.

        Returns:
          The original function's result, up to the error of packing.

        Raises:
          TypeError: if an argument holds a leaf that is neither an array nor hashable.
          ValueError: if the function adds or removes an attribute of a module. With a `batch_size`, also if the
            arguments have different batch lengths, or new static values make the rows affect each other.
        """
        return self._batcher(params, (args, kwargs)) if self._batcher else self._function(params, *args, **kwargs)

    def __repr__(self) -> str:
        return f"Accelerated({self.report.table().title})"

    def __copy__(self) -> "Accelerated":
        return Accelerated(self._function, self._batcher, self.graph, self.report)

    def __deepcopy__(self, memo: Any) -> "Accelerated":
        """Returns a shallow copy. Nothing in it ever changes, so copies can share the compiled programs."""
        return copy.copy(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Accelerated, (self._function, self._batcher, _without_data(self.graph), self.report)

    def trace(self, params: Params, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """Traces a call, as `jax.jit(...).trace` does.

        Args:
          params: the packed parameters.
          *args: the other positional arguments. An array may be a `jax.ShapeDtypeStruct`.
          **kwargs: the keyword arguments.

        Returns:
          The traced call. With a `batch_size`, its program is that of one chunk.
        """
        if self._batcher:
            traced = _trace_one_chunk(self._function, self._batcher, params, args, kwargs)
        else:
            traced = self._function.trace(params, *args, **kwargs)
        adapter = ahead.with_statics(self.graph.program.statics, (params, *args), kwargs)
        return ahead.Traced(traced, adapter) if adapter else traced  # type: ignore[return-value]

    def lower(self, params: Params, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Lowers a call, as `jax.jit(...).lower` does.

        Args:
          params: the packed parameters.
          *args: the other positional arguments. An array may be a `jax.ShapeDtypeStruct`.
          **kwargs: the keyword arguments.

        Returns:
          The lowered call. Once compiled, it can be called with or without the static arguments.
        """
        return self.trace(params, *args, **kwargs).lower()

    def eval_shape(self, params: Params, /, *args: Any, **kwargs: Any) -> Any:
        """Finds the shapes and dtypes of a call's result, as `jax.eval_shape` does.

        Args:
          params: the packed parameters.
          *args: the other positional arguments. An array may be a `jax.ShapeDtypeStruct`.
          **kwargs: the keyword arguments.

        Returns:
          The result, with a `jax.ShapeDtypeStruct` for each array.
        """
        prepare_for_tracing(self, params, args, kwargs)
        arrays, frame = calls.flatten_call((params, *args), kwargs, self.graph.program.statics)
        return jax.eval_shape(lambda arrays: calls.run_pure(self, frame, *arrays)[0], arrays)


def prepare_for_tracing(fast: Accelerated, params: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Checks that `batch_size` is safe for these arguments. The check runs the function, so it must precede `jit`."""
    if fast._batcher:
        fast._batcher.check(params, (args, kwargs))


def _trace_one_chunk(function: PackedFunction, batcher: Batcher, params: Any, args: Any, kwargs: Any) -> Any:
    """Traces the function for one chunk, wrapped so that the compiled program still takes whole batches."""

    def adapter(compiled: Any, params: Any, /, *args: Any, **kwargs: Any) -> Any:
        return batcher.run_compiled(compiled, params, (args, kwargs))

    args, kwargs = batcher.chunk((args, kwargs))
    return ahead.Rearranged(function.trace(params, *args, **kwargs), adapter)


def _without_data(graph: Graph) -> Graph:
    """Drops the equations, which cannot be pickled, and the user's data, which may be large, private or donated."""

    def shape_of(leaf: Any) -> Any:
        if not trees.is_array(leaf) or not (leaf.shape or isinstance(leaf, jax.ShapeDtypeStruct)):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, weak_type=getattr(leaf, "weak_type", False))

    args, kwargs = jax.tree.map(shape_of, (graph.program.args, dict(graph.program.kwargs)))
    program = dataclasses.replace(graph.program, args=args, kwargs=kwargs, work=())
    return graph.replace(program=program, calibration=None)
