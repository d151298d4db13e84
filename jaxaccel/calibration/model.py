"""A function whose weights are tapped: each run of it asks its caller for every product and lookup."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Generator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.calibration.examples import Example
from jaxaccel.calibration.replay import Pair, Replayer, Time, is_tap, on_both
from jaxaccel.formats import trees
from jaxaccel.formats.array import Split
from jaxaccel.formats.shards import without_explicit_axes
from jaxaccel.tracing import calls, jaxprs, rewrite, taps
from jaxaccel.tracing.fusion.replace import Fuser
from jaxaccel.tracing.jaxprs import Equation

Kind = Literal["product", "transposed", "lookup"]
CACHED_MATRICES = 4


class Layer(NamedTuple):
    """One matrix: the path of its weight, and its number in that weight's stack."""

    path: str
    number: int


@dataclasses.dataclass(frozen=True)
class Use:
    """What a run asks for: `apply(kind, operand, matrix)`, with the matrix of `layer`.

    `residual` is an earlier value that the result is added to, so that the product can make up for its errors too.
    """

    layer: Layer
    kind: Kind
    operand: Pair
    time: Time
    residual: Pair | None = None


@functools.partial(jax.jit, static_argnums=0)
def apply(kind: Kind, operand: jax.Array, matrix: jax.Array) -> jax.Array:
    """Returns the product of rows with an `[inputs, outputs]` matrix, or the columns that ids pick."""
    if kind == "lookup":
        return without_explicit_axes(lambda ids, w: w.T[ids], jax.typeof(operand).sharding)(operand, matrix)
    return jnp.dot(operand, matrix if kind == "product" else matrix.T, precision="highest")


Run = Generator[Use, Pair, list[Pair]]
"""Yields each use, is sent its result, and returns the function's output arrays."""


class TappedModel:
    """A function, with some of its weights read only when a run needs them.

    Args:
      fn: a function of the parameters.
      statics: its static arguments.
      params: its first argument, with a `TappedWeight` for each weight that is tapped. Two may share a path.
      read: returns the floats of the weight at a path.

    Attributes:
      weights: the stand-ins, by path.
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
        return [Layer(path, number) for number in range(self.weights[path].split.matrices[0])]

    def counts(self, example: Example) -> collections.Counter[tuple[str, Kind]]:
        """Returns the most uses of each kind that a run can make of each weight, which in a `while` is infinite."""
        return _count(self._trace(example)[0], 1)

    def start(self, example: Example) -> Run:
        jaxpr, inputs = self._trace(example)
        run = self._replayer.run(jaxpr, list(map(Pair.same, inputs)))
        result: Any = None
        while True:
            try:
                eqn, operands, time = run.send(result)
            except StopIteration as stop:
                return list(stop.value)
            del result
            result = yield from _by_layer(eqn, time, *operands)

    def outputs(self, example: Example, answer: Callable[[Use], Pair]) -> list[Pair]:
        """Runs an example to its end, with `answer` giving the result of each use."""
        run = self.start(example)
        result: Any = None
        while True:
            try:
                use = run.send(result)
            except StopIteration as stop:
                return list(stop.value)
            result = answer(use)

    def _trace(self, example: Example) -> tuple[Any, list[Any]]:
        """Returns the jaxpr with taps for this example's shapes, and its inputs."""
        arrays, frame = calls.take_apart((self._params, *example.args), example.kwargs, self._statics)
        inputs, structure = jax.tree.flatten(arrays)

        def run(*inputs: Any) -> list[Any]:
            arrays = jax.tree.unflatten(structure, inputs)
            jaxpr, shapes = rewrite.trace(functools.partial(calls.run_pure, self._fn, frame), arrays)
            result, _ = rewrite.run_packed(jaxpr, shapes, arrays, None, None, Fuser(()))
            leaves = jax.tree.leaves(result, lambda node: trees.is_stored(node) or trees.is_variable(node))
            return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]

        if (key := (frame, tuple(map(jax.typeof, inputs)))) not in self._jaxprs:
            try:
                self._jaxprs[key] = jaxprs.without_dead_code(jax.make_jaxpr(run)(*inputs))
            except (TypeError, ValueError, IndexError) as error:
                raise ValueError(f"{example.name} does not fit the function: {error}") from error
        return self._jaxprs[key], inputs


def _by_layer(
    eqn: Equation, time: Time, operand: Pair, picks: Pair, residual: Pair | None = None
) -> Generator[Use, Pair, Pair]:
    """Turns a tap, which may use several layers of a stack, into one use of each."""
    layers = np.asarray(picks.exact)
    kind = _kind(eqn)
    path = eqn.params["path"]
    if not layers.size:
        return Pair.same(jnp.zeros(eqn.outvars[0].aval.shape, jnp.float32))
    if layers.ndim == 0 or (kind == "lookup" and layers.min() == layers.max()):
        return (yield Use(Layer(path, int(layers.flat[0])), kind, operand, time, residual))
    results = []
    for number, index in enumerate(np.ndindex(layers.shape)):
        part = on_both(lambda x, index: x[index], operand, Pair.same(index))
        results.append((yield Use(Layer(path, int(layers[index])), kind, part, (*time, number))))
    return on_both(lambda *parts: jnp.stack(parts).reshape(eqn.outvars[0].aval.shape), *results)


def _kind(eqn: Equation) -> Kind:
    return "lookup" if eqn.primitive is taps.lookup else "transposed" if eqn.params["transposed"] else "product"


def _count(jaxpr: Any, repeats: float) -> collections.Counter[Any]:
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
    stack = split.sizes(split.stack_axes)
    layer = w.reshape(split.shape).transpose(split.order)[jnp.unravel_index(number, stack) if stack else ()]
    return layer.reshape(split.matrices[1:]).astype(jnp.float32)
