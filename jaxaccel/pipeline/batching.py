"""Running batches of any length through a program that is compiled for one."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats import trees
from jaxaccel.pipeline.graph import Program
from jaxaccel.pipeline.report import output_error
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.calls import PackedFunction, variable_values

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Batcher:
    """Cuts the arguments after the parameters into pieces of `size` rows, and joins the results.

    Raises:
      ValueError: if the function's result changes when the example is cut, as it does when rows affect each other.
    """

    def __init__(
        self,
        function: PackedFunction,
        program: Program,
        params: Any,
        size: int,
        axes: int | tuple[int | None, ...] | None,
    ) -> None:
        self._function, self._statics, self._size, self._axes = (
            function,
            program.statics,
            size,
            0 if axes is None else axes,
        )
        random = np.random.default_rng(0)
        example = jax.tree.map(lambda x: _with_values(x, random), (program.args, dict(program.kwargs)))
        if self._rows(example) == 0:
            raise ValueError("batch_size needs an example with at least one row")
        self._out_axes = self._find_out_axes(params, example)
        # An example of zeros, or of one row, would hide what rows do to each other.
        varied = self._map(example, lambda x, axis: _varied(np.asarray(x), axis, max(min(size, 8), 3), random))
        with jax.default_matmul_precision("highest"):
            for arguments in (example, varied):
                self._check(params, arguments)

    def __call__(self, params: Any, arguments: Arguments, step: int | None = None) -> Any:
        """The result for all the rows, `step` of them at a time."""
        rows, step = self._rows(arguments), step or self._size
        counts = [min(step, rows - start) for start in range(0, rows, step)] or [0]
        results = [self._run(params, self.piece(arguments, i * step, count)) for i, count in enumerate(counts)]

        def join(axis: int, *parts: Any) -> Any:
            if axis < 0 or counts == [self._size]:
                return parts[0]
            xp = _library(parts)
            kept = [
                xp.asarray(part)[(slice(None),) * axis + (slice(count),)]
                for part, count in zip(parts, counts, strict=True)
            ]
            return jax.device_put(xp.concatenate(kept, axis))

        if len({jax.tree.structure(tree) for tree in (results[0], self._out_axes)}) > 1:
            raise ValueError("with batch_size, the result must have the structure that it had for the example")
        return jax.tree.map(join, self._out_axes, *results)

    def piece(self, arguments: Arguments, start: int = 0, count: int | None = None) -> Arguments:
        """These rows, padded to the batch size with copies of the last, which cannot bring a NaN of their own."""

        def cut(x: Any, axis: int) -> Any:
            xp, rows = _library([x]), min(self._size, x.shape[axis]) if count is None else count
            if rows == 0:
                return xp.zeros((*x.shape[:axis], self._size, *x.shape[axis + 1 :]), x.dtype)
            return xp.take(xp.asarray(x), start + np.minimum(np.arange(self._size), rows - 1), axis)

        return self._map(arguments, cut)

    def _run(self, params: Any, arguments: Arguments) -> Any:
        result, updates = self._function.pure(params, *arguments[0], **arguments[1])
        if updates:
            before = variable_values(((params, *arguments[0]), arguments[1]))
            if any(output_error(value, before[number]) for number, value in updates.items()):
                raise ValueError("batch_size is refused: the function changes a module's state, once for each piece")
        return result

    def _map(self, arguments: Arguments, change: Callable[[Any, int], Any]) -> Arguments:
        """Applies `change(array, axis)` to each array that has a batch axis."""
        args, kwargs = arguments
        each = self._axes if isinstance(self._axes, tuple) else (self._axes,) * len(args)
        if len(each) != len(args):
            raise ValueError(f"batch_axes has {len(each)} entries, but {len(args)} arguments follow the parameters")

        def apply(tree: Any, axis: int | None, is_static: bool) -> Any:
            def leaf(x: Any) -> Any:
                if axis is None or not trees.is_array(x) or x.ndim == 0:
                    return x
                if not -x.ndim <= axis < x.ndim:
                    raise ValueError(f"batch_axes: an argument of shape {list(x.shape)} has no axis {axis}")
                return change(x, axis % x.ndim)

            return (
                tree
                if is_static
                else jax.tree.map(leaf, tree, is_leaf=lambda x: trees.is_variable(x) or trees.is_array(x))
            )

        keyword_axis = None if isinstance(self._axes, tuple) else self._axes
        return (
            tuple(
                apply(x, axis, i + 1 in self._statics.numbers)
                for i, (x, axis) in enumerate(zip(args, each, strict=True))
            ),
            {name: apply(x, keyword_axis, name in self._statics.names) for name, x in kwargs.items()},
        )

    def _rows(self, arguments: Arguments) -> int:
        sizes: set[int] = set()
        self._map(arguments, lambda x, axis: sizes.add(x.shape[axis]))
        if len(sizes) != 1:
            raise ValueError(f"the arguments must have one batch length, and have {sorted(sizes)}; see batch_axes")
        return sizes.pop()

    def _find_out_axes(self, params: Any, example: Arguments) -> Any:
        """For each leaf of the result, the axis that follows the batch's length, or -1."""

        def shapes(rows: int) -> Any:
            args, kwargs = self._map(
                example, lambda x, axis: jax.ShapeDtypeStruct((*x.shape[:axis], rows, *x.shape[axis + 1 :]), x.dtype)
            )
            return self._function.trace(params, *args, **kwargs).out_info[0]

        def axis_of(one: Any, other: Any) -> int:
            moved = [(axis, a, b) for axis, (a, b) in enumerate(zip(one.shape, other.shape, strict=False)) if a != b]
            if one.ndim != other.ndim or [sizes for _, *sizes in moved] not in ([], [[self._size, self._size + 1]]):
                raise ValueError(f"batch_size is refused: a result of shape {list(one.shape)} has no single batch axis")
            return moved[0][0] if moved else -1

        try:
            results = shapes(self._size), shapes(self._size + 1)
        except TypeError as error:
            raise ValueError(
                f"batch_size is refused: the function fails on a batch of another length: {error}"
            ) from error
        return jax.tree.map(axis_of, *results)

    def _check(self, params: Any, arguments: Arguments) -> None:
        whole = self._run(params, arguments)
        error = output_error(self(params, arguments, step=min(self._size, -(-self._rows(arguments) // 2))), whole)
        # Another batch length may change the order of sums, and with it how values round.
        if error > 1e-4 and not (
            error < 2e-2 and _rounds_coarsely(self._function.trace(params, *arguments[0], **arguments[1]).jaxpr)
        ):
            raise ValueError(
                f"batch_size is refused: splitting the batch changes the result by {error:.3g}, "
                "so its rows affect each other, as they do in a mean over the batch"
            )


def _rounds_coarsely(jaxpr: Any) -> bool:
    """Whether anything is computed in 16-bit floats, or from activations in int8."""
    return any(
        eqn.params.get("mode") == "int8"
        or any(getattr(var.aval, "dtype", None) in (jnp.bfloat16, jnp.float16) for var in eqn.outvars)
        for eqn in jaxprs.equations(jaxpr)
    )


def _library(arrays: Sequence[Any]) -> Any:
    """NumPy where the arrays are in host memory anyway, since JAX would compile its steps for each new length."""
    in_host = all(not isinstance(x, jax.core.Tracer) and isinstance(x.dtype, np.dtype) for x in arrays)
    return np if in_host and jax.default_backend() == "cpu" else jnp


def _with_values(x: Any, random: np.random.Generator) -> Any:
    if not isinstance(x, jax.ShapeDtypeStruct):
        return x
    floats = jnp.issubdtype(x.dtype, jnp.floating)
    return (random.random(x.shape) if floats else random.integers(0, 2, x.shape)).astype(x.dtype)


def _varied(x: np.ndarray, axis: int, rows: int, random: np.random.Generator) -> np.ndarray:
    """Rows that differ from each other, with values near the example's so that they are still valid."""
    x = np.take(x, np.arange(rows) % x.shape[axis], axis)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return (x * random.uniform(0.5, 1, x.shape) + (0 if x.any() else random.random(x.shape))).astype(x.dtype)
    values = np.unique(x)
    return random.choice(values if len(values) > 1 else np.array([0, 1, *values], x.dtype), x.shape)
