"""Packing a model's weights in the order of their use, with all examples run side by side.

Each run waits at a matrix that is not packed yet. Once all wait, the earliest such matrix is rounded against their
rows, and they go on with it packed. So the work is one pass, and one matrix's statistics are held at a time. A product
with routed experts is one wait, for all the experts that it picks.

A matrix that one run uses several times cannot be waited for. It stays in float while the rows of all its uses are
summed, and is packed at the end of the pass.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.calibration import solver
from jaxaccel.calibration.examples import Example
from jaxaccel.calibration.model import CACHED_MATRICES, Kind, Layer, TappedModel, Use, apply
from jaxaccel.calibration.replay import Pair, on_both
from jaxaccel.calibration.statistics import Statistics
from jaxaccel.display.terminal import printable
from jaxaccel.formats.array import QuantizedArray, Split
from jaxaccel.formats.convert import dequantize

MAX_INPUTS = 16384
"""A matrix with more inputs is rounded to nearest, since its statistics grow with their square."""
SHARED_BYTES = 1 << 30
"""The memory for the statistics of matrices with several uses. Those that do not fit wait for another pass."""
_LEAVES = ("codes", "scales", "exponent")


class Packing(NamedTuple):
    """A packed weight, the relative error of its values, and how many of its layers the data changed."""

    weight: QuantizedArray
    error: float
    calibrated_layers: int


class Sweep:
    """Packs the tapped weights of a model.

    Args:
      model: the function.
      formats: the format of each tapped path.
      rotate: the paths of the weights that may be rotated.
      baselines: packings to beat and to fall back on, for weights that are not rounded to nearest even without data.
        These must not be among `rotate`.
      advance: a progress callback, called with the size of each matrix that is packed.
    """

    def __init__(
        self,
        model: TappedModel,
        formats: Mapping[str, str],
        rotate: Collection[str],
        baselines: Mapping[str, QuantizedArray],
        advance: Callable[[int], None],
    ) -> None:
        packed: dict[Layer, QuantizedArray] = {}
        self._packed = packed
        self._model = model
        self._formats = formats
        self._values = functools.lru_cache(CACHED_MATRICES)(lambda layer: dequantize(packed[layer]))
        self._rotate = rotate
        self._baselines = baselines
        self._advance = advance
        self._reached: set[str] = set()
        self._rotated: dict[str, bool] = {}
        self._squared_sums: dict[Layer, tuple[float, float]] = {}
        self._calibrated: collections.Counter[str] = collections.Counter()
        self._counts: collections.Counter[tuple[str, Kind]] = collections.Counter()
        self._repeated: set[Layer] = set()
        self._shared: dict[Layer, Statistics] = {}
        self._needs_another_pass = False

    def run(self, examples: Sequence[Example]) -> dict[str, Packing]:
        """Calibrates on the examples, and returns by path the weights in which the data changed some layer."""
        for example in examples:
            self._counts |= self._model.counts(example)
        for path, weight in self._model.weights.items():
            if not self._counts[path, "product"] or weight.split.matrices[1] > MAX_INPUTS:
                self._pack_rest(path)
        self._repeated = self._repeated_layers(examples)
        self._run_once(examples)
        while self._needs_another_pass:
            self._run_once(examples)
        for path in self._model.weights:
            self._pack_rest(path)
        return {path: self._packing(path) for path in self._model.weights if self._calibrated[path]}

    def why_unchanged(self, path: str) -> str:
        """Returns the reason that `run` left a weight out."""
        if not self._counts[path, "product"]:
            return "calibration does not cover the way it is used"
        if self._model.weights[path].split.matrices[1] > MAX_INPUTS:
            return f"it has over {MAX_INPUTS:,} inputs"
        return "the data showed no better way" if path in self._reached else "the data never reaches it"

    def _evaluate(self, use: Use) -> Pair:
        """Returns the result of a use, with the matrix in float in both models if it is not packed yet.

        Activations are not rounded. Later layers could only shrink that noise, and a tolerance may yet remove it.
        """
        matrix = self._model.matrix(use.layer)
        weight = Pair(matrix, self._values(use.layer) if use.layer in self._packed else matrix)
        return on_both(lambda x, w: apply(use.kind, x, w), use.operand, weight)

    def _packing(self, path: str) -> Packing:
        """Returns a weight's layers as one stack."""
        like = self._model.weights[path]
        layers = self._model.layers(path)

        def stacked(name: str) -> jax.Array:
            leaves = [getattr(self._packed[layer], name) for layer in layers]
            return jnp.stack(leaves).reshape(like.stack_shape + leaves[0].shape) if like.stack_shape else leaves[0]

        leaves: dict[str, Any] = {name: stacked(name) for name in _LEAVES}
        weight = like.split.abstract(self._formats[path], like.dtype, like.shape)
        weight = dataclasses.replace(weight, **leaves, rotated=self._rotated[path])
        squared_errors, squared_values = zip(*(self._squared_sums[layer] for layer in layers), strict=True)
        error = (sum(squared_errors) / sum(squared_values)) ** 0.5 if sum(squared_values) else 0.0
        return Packing(weight, error, self._calibrated[path])

    def _repeated_layers(self, examples: Sequence[Example]) -> set[Layer]:
        """Returns the matrices that one run multiplies in several places."""
        sizes = {path: weight.split.matrices[0] for path, weight in self._model.weights.items()}
        overused = [path for path, size in sizes.items() if self._counts[path, "product"] > size]
        repeated = {Layer(path, 0) for path in overused if sizes[path] == 1}
        if len(repeated) < len(overused):  # Only the values tell which layers of a stack each product picks.
            for example in examples:
                repeated |= {layer for layer, count in self._products(example).items() if count > 1}
        return repeated

    def _products(self, example: Example) -> collections.Counter[Layer]:
        """Runs an example in float, and returns how many products it makes with each matrix."""
        products: collections.Counter[Layer] = collections.Counter()

        def evaluate(use: Use) -> Pair:
            if use.kind == "product":
                products[use.layer] += 1
            return self._model.in_float(use)

        self._model.outputs(example, evaluate)
        return products

    def _run_once(self, examples: Sequence[Example]) -> None:
        """Makes one pass over the examples, and packs each matrix once all its rows have been seen."""
        self._needs_another_pass = False
        runs = {example: self._run_until_unpacked(example) for example in examples}
        waiting = {example: uses for example, run in runs.items() if (uses := next(run, None))}
        while waiting:
            self._pack_earliest(waiting)
            for example in list(waiting):
                unpacked = [use for use in waiting.pop(example) if use.layer not in self._packed]
                if uses := unpacked or next(runs[example], []):
                    waiting[example] = uses
        for layer in sorted(self._shared, key=lambda layer: -self._shared[layer].rows):
            self._pack(layer, self._shared.pop(layer))

    def _pack_earliest(self, waiting: Mapping[Example, list[Use]]) -> None:
        """Packs the matrices of the earliest tap. The one with the most rows is first, and decides the rotation."""
        by_layer = collections.defaultdict(list)
        rows: collections.Counter[Layer] = collections.Counter()
        for example, uses in waiting.items():
            for use in uses:
                by_layer[use.layer].append((example, use))
                rows[use.layer] += use.rows
        earliest = min((uses[0].position, uses[0].layer.path) for uses in waiting.values())
        for layer, _ in rows.most_common():
            if any((use.position, layer.path) == earliest for _, use in by_layer[layer]):
                nonempty_uses = sum(use.rows > 0 for _, use in by_layer[layer])
                statistics = Statistics(self._model.matrix(layer), nonempty_uses)
                for example, use in by_layer[layer]:
                    _observe(statistics, use, example)
                self._pack(layer, statistics)
                del statistics

    def _run_until_unpacked(self, example: Example) -> Iterator[list[Use]]:
        """Runs an example up to its last product, and yields the uses of each tap that wait for their matrices."""
        products_left = sum(count for (_, kind), count in self._model.counts(example).items() if kind == "product")
        run = self._model.start(example)
        uses = next(run, None)
        while uses:
            if uses[0].kind == "product":
                products_left -= len(uses)
                unpacked = [use for use in uses if use.layer not in self._packed]
                for use in unpacked:
                    if use.layer in self._repeated:
                        self._add_shared(use, example)
                if awaited := [use for use in unpacked if use.layer not in self._repeated]:
                    yield awaited
            try:
                uses = run.send([self._evaluate(use) for use in uses]) if products_left else None
            except StopIteration:
                return

    def _add_shared(self, use: Use, example: Example) -> None:
        """Adds a use of a matrix that has several, unless its statistics would not fit in `SHARED_BYTES`."""
        if use.layer not in self._shared:
            shapes = [self._model.weights[layer.path].split.matrices[1:] for layer in (*self._shared, use.layer)]
            if self._shared and sum(Statistics.nbytes(*shape) for shape in shapes) > SHARED_BYTES:
                self._needs_another_pass = True
                return
            self._shared[use.layer] = Statistics(self._model.matrix(use.layer))
        # Each of its uses would compensate for the same error of the residual.
        _observe(self._shared[use.layer], dataclasses.replace(use, residual=None), example)

    def _pack_rest(self, path: str) -> None:
        """Packs without data the layers of a weight that are not packed yet."""
        for layer in self._model.layers(path):
            if layer not in self._packed:
                self._pack(layer, None)

    def _pack(self, layer: Layer, statistics: Statistics | None) -> None:
        """Packs one matrix. The first layer of a stack to be packed decides for all whether they are rotated."""
        path = layer.path
        w = self._model.matrix(layer)
        if path in self._baselines:
            plain = _layer_of(self._baselines[path], layer.number)
        else:
            plain = solver.round_plainly(w, self._formats[path], path, self._rotated.get(path, False))
        packed = plain
        if statistics and statistics.rows:
            self._reached.add(path)
        if statistics and (moments := statistics.moments()):
            may_rotate = path not in self._rotated and self._may_rotate(layer)
            has_other_uses = bool(self._counts[path, "lookup"] or self._counts[path, "transposed"])
            packed = solver.solve(w, plain, *moments, may_rotate=may_rotate, has_other_uses=has_other_uses)
        self._rotated[path] = packed.rotated
        self._calibrated[path] += packed is not plain
        self._squared_sums[layer] = solver.squared_sums(packed, w)
        self._packed[layer] = packed
        self._advance(w.size)

    def _may_rotate(self, first: Layer) -> bool:
        """Whether a stack may be rotated. That must not hurt its other layers, for which the data may do nothing."""
        path = first.path
        others = (self._model.matrix(layer) for layer in self._model.layers(path) if layer != first)
        return path in self._rotate and all(solver.survives_rotation(w, self._formats[path], path) for w in others)


def check_inputs(model: TappedModel, example: Example) -> None:
    """Runs an example in float, and raises `ValueError` if it multiplies a weight by NaN or Inf."""

    def evaluate(use: Use) -> Pair:
        _check_finite(use, example)
        return model.in_float(use)

    model.outputs(example, evaluate)


def _layer_of(stack: QuantizedArray, number: int) -> QuantizedArray:
    """Returns one matrix of a packed weight, as `float32[inputs, outputs]`."""
    like = Split(stack.split.matrices[1:], (0,)).abstract(stack.format, jnp.float32)
    index = np.unravel_index(number, stack.stack_shape)
    leaves: dict[str, Any] = {name: getattr(stack, name)[index] for name in _LEAVES}
    return dataclasses.replace(like, **leaves)


def _check_finite(use: Use, example: Example) -> None:
    if not jnp.isfinite(use.operand.exact).all():
        raise ValueError(f"on {example.name}, the inputs of {printable(use.layer.path)} hold NaN or Inf")


def _observe(statistics: Statistics, use: Use, example: Example) -> None:
    _check_finite(use, example)
    statistics.add(use.operand, use.residual, use.rows)
