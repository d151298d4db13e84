"""A function's forward and backward pass as pure functions of arrays: to trace, to compile and to run."""

import contextlib
import dataclasses
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.formats import trees
from jaxaccel.tape.memory import Storage, is_on_abstract_mesh
from jaxaccel.tracing import calls
from jaxaccel.tracing.meshes import MeshContext
from jaxaccel.tracing.trainable import Trainable, is_float


@dataclasses.dataclass(frozen=True)
class XlaCost:
    """XLA's figures for one compiled program, on one device. It counts a loop's body once, and no custom call.

    Attributes:
      peak_bytes: arguments, results and temporary buffers, less the results that reuse a donated argument.
    """

    flops: int | None
    bytes: int | None
    peak_bytes: int | None
    temporary_bytes: int | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Results:
    """What a call returns and sets.

    Attributes:
      floats: those of the result, without `aux`.
      others: the other arrays of the result.
      changes: the NNX state that it sets, as from `calls.run_pure`.
      unflatten: returns the result, from `floats` and `others`.
    """

    floats: list[Any]
    others: list[Any]
    changes: dict[int, Any]
    unflatten: Callable[[list[Any], list[Any]], Any] = dataclasses.field(metadata={"static": True})


class Passes:
    """It keeps the shapes of the example, and none of its values.

    Attributes:
      shapes: the arrays of the call.
      parameters: the numbers of the floats and packed weights in `argnums`.
      paths: by their numbers, the paths of the parameters: the floats of the first and the differentiated arguments.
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
        leaves = [trees.flatten(x)[0] for x in args]
        number_of = {id(x): number for number, x in enumerate(self.shapes)}
        numbers = [[number_of[id(x)] for x in own if id(x) in number_of] for own in leaves]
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
        self._mesh = (
            None
            if jax.sharding.get_abstract_mesh().empty or any(isinstance(x, jax.core.Tracer) for x in arrays)
            else jax.sharding.get_mesh()
        )

    @functools.cached_property
    def differentiated(self) -> list[int]:
        """The numbers of the arrays that get a gradient."""
        pairs = zip(self._differentiated_arguments, self._trainables, strict=True)
        return [numbers[n] for (_, numbers), trainable in pairs if trainable for n in trainable.numbers]

    @functools.cached_property
    def _trainables(self) -> list[Trainable | None]:
        """One for each of `argnums` that holds floats. `wrt` is for the first, and for any other with NNX variables."""
        return [
            Trainable(x, self._wrt if i == 0 or calls.variables(x) else ...)
            if any(map(_is_float, trees.flatten(x)[0]))
            else None
            for i, (x, _) in enumerate(self._differentiated_arguments)
        ]

    def plain(self, arrays: list[Any]) -> list[Any]:
        """The arrays of the result, then those of the NNX state that the call sets."""
        return [x for x in jax.tree.leaves(self._run(self._frame, *arrays)) if trees.is_array(x)]

    def forward(self, arrays: list[Any]) -> tuple[Results, Any]:
        """Returns the results, and the pullback of their `floats`."""
        floats, pullback, results = self._vjp(arrays)
        return dataclasses.replace(results, floats=floats), pullback

    def vjp(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
        results, pullback = self.forward(self.checked(args, kwargs))
        calls.set_variables((tuple(args), dict(kwargs)), results.changes)
        whole = results.unflatten(results.floats, results.others)
        result, *aux = whole if self._has_aux else (whole,)
        structure: Any = jax.tree.structure(result)
        has_cotangent = list(map(_is_float, jax.tree.leaves(result)))

        def pull(pullback: Any, cotangent: Any) -> tuple[Any, ...]:
            given = list(itertools.compress(structure.flatten_up_to(cotangent), has_cotangent))
            grads = iter(pullback(given)[0])
            return tuple(
                t.tree([next(grads) for _ in t.numbers])
                if t
                else jax.tree.map(lambda _: None, x, is_leaf=trees.is_array)
                for t, (x, _) in zip(self._trainables, self._differentiated_arguments, strict=True)
            )

        return result, jax.tree_util.Partial(pull, pullback), *aux

    def checked(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arrays of a call, which must be like the example."""
        arrays, frame = self._take_apart(args, kwargs)
        if frame != self._frame:
            raise ValueError("the arguments differ from those that were taped, in structure or in a static value")
        for x, like in zip(jax.tree.leaves(arrays), jax.tree.leaves(self.shapes), strict=True):
            if isinstance(x, jax.ShapeDtypeStruct):
                raise TypeError("running the function needs arrays with values, not only shapes")
            if (found := jax.typeof(x)).shape != like.shape or found.dtype != like.dtype:
                raise ValueError(f"an argument is {found}, but the tape is of {like.dtype}{list(like.shape)}")
        return arrays

    def compiled(self, phase: str) -> XlaCost:
        """For "forward", "backward", "both" in one program, or "plain" for the function as it stands."""
        if is_on_abstract_mesh(self.shapes):
            raise ValueError("XLA cannot compile for an AbstractMesh; this figure needs a mesh of real devices")
        with jax.set_mesh(self._mesh) if self._mesh else contextlib.nullcontext():
            program = self._compile(phase)
        costs, memory = program.cost_analysis() or {}, program.memory_analysis()
        flops, moved = (int(costs[key]) if costs.get(key, -1) >= 0 else None for key in ("flops", "bytes accessed"))
        if memory is None:
            return XlaCost(flops, moved, None, None)
        held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        return XlaCost(flops, moved, held + memory.temp_size_in_bytes, memory.temp_size_in_bytes)

    def seconds(self, arrays: list[Any], has_backward: bool, rounds: int) -> dict[str, float]:
        def median(run: Callable[[], Any]) -> tuple[float, Any]:
            result, times = jax.block_until_ready(run()), []
            for _ in range(rounds):
                start = time.perf_counter()
                jax.block_until_ready(run())
                times.append(time.perf_counter() - start)
            return statistics.median(times), result

        arrays = jax.tree.map(jnp.asarray, arrays)
        if not has_backward:
            return {"all": median(functools.partial(jax.jit(self.plain), arrays))[0]}
        forward, (results, pullback) = median(functools.partial(jax.jit(self.forward), arrays))
        ones = list(map(jnp.ones_like, results.floats))
        return {"forward": forward, "backward": median(functools.partial(jax.jit(backward), pullback, ones))[0]}

    def _compile(self, phase: str) -> Any:
        if phase != "backward":
            fn = {"forward": self.forward, "plain": self.plain, "both": self._both}[phase]
            donated = () if phase == "forward" else tuple(self.donated)
            jitted = jax.jit(lambda *arrays: fn(list(arrays)), donate_argnums=donated, keep_unused=True)
            self._programs[phase] = jitted.lower(*self.shapes).compile()
            return self._programs[phase]
        # The residuals come sharded as the forward program leaves them.
        results, pullback = (self._programs.get("forward") or self._compile("forward")).out_info
        return jax.jit(backward, keep_unused=True).lower(pullback, results.floats).compile()

    def _both(self, arrays: list[Any]) -> Any:
        results, pullback = self.forward(arrays)
        # Behind the barrier XLA cannot fold the cotangents away, as it could ones.
        return results, backward(pullback, jax.lax.optimization_barrier(list(map(jnp.ones_like, results.floats))))

    def _vjp(self, arrays: list[Any]) -> Any:
        def call(differentiated: list[Any]) -> tuple[list[Any], Results]:
            given = dict(zip(self.differentiated, differentiated, strict=True))
            result, changes = self._run(self._frame, *(given.get(i, x) for i, x in enumerate(arrays)))
            if self._has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("with has_aux=True, the function must return a pair: (loss, aux)")
            leaves, structure = jax.tree.flatten(result)
            floats = [i for i, x in enumerate(jax.tree.leaves(result[0] if self._has_aux else result)) if _is_float(x)]
            others = sorted({i for i, x in enumerate(leaves) if trees.is_array(x)}.difference(floats))
            fixed = [None if trees.is_array(x) else x for x in leaves]

            def unflatten(first: list[Any], second: list[Any]) -> Any:
                found = dict(zip(floats + others, first + second, strict=True))
                return jax.tree.unflatten(structure, [found.get(i, x) for i, x in enumerate(fixed)])

            return [leaves[i] for i in floats], Results([], [leaves[i] for i in others], changes, unflatten)

        return jax.vjp(call, [arrays[number] for number in self.differentiated], has_aux=True)

    def _take_apart(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], calls.Frame]:
        trees.check_acyclic(args)
        is_number = isinstance(args[0], int | float | complex) and not isinstance(args[0], bool)
        return calls.take_apart([jnp.asarray(args[0]) if is_number else args[0], *args[1:]], kwargs, self._statics)


def backward(pullback: Any, cotangents: list[Any]) -> Any:
    return pullback(cotangents)


def _is_parameter(array: Any) -> bool:
    return trees.is_packed(array) or is_float(array)


def _is_float(leaf: Any) -> bool:
    return trees.is_array(leaf) and is_float(leaf)


def _shape_of(x: Any) -> jax.ShapeDtypeStruct:
    aval = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    matters = isinstance(sharding, jax.NamedSharding) or (sharding is not None and Storage.of(x).on_host)
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding if matters else None
    )
