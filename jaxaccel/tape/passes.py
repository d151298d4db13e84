"""A function's forward and backward pass as pure functions of arrays: to trace, to compile and to run."""

import contextlib
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp

from jaxaccel.formats import trees
from jaxaccel.tape.storage import Storage, is_on_abstract_mesh
from jaxaccel.tracing import calls
from jaxaccel.tracing.meshes import MeshContext
from jaxaccel.tracing.trainable import Trainable, is_float

_ProgramName = Literal["forward", "backward", "both", "plain"]
"""One pass alone, both passes in one program, or the function as it stands."""


@dataclasses.dataclass(frozen=True)
class XlaCost:
    """XLA's own figures for one compiled program on one device. Each is None if the platform does not report it.

    Attributes:
      flops: the floating-point operations. XLA counts a loop's body once, and nothing for a custom call.
      bytes: the bytes that are read and written, counted in the same way.
      peak_bytes: the memory for the arguments, the results and the temporary buffers, without the results that reuse a
        donated argument.
      temporary_bytes: the memory for the temporary buffers alone.
    """

    flops: int | None
    bytes: int | None
    peak_bytes: int | None
    temporary_bytes: int | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Results:
    """What a call returns, and the state that it changes.

    Attributes:
      floats: the float arrays of the result, without those of `aux`.
      others: the other arrays of the result.
      changes: the NNX state that the call sets, as `calls.run_pure` returns it.
      unflatten: rebuilds the result from `floats` and `others`.
    """

    floats: list[Any]
    others: list[Any]
    changes: dict[int, Any]
    unflatten: Callable[[list[Any], list[Any]], Any] = dataclasses.field(metadata={"static": True})


class Passes:
    """A function and an example call, as pure functions of a flat list of arrays.

    It keeps the shapes of the example, and none of its values. Its arguments are those of `trace_tape`.

    Attributes:
      shapes: the shapes of the call's arrays. The other attributes hold indices into this list.
      parameters: the floats and packed weights of the arguments in `argnums`.
      donated: the arrays that the function may overwrite.
      paths: the path of each float and packed weight in the first argument and in those of `argnums`.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        statics: calls.Statics,
        argnums: Sequence[int],
        donated: Sequence[int],
        wrt: Any,
        has_aux: bool,
        context: MeshContext | None = None,
    ) -> None:
        self._run = functools.partial((context or MeshContext()).run_pure, fn)
        self._statics = statics
        self._has_aux = has_aux
        self._programs: dict[str, Any] = {}
        arrays, self._frame = self._take_apart(args, kwargs)
        self.shapes = jax.tree.map(_shape_of, arrays)
        # Copies, in which Python's numbers are arrays wherever they are traced.
        args, _ = self._frame.unflatten(self.shapes)
        number_of = {id(x): number for number, x in enumerate(self.shapes)}
        numbers = [[number_of[id(x)] for x in trees.flatten(arg)[0] if id(x) in number_of] for arg in args]
        self._differentiated_arguments = [(args[i], numbers[i]) for i in argnums]
        self._wrt = wrt
        self.parameters = {n for i in argnums for n in numbers[i] if _is_parameter(self.shapes[n])}
        self.donated = {number for i in donated for number in numbers[i]}
        named = [i for i in sorted({0, *argnums}) if any(trees.arrays_by_path(args[i]))]
        self.paths = {
            number: f"{i}/{path}" if len(named) > 1 else path
            for i in named
            for number, (path, x) in zip(numbers[i], trees.arrays_by_path(args[i]).items(), strict=True)
            if _is_parameter(x)
        }
        is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
        self._mesh = None if is_traced or jax.sharding.get_abstract_mesh().empty else jax.sharding.get_mesh()

    @functools.cached_property
    def differentiated(self) -> list[int]:
        """The indices in `shapes` of the arrays that get a gradient."""
        pairs = zip(self._differentiated_arguments, self._trainables, strict=True)
        return [numbers[n] for (_, numbers), trainable in pairs if trainable for n in trainable.numbers]

    @functools.cached_property
    def _trainables(self) -> list[Trainable | None]:
        """The trained part of each argument in `argnums`, or None for an argument without floats.

        `wrt` applies to the first, and to any other that holds NNX variables.
        """
        return [
            Trainable(x, self._wrt if i == 0 or calls.variables(x) else ...)
            if any(map(_is_float, trees.flatten(x)[0]))
            else None
            for i, (x, _) in enumerate(self._differentiated_arguments)
        ]

    def plain(self, arrays: list[Any]) -> list[Any]:
        """Runs the function as it stands. Returns the arrays of its result, then those of the NNX state it sets."""
        return [x for x in jax.tree.leaves(self._run(self._frame, *arrays)) if trees.is_array(x)]

    def forward(self, arrays: list[Any]) -> tuple[Results, Any]:
        """Runs the forward pass. Returns its results, and the pullback of their `floats`."""
        floats, pullback, results = self._vjp(arrays)
        return dataclasses.replace(results, floats=floats), pullback

    def vjp(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        """Implements `Tape.vjp`, on the user's own pytrees and modules."""
        results, pullback = self.forward(self.checked_arrays(args, kwargs))
        calls.set_variables((tuple(args), dict(kwargs)), results.changes)
        returned = results.unflatten(results.floats, results.others)
        result, *aux = returned if self._has_aux else (returned,)
        structure: Any = jax.tree.structure(result)
        has_cotangent = list(map(_is_float, jax.tree.leaves(result)))

        def tree_pullback(pullback: Any, cotangent: Any) -> tuple[Any, ...]:
            cotangents = list(itertools.compress(structure.flatten_up_to(cotangent), has_cotangent))
            flat_grads = iter(pullback(cotangents)[0])
            grads = []
            for trainable, (argument, _) in zip(self._trainables, self._differentiated_arguments, strict=True):
                if trainable:
                    grads.append(trainable.tree([next(flat_grads) for _ in trainable.numbers]))
                else:
                    grads.append(jax.tree.map(lambda _: None, argument, is_leaf=trees.is_array))
            return tuple(grads)

        return result, jax.tree_util.Partial(tree_pullback, pullback), *aux

    def checked_arrays(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """Returns the arrays of a call. Raises unless it has values, and the structure and types of the example."""
        arrays, frame = self._take_apart(args, kwargs)
        if frame != self._frame:
            raise ValueError("the arguments differ from those that were taped, in structure or in a static value")
        for x, like in zip(jax.tree.leaves(arrays), jax.tree.leaves(self.shapes), strict=True):
            if isinstance(x, jax.ShapeDtypeStruct):
                raise TypeError("running the function needs arrays with values, not only shapes")
            if (found := jax.typeof(x)).shape != like.shape or found.dtype != like.dtype:
                raise ValueError(f"an argument is {found}, but the tape is of {like.dtype}{list(like.shape)}")
        return arrays

    def xla_cost(self, program: _ProgramName) -> XlaCost:
        """Compiles one of the programs, and returns XLA's figures for it."""
        if is_on_abstract_mesh(self.shapes):
            raise ValueError("XLA cannot compile for an AbstractMesh; this figure needs a mesh of real devices")
        with jax.set_mesh(self._mesh) if self._mesh else contextlib.nullcontext():
            compiled = self._compile(program)
        costs = compiled.cost_analysis() or {}
        flops, moved = (int(costs[key]) if costs.get(key, -1) >= 0 else None for key in ("flops", "bytes accessed"))
        memory = compiled.memory_analysis()
        if memory is None:
            return XlaCost(flops, moved, None, None)
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        return XlaCost(flops, moved, held + memory.temp_size_in_bytes, memory.temp_size_in_bytes)

    def time_passes(self, arrays: list[Any], has_backward: bool, rounds: int) -> dict[str, float]:
        """Returns the median seconds of the jitted "forward" and "backward" passes, or else of "all" the function."""
        arrays = jax.tree.map(jnp.asarray, arrays)
        if not has_backward:
            seconds, _ = _median_seconds(functools.partial(jax.jit(self.plain), arrays), rounds)
            return {"all": seconds}
        forward_seconds, (results, pullback) = _median_seconds(functools.partial(jax.jit(self.forward), arrays), rounds)
        ones = list(map(jnp.ones_like, results.floats))
        backward_seconds, _ = _median_seconds(functools.partial(jax.jit(apply_pullback), pullback, ones), rounds)
        return {"forward": forward_seconds, "backward": backward_seconds}

    def _compile(self, program: _ProgramName) -> Any:
        if program != "backward":
            fn = {"forward": self.forward, "plain": self.plain, "both": self._both}[program]
            donated = () if program == "forward" else tuple(self.donated)
            jitted = jax.jit(lambda *arrays: fn(list(arrays)), donate_argnums=donated, keep_unused=True)
            self._programs[program] = jitted.lower(*self.shapes).compile()
            return self._programs[program]
        # The residuals come sharded as the forward program leaves them.
        results, pullback = (self._programs.get("forward") or self._compile("forward")).out_info
        return jax.jit(apply_pullback, keep_unused=True).lower(pullback, results.floats).compile()

    def _both(self, arrays: list[Any]) -> Any:
        results, pullback = self.forward(arrays)
        # Behind the barrier XLA cannot fold the cotangents away, as it could ones.
        return results, apply_pullback(pullback, jax.lax.optimization_barrier(list(map(jnp.ones_like, results.floats))))

    def _vjp(self, arrays: list[Any]) -> Any:
        def call(differentiated: list[Any]) -> tuple[list[Any], Results]:
            replaced = dict(zip(self.differentiated, differentiated, strict=True))
            result, changes = self._run(self._frame, *(replaced.get(i, x) for i, x in enumerate(arrays)))
            if self._has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("with has_aux=True, the function must return a pair: (loss, aux)")
            leaves, structure = jax.tree.flatten(result)
            floats = [i for i, x in enumerate(jax.tree.leaves(result[0] if self._has_aux else result)) if _is_float(x)]
            others = sorted({i for i, x in enumerate(leaves) if trees.is_array(x)}.difference(floats))
            static_leaves = [None if trees.is_array(x) else x for x in leaves]

            def unflatten(float_arrays: list[Any], other_arrays: list[Any]) -> Any:
                by_position = dict(zip(floats + others, float_arrays + other_arrays, strict=True))
                return jax.tree.unflatten(structure, [by_position.get(i, x) for i, x in enumerate(static_leaves)])

            return [leaves[i] for i in floats], Results([], [leaves[i] for i in others], changes, unflatten)

        return jax.vjp(call, [arrays[number] for number in self.differentiated], has_aux=True)

    def _take_apart(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], calls.Frame]:
        trees.check_acyclic(args)
        is_number = isinstance(args[0], int | float | complex) and not isinstance(args[0], bool)
        return calls.flatten_call([jnp.asarray(args[0]) if is_number else args[0], *args[1:]], kwargs, self._statics)


def apply_pullback(pullback: Any, cotangents: list[Any]) -> Any:
    """Runs the backward pass. The pullback is an argument, so its residuals are inputs of the traced program."""
    return pullback(cotangents)


def _median_seconds(run: Callable[[], Any], rounds: int) -> tuple[float, Any]:
    """Returns the median time of `rounds` calls after a warm-up call, and the result of that first call."""
    result = jax.block_until_ready(run())
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def _is_parameter(array: Any) -> bool:
    return trees.is_packed(array) or is_float(array)


def _is_float(leaf: Any) -> bool:
    return trees.is_array(leaf) and is_float(leaf)


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype of an array, with its sharding if it is on a mesh or on the host."""
    aval = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    keeps_sharding = isinstance(sharding, jax.NamedSharding) or (sharding is not None and Storage.of(x).on_host)
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding if keeps_sharding else None
    )
