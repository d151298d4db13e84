"""Running batches of any length through a program that is compiled for one."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats import shards, trees
from jaxaccel.pipeline.graph import Program
from jaxaccel.pipeline.report import output_error
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.calls import Frame, take_apart, variable_values
from jaxaccel.tracing.function import PackedFunction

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
        self._out_axes: dict[Frame, Any] = {}
        self.check(params, (program.args, dict(program.kwargs)))

    def __getstate__(self) -> dict[str, Any]:
        """A frame holds its hash, which another process would not share. So a copy checks its first call."""
        return vars(self) | {"_out_axes": {}}

    def __call__(self, params: Any, arguments: Arguments) -> Any:
        out_axes = self._checked_out_axes(params, arguments)
        if jax.export.is_symbolic_dim(self._rows(arguments)):
            return self._in_a_loop(params, arguments, out_axes)
        return self._in_pieces(params, arguments, out_axes, self._size)

    def through(self, compiled: Callable[..., Any], params: Any, arguments: Arguments) -> Any:
        """Returns the result of a call, from the function as it was compiled for one piece."""
        return self._in_pieces(params, arguments, self._checked_out_axes(params, arguments), self._size, run=compiled)

    def check(self, params: Any, example: Arguments) -> None:
        """Checks calls like this one, unless that was done. Of its arguments, shapes are enough."""
        if take_apart((params, *example[0]), example[1], self._statics)[1] not in self._out_axes:
            random = np.random.default_rng(0)
            example = self.piece(example) if jax.export.is_symbolic_dim(self._rows(example)) else example
            sizes = (size for x in jax.tree.leaves(example) for size in getattr(x, "shape", ()))
            if any(map(jax.export.is_symbolic_dim, sizes)):
                raise ValueError("batch_size must first be checked on fixed sizes; call this function once with values")
            self._checked_out_axes(params, jax.tree.map(lambda x: _with_values(x, random), example))

    def around(self, function: PackedFunction) -> "Batcher":
        """Returns one for another build of the same function, which needs no new check."""
        other = copy.copy(self)
        other._out_axes = self._out_axes
        other._function = function
        return other

    def _checked_out_axes(self, params: Any, arguments: Arguments) -> Any:
        """Other static values make another function, so each is checked when it is first seen."""
        arrays, frame = take_apart((params, *arguments[0]), arguments[1], self._statics)
        if frame not in self._out_axes:
            if self._rows(arguments) == 0 or any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays)):
                raise ValueError("batch_size must first be checked on these static values, with rows and outside jit")
            out_axes, random = self._find_out_axes(params, arguments), np.random.default_rng(0)
            # An example of zeros, or of one row, would hide what rows do to each other.
            rows = self._longer(params, arguments)
            varied = self._map(arguments, lambda x, axis: _sharded_like(_varied(x, axis, rows, random), x))
            with jax.default_matmul_precision("highest"):
                for sample in (arguments, varied):
                    self._check(params, sample, out_axes)
            self._out_axes[frame] = out_axes
        return self._out_axes[frame]

    def _longer(self, params: Any, arguments: Arguments) -> int:
        """Returns a batch length over that of a piece. On a mesh, a function may need one that the devices divide."""
        arrays = take_apart((params, *arguments[0]), arguments[1], self._statics)[0]
        is_on_a_mesh = not jax.sharding.get_abstract_mesh().empty or any(map(_sharding, jax.tree.leaves(arrays)))
        return 2 * self._size if is_on_a_mesh else self._size + 1

    def _in_pieces(
        self, params: Any, arguments: Arguments, out_axes: Any, step: int, rows: int | None = None, run: Any = None
    ) -> Any:
        """The result for the first `rows` rows, `step` of them at a time."""
        rows = self._rows(arguments) if rows is None else rows
        counts = [min(step, rows - start) for start in range(0, rows, step)] or [0]
        pieces = (self.piece(arguments, i * step, count) for i, count in enumerate(counts))
        results = [run(params, *piece[0], **piece[1]) if run else self._run(params, piece) for piece in pieces]

        def join(axis: int, *parts: Any) -> Any:
            if axis < 0 or counts == [self._size]:
                return parts[0]
            kept = [_head(part, axis, count) for part, count in zip(parts, counts, strict=True)]
            joined = _library(kept).concatenate(kept, axis)
            return _sharded_like(joined, parts[0]) if _sharding(parts[0]) else jax.device_put(joined)

        return jax.tree.map(join, out_axes, *results)

    def _in_a_loop(self, params: Any, arguments: Arguments, out_axes: Any) -> Any:
        """The result for a symbolic number of rows. Each piece has a fixed size, so it keeps its fusions."""
        rows = self._rows(arguments)

        def run(number: jax.Array) -> Any:
            places = jnp.minimum(number * self._size + jnp.arange(self._size), rows - 1)
            return self._run(params, self._map(arguments, lambda x, axis: jnp.take(x, places, axis, mode="clip")))

        def join(axis: int, stack: jax.Array) -> jax.Array:
            if axis < 0:
                return stack[0]
            joined = jax.lax.collapse(jnp.moveaxis(stack, 0, axis), axis, axis + 2)
            return jnp.take(joined, jnp.arange(rows), axis, mode="clip")

        return jax.tree.map(join, out_axes, jax.lax.map(run, jnp.arange((rows - 1) // self._size + 1)))

    def piece(self, arguments: Arguments, start: int = 0, count: int | None = None) -> Arguments:
        """These rows, padded to the batch size with copies of the last, which cannot bring a NaN of their own."""

        def cut(x: Any, axis: int) -> Any:
            if isinstance(x, jax.ShapeDtypeStruct):
                return _resized(x, axis, self._size)
            xp, rows = _library([x]), min(self._size, x.shape[axis]) if count is None else count
            if rows == 0:
                return _sharded_like(xp.zeros((*x.shape[:axis], self._size, *x.shape[axis + 1 :]), x.dtype), x)
            return _sharded_like(xp.take(_whole(x), start + np.minimum(np.arange(self._size), rows - 1), axis), x)

        return self._map(arguments, cut)

    def _run(self, params: Any, arguments: Arguments) -> Any:
        result, updates = self._function.pure(params, *arguments[0], **arguments[1])
        if self._function.donates:
            raise ValueError("batch_size is refused: the function donates an argument, and pieces cannot reuse that")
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
        lengths = [self._size, self._longer(params, example)]

        def with_rows(rows: int) -> Arguments:
            return self._map(example, lambda x, axis: _resized(x, axis, rows))

        def axis_of(one: Any, other: Any) -> int:
            moved = [(axis, a, b) for axis, (a, b) in enumerate(zip(one.shape, other.shape, strict=False)) if a != b]
            if one.ndim != other.ndim or [sizes for _, *sizes in moved] not in ([], [lengths]):
                raise ValueError(f"batch_size is refused: a result of shape {list(one.shape)} has no single batch axis")
            return moved[0][0] if moved else -1

        try:
            one, other = (self._trace(params, with_rows(rows)) for rows in lengths)
        except TypeError as error:
            raise ValueError(
                f"batch_size is refused: the function fails on a batch of another length: {error}"
            ) from error
        out_axes = jax.tree.map(axis_of, one.out_info[0], other.out_info[0])
        unbatched = [axis < 0 for axis in jax.tree.leaves(out_axes)] + [False] * len(jax.tree.leaves(one.out_info[1]))
        inputs = zip(jaxprs.needed_inputs(one.jaxpr, unbatched), one.jaxpr.in_avals, other.jaxpr.in_avals, strict=True)
        if any(needed and a.shape != b.shape for needed, a, b in inputs):
            raise ValueError(
                "batch_size is refused: a result has no batch axis but depends on the rows, as a mean does"
            )
        return out_axes

    def _trace(self, params: Any, arguments: Arguments) -> Any:
        return self._function.trace_pure(params, *arguments[0], **arguments[1])

    def _check(self, params: Any, arguments: Arguments, out_axes: Any) -> None:
        rows = self._rows(arguments)
        half = -(-min(rows, self._size) // 2)
        # The same rows in the same places, beside other rows: nothing at all may differ.
        few, more = (self._in_pieces(params, arguments, out_axes, n, n) for n in (half, min(rows, self._size)))
        leak = output_error(few, jax.tree.map(lambda axis, x: x if axis < 0 else _head(x, axis, half), out_axes, more))
        # Another batch length may change the order of sums, and with it how values round.
        drift = output_error(self._in_pieces(params, arguments, out_axes, half), self._run(params, arguments))
        is_rounding = drift <= 1e-4 or (drift < 2e-2 and _rounds_coarsely(self._trace(params, arguments).jaxpr))
        if leak > 1e-6 or not is_rounding:
            raise ValueError(
                f"batch_size is refused: splitting the batch changes the result by {max(leak, drift):.3g}, "
                "so its rows affect each other"
            )


def _head(x: Any, axis: int, rows: int) -> Any:
    return _whole(x)[(slice(None),) * axis + (slice(rows),)]


def _whole(x: Any) -> Any:
    """Returns an array of its `_library` that can be cut anywhere."""
    return shards.on_host(x) if _library([x]) is np else shards.unsharded(jnp.asarray(x))


def _sharding(x: Any, shape: Sequence[int] | None = None) -> jax.NamedSharding | None:
    """Returns an array's sharding if it is on a mesh, without the entries that do not divide the axes of `shape`."""
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.empty:
        return None
    pairs = zip(x.shape if shape is None else shape, sharding.spec, strict=False)
    entries = [None if size % shards.device_count(sharding.mesh, entry) else entry for size, entry in pairs]
    return sharding.update(spec=jax.P(*entries))


def _sharded_like(x: Any, like: Any) -> Any:
    """Returns rows that were made of those of `like`, sharded as those are."""
    sharding = _sharding(like, x.shape)
    if sharding is None:
        return x
    if isinstance(x, jax.core.Tracer) or not isinstance(sharding.mesh, jax.sharding.Mesh):
        return shards.with_sharding(x, sharding, automatic=False) if sharding.mesh.explicit_axes else x
    return jax.device_put(x, sharding)


def _resized(x: Any, axis: int, rows: int) -> jax.ShapeDtypeStruct:
    shape = (*x.shape[:axis], rows, *x.shape[axis + 1 :])
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(shape=shape, sharding=_sharding(x, shape) or x.sharding)
    return jax.ShapeDtypeStruct(shape, x.dtype, sharding=_sharding(x, shape))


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
    return _sharded_like((random.random(x.shape) if floats else random.integers(0, 2, x.shape)).astype(x.dtype), x)


def _varied(x: Any, axis: int, rows: int, random: np.random.Generator) -> Any:
    """Rows that differ from each other, with values near the example's so that they are still valid."""
    x = jnp.take(_whole(x), np.arange(rows) % x.shape[axis], axis)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    x = shards.on_host(x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        return (x * random.uniform(0.5, 1, x.shape) + (0 if x.any() else random.random(x.shape))).astype(x.dtype)
    values = np.unique(x)
    return random.choice(values if len(values) > 1 else np.array([0, 1, *values], x.dtype), x.shape)
