"""Running batches of any length through a program that is compiled for one."""

import copy
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats import trees
from jaxaccel.pipeline import batch_arrays
from jaxaccel.pipeline.graph import Program
from jaxaccel.pipeline.report import output_error
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.calls import Frame, flatten_call, variable_values
from jaxaccel.tracing.function import PackedFunction

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Batcher:
    """Cuts the arguments after the parameters into chunks of `size` rows, runs each, and joins the results.

    That is only right if rows do not affect each other, which is tested once for each set of static arguments.

    Args:
      function: the function to run on each chunk.
      program: its example, on which the first test runs.
      params: its parameters.
      size: the rows of a chunk.
      axes: the batch axis of every argument, or an axis or None for each positional one. None means 0.

    Raises:
      ValueError: if cutting the example changes the function's result.
    """

    def __init__(
        self,
        function: PackedFunction,
        program: Program,
        params: Any,
        size: int,
        axes: int | tuple[int | None, ...] | None,
    ) -> None:
        self._function = function
        self._statics = program.statics
        self._size = size
        self._axes = 0 if axes is None else axes
        self._out_axes: dict[Frame, Any] = {}
        self.check(params, (program.args, dict(program.kwargs)))

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the finished tests, whose keys cache a hash that another process would not share."""
        return vars(self) | {"_out_axes": {}}

    def __call__(self, params: Any, arguments: Arguments) -> Any:
        """Returns the function's result for a batch of any length."""
        out_axes = self._checked_out_axes(params, arguments)
        if jax.export.is_symbolic_dim(self._rows(arguments)):
            return self._run_symbolic(params, arguments, out_axes)
        return self._run_chunks(params, arguments, out_axes, self._size)

    def run_compiled(self, compiled: Callable[..., Any], params: Any, arguments: Arguments) -> Any:
        """Returns the result for a batch of any length, from the function as it was compiled for one chunk."""
        out_axes = self._checked_out_axes(params, arguments)
        return self._run_chunks(params, arguments, out_axes, self._size, compiled=compiled)

    def check(self, params: Any, example: Arguments) -> None:
        """Tests that calls like this one can be cut, unless that was done. The example may hold only shapes."""
        _, frame = self._take_apart(params, example)
        if frame in self._out_axes:
            return
        if jax.export.is_symbolic_dim(self._rows(example)):
            example = self.chunk(example)
        sizes = (size for x in jax.tree.leaves(example) for size in getattr(x, "shape", ()))
        if any(map(jax.export.is_symbolic_dim, sizes)):
            raise ValueError("batch_size must first be checked on fixed sizes; call this function once with values")
        random = np.random.default_rng(0)
        self._checked_out_axes(params, jax.tree.map(lambda x: batch_arrays.with_values(x, random), example))

    def with_function(self, function: PackedFunction) -> "Batcher":
        """Returns a batcher for another build of the same function. It shares the finished tests."""
        other = copy.copy(self)
        other._out_axes = self._out_axes
        other._function = function
        return other

    def chunk(self, arguments: Arguments, start: int = 0, count: int | None = None) -> Arguments:
        """Returns `count` rows from `start`, padded to a full chunk. Copies of the last row pad it, to avoid NaNs."""

        def cut(x: Any, axis: int) -> Any:
            if isinstance(x, jax.ShapeDtypeStruct):
                return batch_arrays.resized(x, axis, self._size)
            xp = batch_arrays.array_module([x])
            rows = min(self._size, x.shape[axis]) if count is None else count
            if rows == 0:
                padded = xp.zeros((*x.shape[:axis], self._size, *x.shape[axis + 1 :]), x.dtype)
            else:
                padded = xp.take(batch_arrays.gathered(x), start + np.minimum(np.arange(self._size), rows - 1), axis)
            return batch_arrays.sharded_like(padded, x)

        return self._map(arguments, cut)

    def _take_apart(self, params: Any, arguments: Arguments) -> tuple[list[Any], Frame]:
        args, kwargs = arguments
        return flatten_call((params, *args), kwargs, self._statics)

    def _checked_out_axes(self, params: Any, arguments: Arguments) -> Any:
        """Returns the batch axes of the result. New static values make a new function, which is tested first."""
        arrays, frame = self._take_apart(params, arguments)
        if frame in self._out_axes:
            return self._out_axes[frame]
        if self._rows(arguments) == 0 or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays)):
            raise ValueError("batch_size must first be checked on these static values, with rows and outside jit")
        out_axes = self._find_out_axes(params, arguments)
        rows = self._longer_batch(params, arguments)
        random = np.random.default_rng(0)

        def perturb(x: Any, axis: int) -> Any:
            return batch_arrays.sharded_like(batch_arrays.perturbed(x, axis, rows, random), x)

        # An example of zeros, or of one row, would hide what rows do to each other.
        perturbed = self._map(arguments, perturb)
        with jax.default_matmul_precision("highest"):
            self._check_rows_are_independent(params, arguments, out_axes)
            self._check_rows_are_independent(params, perturbed, out_axes)
        self._out_axes[frame] = out_axes
        return out_axes

    def _longer_batch(self, params: Any, arguments: Arguments) -> int:
        """Returns a batch length over that of a chunk. On a mesh, a function may need one that the devices divide."""
        arrays, _ = self._take_apart(params, arguments)
        has_mesh = not jax.sharding.get_abstract_mesh().empty
        is_on_a_mesh = has_mesh or any(map(batch_arrays.mesh_sharding, jax.tree.leaves(arrays)))
        return 2 * self._size if is_on_a_mesh else self._size + 1

    def _run_chunks(
        self, params: Any, arguments: Arguments, out_axes: Any, step: int, rows: int | None = None, compiled: Any = None
    ) -> Any:
        """Returns the result for the first `rows` rows, or for all, running `step` of them at a time."""
        rows = self._rows(arguments) if rows is None else rows
        counts = [min(step, rows - start) for start in range(0, rows, step)] or [0]
        results = []
        for number, count in enumerate(counts):
            args, kwargs = self.chunk(arguments, number * step, count)
            results.append(compiled(params, *args, **kwargs) if compiled else self._run(params, (args, kwargs)))

        def join(axis: int, *chunks: Any) -> Any:
            if axis < 0 or counts == [self._size]:
                return chunks[0]
            unpadded = [batch_arrays.first_rows(x, axis, count) for x, count in zip(chunks, counts, strict=True)]
            joined = batch_arrays.array_module(unpadded).concatenate(unpadded, axis)
            if batch_arrays.mesh_sharding(chunks[0]):
                return batch_arrays.sharded_like(joined, chunks[0])
            return jax.device_put(joined)

        return jax.tree.map(join, out_axes, *results)

    def _run_symbolic(self, params: Any, arguments: Arguments, out_axes: Any) -> Any:
        """Returns the result for a symbolic number of rows. Each chunk has a fixed size, so it keeps its fusions."""
        rows = self._rows(arguments)

        def run(number: jax.Array) -> Any:
            indices = jnp.minimum(number * self._size + jnp.arange(self._size), rows - 1)
            return self._run(params, self._map(arguments, lambda x, axis: jnp.take(x, indices, axis, mode="clip")))

        def join(axis: int, stack: jax.Array) -> jax.Array:
            if axis < 0:
                return stack[0]
            joined = jax.lax.collapse(jnp.moveaxis(stack, 0, axis), axis, axis + 2)
            return jnp.take(joined, jnp.arange(rows), axis, mode="clip")

        return jax.tree.map(join, out_axes, jax.lax.map(run, jnp.arange((rows - 1) // self._size + 1)))

    def _run(self, params: Any, arguments: Arguments) -> Any:
        """Calls the function once, and refuses the side effects that would be repeated for each chunk."""
        args, kwargs = arguments
        result, updates = self._function.pure(params, *args, **kwargs)
        if self._function.donates:
            raise ValueError("batch_size is refused: the function donates an argument, and chunks cannot reuse that")
        if updates:
            before = variable_values(((params, *args), kwargs))
            if any(output_error(value, before[number]) for number, value in updates.items()):
                raise ValueError("batch_size is refused: the function changes a module's state, once for each chunk")
        return result

    def _map(self, arguments: Arguments, change: Callable[[Any, int], Any]) -> Arguments:
        """Applies `change(array, axis)` to each array that has a batch axis."""
        args, kwargs = arguments
        axes = self._axes if isinstance(self._axes, tuple) else (self._axes,) * len(args)
        if len(axes) != len(args):
            raise ValueError(f"batch_axes has {len(axes)} entries, but {len(args)} arguments follow the parameters")

        def apply(tree: Any, axis: int | None, is_static: bool) -> Any:
            def leaf(x: Any) -> Any:
                if axis is None or not trees.is_array(x) or x.ndim == 0:
                    return x
                if not -x.ndim <= axis < x.ndim:
                    raise ValueError(f"batch_axes: an argument of shape {list(x.shape)} has no axis {axis}")
                return change(x, axis % x.ndim)

            if is_static:
                return tree
            return jax.tree.map(leaf, tree, is_leaf=lambda x: trees.is_variable(x) or trees.is_array(x))

        numbered = enumerate(zip(args, axes, strict=True), start=1)  # The parameters are argument 0.
        new_args = tuple(apply(x, axis, number in self._statics.numbers) for number, (x, axis) in numbered)
        keyword_axis = None if isinstance(self._axes, tuple) else self._axes
        new_kwargs = {name: apply(x, keyword_axis, name in self._statics.names) for name, x in kwargs.items()}
        return new_args, new_kwargs

    def _rows(self, arguments: Arguments) -> int:
        """Returns the batch length, on which all arguments must agree."""
        sizes: set[int] = set()
        self._map(arguments, lambda x, axis: sizes.add(x.shape[axis]))
        if len(sizes) != 1:
            raise ValueError(f"the arguments must have one batch length, and have {sorted(sizes)}; see batch_axes")
        return sizes.pop()

    def _find_out_axes(self, params: Any, example: Arguments) -> Any:
        """Returns the batch axis of each leaf of the result, or -1 for none, by tracing two batch lengths."""
        lengths = self._size, self._longer_batch(params, example)

        def trace(rows: int) -> Any:
            return self._trace(params, self._map(example, lambda x, axis: batch_arrays.resized(x, axis, rows)))

        def axis_of(one: Any, other: Any) -> int:
            sizes = list(zip(one.shape, other.shape, strict=False))
            changed = [(a, b) for a, b in sizes if a != b]
            if one.ndim != other.ndim or changed not in ([], [lengths]):
                raise ValueError(f"batch_size is refused: a result of shape {list(one.shape)} has no single batch axis")
            return sizes.index(lengths) if changed else -1

        try:
            short, long = map(trace, lengths)
        except TypeError as error:
            raise ValueError(
                f"batch_size is refused: the function fails on a batch of another length: {error}"
            ) from error
        result, updates = short.out_info
        out_axes = jax.tree.map(axis_of, result, long.out_info[0])
        is_unbatched = [axis < 0 for axis in jax.tree.leaves(out_axes)] + [False for _ in jax.tree.leaves(updates)]
        feeds_unbatched = jaxprs.needed_inputs(short.jaxpr, is_unbatched)
        inputs = zip(feeds_unbatched, short.jaxpr.in_avals, long.jaxpr.in_avals, strict=True)
        if any(feeds and a.shape != b.shape for feeds, a, b in inputs):
            raise ValueError(
                "batch_size is refused: a result has no batch axis but depends on the rows, as a mean does"
            )
        return out_axes

    def _trace(self, params: Any, arguments: Arguments) -> Any:
        args, kwargs = arguments
        return self._function.trace_pure(params, *args, **kwargs)

    def _check_rows_are_independent(self, params: Any, arguments: Arguments, out_axes: Any) -> None:
        rows = min(self._rows(arguments), self._size)
        half = (rows + 1) // 2

        def first_half(axis: int, x: Any) -> Any:
            return x if axis < 0 else batch_arrays.first_rows(x, axis, half)

        # The same rows in the same positions, beside other rows: nothing at all may differ.
        alone = self._run_chunks(params, arguments, out_axes, step=half, rows=half)
        with_others = self._run_chunks(params, arguments, out_axes, step=rows, rows=rows)
        leak = output_error(alone, jax.tree.map(first_half, out_axes, with_others))
        # Another batch length may change the order of sums, and with it how values round.
        drift = output_error(self._run_chunks(params, arguments, out_axes, step=half), self._run(params, arguments))
        is_rounding = drift <= 1e-4 or (drift < 2e-2 and _rounds_coarsely(self._trace(params, arguments).jaxpr))
        if leak > 1e-6 or not is_rounding:
            raise ValueError(
                f"batch_size is refused: splitting the batch changes the result by {max(leak, drift):.3g}, "
                "so its rows affect each other"
            )


def _rounds_coarsely(jaxpr: Any) -> bool:
    """Whether anything is computed in 16-bit floats, or from activations in int8."""
    return any(
        eqn.params.get("mode") == "int8"
        or any(getattr(var.aval, "dtype", None) in (jnp.bfloat16, jnp.float16) for var in eqn.outvars)
        for eqn in jaxprs.equations(jaxpr)
    )
