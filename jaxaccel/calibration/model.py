"""Running a function whose weights are tapped, so that its caller computes every product and lookup with them.

A tap is an equation from `tracing/taps.py` that names a weight in place of reading it.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.calibration.examples import Example
from jaxaccel.calibration.replay import Pair, Position, Replayer, is_tap, on_both
from jaxaccel.formats import trees
from jaxaccel.formats.array import Split
from jaxaccel.formats.shards import unsharded, without_explicit_axes
from jaxaccel.tracing import calls, jaxprs, rewrite, taps
from jaxaccel.tracing.fusion.replace import Fuser
from jaxaccel.tracing.jaxprs import Equation

Kind = Literal["product", "transposed", "lookup"]
CACHED_MATRICES = 4
"""How many of the most recently used matrices are kept in float32."""
_MIN_ROUTED_ROWS = 64
"""The rows of an expert are padded to a power of two, and to at least this, so that few shapes are compiled."""


class Layer(NamedTuple):
    """One matrix: the path of its weight, and its number in that weight's stack."""

    path: str
    number: int


@dataclasses.dataclass(frozen=True)
class Use:
    """A request from a run for `apply(kind, operand, matrix)`.

    Attributes:
      layer: which matrix.
      kind: how it is used.
      operand: the rows to multiply, or the ids to look up.
      position: where in the run the use occurs.
      residual: an earlier value that the result is added to, so that the product can compensate for its errors too.
      padding: how many rows at the end of the operand are zeros that only fill up its shape.
    """

    layer: Layer
    kind: Kind
    operand: Pair
    position: Position
    residual: Pair | None = None
    padding: int = 0

    @property
    def rows(self) -> int:
        """How many rows a product has, without the padding."""
        return math.prod(self.operand.exact.shape[:-1]) - self.padding


@functools.partial(jax.jit, static_argnums=0)
def apply(kind: Kind, operand: jax.Array, matrix: jax.Array) -> jax.Array:
    """Returns the product of rows with an `[inputs, outputs]` matrix, or the columns that ids pick."""
    if kind == "lookup":
        return without_explicit_axes(lambda ids, w: w.T[ids], jax.typeof(operand).sharding)(operand, matrix)
    return jnp.dot(operand, matrix if kind == "product" else matrix.T, precision="highest")


Run = Generator[list[Use], list[Pair], list[Pair]]
"""Yields the uses of each tap, one for each of its layers, is sent their results, and returns the output arrays."""


class TappedModel:
    """A function in which some weights are read only when a run needs them.

    Args:
      fn: a function of the parameters.
      statics: its static arguments.
      params: its first argument, with a `TappedWeight` for each weight that is tapped. Two may share a path.
      read: returns the floats of the weight at a path.

    Attributes:
      weights: the `TappedWeight`s, by path.
      matrix: returns a `Layer` as `float32[inputs, outputs]`.
    """

    def __init__(self, fn: Callable[..., Any], statics: calls.Statics, params: Any, read: Callable[[str], Any]) -> None:
        self._fn = fn
        self._statics = statics
        self._params = params
        self._replayer = Replayer()
        self._jaxprs: dict[Any, Any] = {}
        self.weights = {x.path: x for x in trees.flatten(params)[0] if isinstance(x, taps.TappedWeight)}
        splits = {path: weight.split for path, weight in self.weights.items()}
        self.matrix = functools.lru_cache(CACHED_MATRICES)(
            lambda layer: _matrix(read(layer.path), layer.number, splits[layer.path])
        )

    def layers(self, path: str) -> list[Layer]:
        """Returns the matrices of a weight, of which there are several if it is a stack."""
        return [Layer(path, number) for number in range(self.weights[path].split.matrices[0])]

    def counts(self, example: Example) -> collections.Counter[tuple[str, Kind]]:
        """Returns the most uses of each kind that a run can make of each weight, which in a `while` is infinite."""
        return _count(self._trace(example)[0], 1)

    def start(self, example: Example) -> Run:
        """Starts a run of an example, as a generator that pauses at each tap."""
        jaxpr, inputs = self._trace(example)
        run = self._replayer.run(jaxpr, list(map(Pair.same, inputs)))
        result: Any = None
        while True:
            try:
                eqn, operands, position = run.send(result)
            except StopIteration as stop:
                return list(stop.value)
            del result  # Many runs wait at once, so each holds only what it still needs.
            result = yield from _by_layer(eqn, position, *operands)

    def outputs(self, example: Example, evaluate: Callable[[Use], Pair]) -> list[Pair]:
        """Runs an example to its end and returns its output arrays. `evaluate` computes the result of each use."""
        run = self.start(example)
        results: Any = None
        while True:
            try:
                uses = run.send(results)
            except StopIteration as stop:
                return list(stop.value)
            results = [evaluate(use) for use in uses]

    def in_float(self, use: Use) -> Pair:
        """Returns the result of a use in the float model, as both halves of a pair."""
        return Pair.same(apply(use.kind, use.operand.exact, self.matrix(use.layer)))

    def _trace(self, example: Example) -> tuple[Any, list[Any]]:
        """Returns the jaxpr with taps for this example's shapes, and its inputs."""
        arrays, frame = calls.flatten_call((self._params, *example.args), example.kwargs, self._statics)
        inputs, structure = jax.tree.flatten(arrays)

        def run(*inputs: Any) -> list[Any]:
            arrays = jax.tree.unflatten(structure, inputs)
            jaxpr, shapes = rewrite.trace(functools.partial(calls.run_pure, self._fn, frame), arrays)
            result, _ = rewrite.run_packed(jaxpr, shapes, arrays, None, None, Fuser(()))
            leaves = jax.tree.leaves(result, lambda node: trees.is_stored(node) or trees.is_variable(node))
            return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

        key = frame, tuple(map(jax.typeof, inputs))
        if key not in self._jaxprs:
            try:
                self._jaxprs[key] = jaxprs.without_dead_code(jax.make_jaxpr(run)(*inputs))
            except (TypeError, ValueError, IndexError) as error:
                raise ValueError(f"{example.name} does not fit the function: {error}") from error
        return self._jaxprs[key], inputs


def _by_layer(
    eqn: Equation, position: Position, operand: Pair, picks: Pair, residual: Pair | None = None
) -> Generator[list[Use], list[Pair], Pair]:
    """Turns a tap into one use of each layer that it picks. An entry with a negative layer has a result of zeros."""
    layers = np.asarray(picks.exact)
    kind = _kind(eqn)
    path = eqn.params["path"]
    like = eqn.outvars[0].aval
    numbers = np.unique(layers[layers >= 0]).tolist()
    if len(numbers) == 1 and layers.min() >= 0:
        (result,) = yield [Use(Layer(path, numbers[0]), kind, operand, position, residual)]
        return result

    entry_shape = like.shape[layers.ndim :]
    entry_rows = max(math.prod(entry_shape[:-1]), 1)
    indices = []
    uses = []
    for number in numbers:
        entries = np.flatnonzero(layers == number).astype(np.int32)
        length = max(len(entries), math.ceil(_MIN_ROUTED_ROWS / entry_rows))
        padding = (1 << (length - 1).bit_length()) - len(entries)
        indices.append(np.pad(entries, (0, padding), constant_values=layers.size))
        routed = on_both(functools.partial(_gather, indices=indices[-1], entry_axes=layers.ndim), operand)
        uses.append(Use(Layer(path, number), kind, routed, position, padding=padding * math.prod(entry_shape[:-1])))
    results = (yield uses) if uses else []
    return on_both(lambda *parts: _merge(parts, indices, (layers.size, *entry_shape), like), *results)


@functools.partial(jax.jit, static_argnames="entry_axes")
def _gather(operand: jax.Array, indices: jax.Array, entry_axes: int) -> jax.Array:
    """Returns the entries at these flat indices of the leading axes, with zeros for an index past the end."""
    entries = unsharded(operand).reshape(math.prod(operand.shape[:entry_axes]), *operand.shape[entry_axes:])
    return entries.at[indices].get(mode="fill", fill_value=0)


def _merge(
    parts: Sequence[jax.Array], indices: Sequence[np.ndarray], flat_shape: Sequence[int], like: Any
) -> jax.Array:
    """Returns an array of the type `like`, with each part's entries at their indices and zeros elsewhere."""
    merged = jnp.zeros(flat_shape, jnp.float32)
    for part, part_indices in zip(parts, indices, strict=True):
        merged = _scatter(merged, part_indices, part)
    merged = merged.reshape(like.shape)
    return _with_sharding(merged, like.sharding) if parts and any(like.sharding.spec) else merged


_with_sharding = jax.jit(jax.sharding.reshard, static_argnums=1)
"""It is jitted because, outside `jit`, `reshard` does not accept the abstract mesh of a type."""


@functools.partial(jax.jit, donate_argnums=0)
def _scatter(merged: jax.Array, indices: jax.Array, part: jax.Array) -> jax.Array:
    return merged.at[indices].add(part, mode="drop")


def _kind(eqn: Equation) -> Kind:
    if eqn.primitive is taps.lookup:
        return "lookup"
    return "transposed" if eqn.params["transposed"] else "product"


def _count(jaxpr: Any, repeats: float) -> collections.Counter[Any]:
    """Returns an upper bound on the uses in a jaxpr that runs `repeats` times, by path and kind."""
    counts: Any = collections.Counter()
    for eqn in jaxprs.opened(jaxpr).eqns:
        if is_tap(eqn):
            counts[eqn.params["path"], _kind(eqn)] += repeats * max(eqn.invars[1].aval.size, 1)
        match jaxprs.control_flow(eqn):
            case jaxprs.Call(body=body):
                counts += _count(body, repeats)
            case jaxprs.Scan(body=body, length=length):
                counts += _count(body, repeats * length)
            case jaxprs.While(condition=condition, body=body):
                counts += _count(condition, math.inf) + _count(body, math.inf)
            case jaxprs.Cond(branches=branches):
                counts += sum((_count(branch, repeats) for branch in branches), collections.Counter())
    return collections.Counter(counts)


@functools.partial(jax.jit, static_argnums=2)
def _matrix(w: jax.Array, number: jax.Array, split: Split) -> jax.Array:
    """Returns one layer, or one shard of it, whole on each device."""
    stack = split.sizes(split.stack_axes)

    def take(w: jax.Array, number: jax.Array) -> jax.Array:
        layer = w.reshape(split.shape).transpose(split.order)[jnp.unravel_index(number, stack) if stack else ()]
        return layer.reshape(split.matrices[1:]).astype(jnp.float32)

    matrix: jax.Array = without_explicit_axes(take, jax.typeof(w).sharding.update(spec=jax.P()))(w, number)
    return matrix
