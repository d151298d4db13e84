"""The steps of a build that look at data: choosing formats for `max_bytes`, and rounding against calibration data."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import jax.numpy as jnp

from jaxaccel.calibration import budget
from jaxaccel.calibration.examples import Example
from jaxaccel.calibration.model import TappedModel
from jaxaccel.calibration.sensitivity import Metric, sensitivities
from jaxaccel.calibration.sweep import Packing, Sweep, check_inputs
from jaxaccel.display.progress import progress_bar
from jaxaccel.formats import shards, trees
from jaxaccel.formats.array import is_packed
from jaxaccel.formats.convert import is_ternary
from jaxaccel.formats.floats import as_computed
from jaxaccel.formats.spec import FITTED
from jaxaccel.pipeline.graph import FORMAT, REASON, Graph, Parameter
from jaxaccel.pipeline.packing import pack
from jaxaccel.pipeline.report import WeightReport
from jaxaccel.pipeline.settings import Calibrate, Inference
from jaxaccel.tracing.taps import TappedWeight

Calibrated = Mapping[tuple[str, str | None], tuple[Any, WeightReport]]
"""Calibrated weights with their reports, by path and by the format that the plan names."""

_SENSITIVITY_EXAMPLES = 8


class WeightSource(Protocol):
    """The parameters of a function or of a checkpoint."""

    def floats(self, path: str, format: str) -> Any:
        """Returns the floats that this format would be fitted to, or None if the parameter stays as it is."""

    def stored(self, path: str, format: str | None) -> tuple[Any, int]:
        """Returns the parameter as it is stored without calibration, and its bytes."""

    def canonical_path(self, path: str, format: str | None) -> str:
        """Returns the first path that shares this packed weight, which is `path` itself unless weights are tied."""


class Fitter:
    """Fits a graph's weights to data.

    Args:
      graph: the graph after the stages.
      params: a tree with the graph's paths. Only its structure and shardings are used.
      weights: the source of the parameters' values.
      progress: whether to show progress bars. None shows them in a terminal.

    Attributes:
      graph: the graph, with the formats that `choose_formats` chose.
    """

    def __init__(self, graph: Graph, params: Any, weights: WeightSource, progress: bool | None) -> None:
        self.graph = graph
        self._params = params
        self._weights = weights
        self._settings = Inference(**graph.settings["inference"])
        self._calibrate = Calibrate(**graph.settings.get("calibrate", {}))
        self._progress = progress if self._calibrate.progress is None else self._calibrate.progress
        self._parameters = {parameter.path: parameter for parameter in graph.parameters}

    def choose_formats(self, examples: Sequence[Example], metric: Metric = lambda output: output) -> None:
        """Replaces each `"auto"` in the plan with the format that minimizes the output's error within `max_bytes`.

        Args:
          examples: the calls that show how much each weight matters. Without any, all matter equally.
          metric: maps each output to the array whose error counts.
        """
        max_bytes = self._settings.max_bytes
        assert max_bytes is not None
        automatic = [path for path, format in self.graph.plan.items() if format == "auto"]
        floats = [path for path in automatic if self._is_fitted(path, "int4")]
        self._set_formats({path: "ternary" for path in floats if self._is_ternary(path, "int4")})
        plan = self.graph.plan
        canonical = {path: self._weights.canonical_path(path, "auto") for path in floats if plan[path] == "auto"}
        sizes = {path: self._sizes(path, copies) for path, copies in collections.Counter(canonical.values()).items()}
        fixed = sum(self._fixed_bytes(path, plan.get(path)) for path in self._parameters if path not in canonical)
        budget.check_size(fixed + sum(min(by_format.values()) for by_format in sizes.values()), max_bytes)

        gains = dict.fromkeys(sizes, 1.0)
        if examples and sizes:
            some = examples[:: math.ceil(len(examples) / _SENSITIVITY_EXAMPLES)]
            is_calibrated = self.graph.calibration is not None
            with progress_bar("Weighing the layers", len(some), show=self._progress) as advance:
                gains = sensitivities(self._tapped(canonical), some, metric, is_calibrated, advance)
        options = {
            path: [
                budget.Option(f, size, gains[path] * budget.ERRORS.get(f or "", 0) ** 2) for f, size in choices.items()
            ]
            for path, choices in sizes.items()
        }
        formats = budget.allocate(options, max_bytes - fixed)
        self._set_formats({path: formats[first] for path, first in canonical.items()})

    def calibrate(self, examples: Sequence[Example], held_out: Sequence[Example]) -> tuple[Calibrated, TappedModel]:
        """Rounds the weights against the examples.

        Args:
          examples: the calls to round against.
          held_out: the calls that the error will be measured on. They are only checked for NaN and Inf here.

        Returns:
          The packed weights, and the function with just those weights tapped.
        """
        plan = self.graph.plan
        fitted = (path for path, format in plan.items() if self._is_fitted(path, format))
        canonical = {
            path: self._weights.canonical_path(path, plan[path])
            for path in fitted
            if not (plan[path] in ("auto", "ternary") and self._is_ternary(path, plan[path]))
        }
        model = self._tapped(canonical)
        for example in held_out:  # Report a bad one before the slow work starts.
            check_inputs(model, example)
        if not canonical:
            message = "no weight is rounded against the calibration data, since none is being packed with a loss"
            self.graph = self.graph.with_event("calibrate.nothing", "warning", message)
            return {}, model
        formats = {
            path: self._parameters[path].default_format if plan[path] == "auto" else plan[path]
            for path in model.weights
        }
        # Without data, the taps of a filter are balanced, which beats the nearest codes.
        filters = {path: self._weights.stored(path, plan[path])[0] for path in formats if self._parameters[path].taps}
        # A convolution rounds each pixel once for all its taps, so it cannot rotate a window.
        rotatable = [path for path in formats if self._calibrate.rotate and path not in filters]
        total = sum(weight.size for weight in model.weights.values())
        with progress_bar("Calibrating", total, show=self._progress) as advance:
            sweep = Sweep(model, formats, rotatable, filters, advance)
            packings = sweep.run(examples)
        results: dict[tuple[str, str | None], tuple[Any, WeightReport]] = {}
        for path, format in formats.items():
            if path in packings:
                results[path, plan[path]] = self._reported(path, packings[path])
            else:
                results[path, plan[path]] = self._uncalibrated(path, format, sweep.why_unchanged(path))
        return results, model

    def _is_fitted(self, path: str, format: str) -> bool:
        """Whether packing in this format has codes to choose. It has none for a weight that is packed or rounded."""
        parameter = self._parameters[path]
        can_pack = format in ("auto", *FITTED) and not (parameter.packed or parameter.rounded or 0 in parameter.shape)
        return can_pack and self._weights.floats(path, format) is not None

    def _is_ternary(self, path: str, format: str) -> bool:
        split = self._parameters[path].split
        assert split is not None
        return is_ternary(jnp.asarray(self._weights.floats(path, format)), split)

    def _sizes(self, path: str, copies: int) -> dict[str | None, int]:
        """Returns the bytes in each format. In float, the report counts an array once for each of its paths."""
        parameter = self._parameters[path]
        formats = (*budget.NARROW_FORMATS, parameter.default_format)
        sizes: dict[str | None, int] = {format: _packed_bytes(parameter, format) for format in formats}
        return sizes | {None: copies * _float_bytes(parameter)}

    def _fixed_bytes(self, path: str, format: str | None) -> int:
        """Returns the bytes of a parameter whose format is not up to `max_bytes`. Tied weights count once."""
        if format and self._weights.canonical_path(path, format) != path:
            return 0
        if format in FITTED and self._is_fitted(path, format):
            return _packed_bytes(self._parameters[path], format)
        return self._weights.stored(path, format)[1]

    def _set_formats(self, formats: Mapping[str, str | None]) -> None:
        changes = {
            path: {FORMAT: format, REASON: None if format else "max_bytes leaves room for its floats"}
            for path, format in formats.items()
        }
        nodes = [node.with_metadata(changes[node.path]) if node.path in changes else node for node in self.graph.nodes]
        self.graph = self.graph.replace(nodes=nodes, fingerprint=self.graph.fingerprint)

    def _tapped(self, canonical: Mapping[str, str]) -> TappedModel:
        """Returns the function with these paths tapped under their canonical paths, and the rest as they will run."""
        plan = self.graph.plan
        given = trees.arrays_by_path(self._params)
        values = {}
        for path, parameter in self._parameters.items():
            if path in canonical:
                assert parameter.split is not None
                sharding = shards.sharding_of(given[path])
                values[path] = TappedWeight.of(
                    canonical[path], parameter.shape, parameter.dtype, parameter.split, sharding
                )
            else:
                value = as_computed(self._weights.stored(path, plan.get(path))[0])
                is_cast = path in plan and not (is_packed(value) or isinstance(value, tuple))
                values[path] = value.astype(parameter.dtype) if is_cast else value
        program = self.graph.program
        params = trees.with_arrays(self._params, values)
        return TappedModel(program.fn, program.statics, params, lambda path: self._weights.floats(path, "int4"))

    def _uncalibrated(self, path: str, format: str, reason: str) -> tuple[Any, WeightReport]:
        parameter = self._parameters[path]
        weight, report = pack(parameter, self._weights.floats(path, format), format, f"rounded plainly, since {reason}")
        return weight, dataclasses.replace(report, bytes_before=_float_bytes(parameter))

    def _reported(self, path: str, packing: Packing) -> tuple[Any, WeightReport]:
        parameter = self._parameters[path]
        weight = packing.weight
        layers, _, _ = weight.split.matrices
        note = "calibrated"
        if packing.calibrated_layers < layers:
            note += f" in {packing.calibrated_layers} of {layers} layers"
        report = WeightReport(
            path, parameter.shape, weight.format, _float_bytes(parameter), weight.nbytes, packing.error, note
        )
        return weight, report


def _packed_bytes(parameter: Parameter, format: str) -> int:
    assert parameter.split is not None
    return parameter.split.abstract(format, parameter.dtype).nbytes


def _float_bytes(parameter: Parameter) -> int:
    return math.prod(parameter.shape) * jnp.dtype(parameter.cast or parameter.dtype).itemsize
