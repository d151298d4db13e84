"""Measuring a function's error on its example, and choosing from it how each weight is stored and multiplied."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats.array import is_packed
from jaxaccel.formats.convert import dequantize
from jaxaccel.pipeline import backoff, timing
from jaxaccel.pipeline.backoff import Cause, Choice
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.packed_tree import TreePacker
from jaxaccel.pipeline.packing import reasons
from jaxaccel.pipeline.report import Report, output_error
from jaxaccel.pipeline.settings import Inference
from jaxaccel.tracing.packed_ops import SwitchedWeight

Bind = Callable[[Mapping[str, Any], bool], Callable[[], Any]]
"""Takes parameters by path and whether to fuse, and returns a thunk that runs the function on some examples."""

_FLOAT_NOISE = 1e-6
"""Fusing alone may cause this error."""

_UNMEASURED = "float activations, since the example cannot show what rounding them loses"


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The packed parameters by path, their report, and whether the example's output ignores their errors."""

    values: dict[str, Any]
    report: Report
    ignores_weights: bool = False


def choose(graph: Graph, settings: Inference, packer: TreePacker, bind: Bind | None, timed: Bind) -> Outcome:
    """Packs by the graph's plan, and backs off where a tolerance applies.

    The user's tolerance bounds the whole error. Without one, `DEFAULT_TOLERANCE` bounds what the `"auto"` weights add.

    Args:
      graph: the graph with its final plan.
      settings: its inference settings.
      packer: packs the parameters.
      bind: makes the calls to measure the error on. It is None if the example has only shapes.
      timed: makes the call whose speed is reported.

    Returns:
      The packed parameters and their report.
    """
    planned = _planned_choices(graph, settings, packer.given)
    adjustable = {path: planned[path] for path in _adjustable(graph, settings)}
    notes = dict(reasons(graph))
    chosen = planned
    error = None
    speedup = None
    ignores_weights = False
    if bind is not None:
        evaluator = _ExampleEvaluator(packer, bind, planned, adjustable, _exact_choices(graph, settings, planned))
        chosen = planned | backoff.back_off(
            adjustable,
            packer.parameters,
            evaluator,
            settings.tolerance or backoff.DEFAULT_TOLERANCE,
            may_keep_floats=settings.activations is None,
        )
        notes |= {path: backoff.note(planned[path], chosen[path]) for path in chosen if chosen[path] != planned[path]}
        error = evaluator.total_error(chosen)
        is_lossy = any(report.error > _FLOAT_NOISE for report in packer.reports(chosen, notes))
        ignores_weights = error < _FLOAT_NOISE and evaluator.has_floats and is_lossy
        speedup = None if ignores_weights else evaluator.speedup(chosen, timed)
    if (bind is None or ignores_weights) and settings.activations is None and settings.tolerance is None:
        unmeasured = [path for path in adjustable if chosen[path].rounds_activations]
        chosen = chosen | {path: dataclasses.replace(chosen[path], activations="float") for path in unmeasured}
        notes |= dict.fromkeys(unmeasured, _UNMEASURED)
    return Outcome(
        packer.values(chosen), Report(packer.reports(chosen, notes), error, speedup=speedup), ignores_weights
    )


def _planned_choices(graph: Graph, settings: Inference, given: Mapping[str, Any]) -> dict[str, Choice]:
    """Returns each parameter's format and activations before any backing off."""
    plan = graph.plan
    automatic = {path for path, format in plan.items() if format == "auto" or settings.max_bytes is not None}
    # Under one scale for a whole sequence, later positions would change the results of earlier ones.
    sequential = {p.path for p in graph.parameters if p.spatial_rank == 1 and p.taps and p.path in automatic}

    def activations(path: str) -> str:
        if is_packed(given[path]):
            return given[path].activations
        return "float" if path in sequential else "int8"

    return {path: Choice(plan.get(path), settings.activations or activations(path)) for path in given}


def _adjustable(graph: Graph, settings: Inference) -> list[str]:
    """Returns the paths that may be backed off."""
    plan = graph.plan
    if settings.tolerance is not None:
        return list(plan)
    # The plan names the format of a weight that is packed already or that the function rounds, but the user did not.
    given = {p.path for p in graph.parameters if (not p.settled if p.packed else p.rounded)}
    return [path for path, format in plan.items() if format == "auto" or (path in given and settings.weights == "auto")]


def _exact_choices(graph: Graph, settings: Inference, planned: Mapping[str, Choice]) -> dict[str, Choice]:
    """Returns the choices that errors are measured against.

    What an earlier `accelerate` chose counts as exact, unless the user has given a tolerance.
    """
    exact = {}
    for parameter in graph.parameters:
        is_settled = parameter.settled and settings.tolerance is None
        activations = planned[parameter.path].activations if is_settled else settings.activations or "float"
        exact[parameter.path] = Choice(None, activations)
    return exact


class _ExampleEvaluator:
    """A `backoff.Evaluator`. One compiled program measures the sensitivity to every weight, and one to all inputs."""

    def __init__(
        self,
        packer: TreePacker,
        bind: Bind,
        planned: Mapping[str, Choice],
        adjustable: Mapping[str, Choice],
        exact: Mapping[str, Choice],
    ) -> None:
        self._packer = packer
        self._bind = bind
        self._planned = dict(planned)
        self._adjustable = adjustable
        self._exact = {path: packer.value(path, choice) for path, choice in exact.items()}
        self._reference_is_float = not any(map(is_packed, self._exact.values()))
        self._exact_output = self._run(self._exact)
        self._fixed = {
            path: packer.value(path, choice)
            for path, choice in planned.items()
            if choice.format and path not in adjustable
        }
        self._last_choices: Mapping[str, Choice] | None = None
        self._last_output: Any = None
        self._sensitivities: dict[Any, float] = {}
        self._switchable_runs: dict[bool, tuple[dict[str, Any], Any]] = {}

    @property
    def has_floats(self) -> bool:
        """Whether any output of the function holds floats."""
        return any(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(self._exact_output))

    def total_error(self, choices: Mapping[str, Choice]) -> float:
        """Returns the output's error, including that of the weights that cannot be backed off."""
        return output_error(self._output(choices), self._exact_output)

    def speedup(self, choices: Mapping[str, Choice], bind: Bind) -> float | None:
        """Returns the speedup over plain `jit`, or None if some weights were given packed."""
        if not self._reference_is_float:
            return None
        return timing.speedup(bind(self._packer.values(choices), True), bind(self._exact, False))

    def error(self, choices: Mapping[str, Choice]) -> float:
        """Returns the error that the adjustable weights add to the output."""
        return output_error(self._output(choices), self._reference_output) if choices else 0.0

    def sensitivity(self, path: str, choice: Choice, cause: Cause) -> float:
        """Returns the error from rounding only this weight or only its inputs."""
        key = path, cause, choice.format if cause == "weight" else choice.rounds_whole_rows
        if key not in self._sensitivities:
            measure = self._weight_sensitivity if cause == "weight" else self._activation_sensitivity
            self._sensitivities[key] = measure(path, choice)
        return self._sensitivities[key]

    def _run(self, values: Mapping[str, Any]) -> Any:
        """Runs a reference. Where the exact weights are floats, that is the function as it was written."""
        return self._bind(values, not self._reference_is_float)()

    def _output(self, choices: Mapping[str, Choice]) -> Any:
        """Returns the fused function's output under these choices. The last one is cached."""
        all_choices = self._planned | dict(choices)
        if self._last_choices != all_choices:
            self._last_output = self._bind(self._packer.values(all_choices), True)()
            self._last_choices = all_choices
        return self._last_output

    def _weight_sensitivity(self, path: str, choice: Choice) -> float:
        value = self._packer.value(path, choice)
        floats = jnp.asarray(dequantize(value) if is_packed(value) else value, self._packer.parameters[path].dtype)
        return output_error(self._run(self._exact | self._fixed | {path: floats}), self._reference_output)

    def _activation_sensitivity(self, path: str, choice: Choice) -> float:
        by_groups = self._adjustable[path].rounds_whole_rows and not choice.rounds_whole_rows
        if by_groups not in self._switchable_runs:
            switched = self._switchable(by_groups)
            self._switchable_runs[by_groups] = switched, self._run(switched)
        switched, unrounded_output = self._switchable_runs[by_groups]
        rounding = dataclasses.replace(switched[path], rounds=np.True_)
        return output_error(self._run(switched | {path: rounding}), unrounded_output)

    @functools.cached_property
    def _reference_output(self) -> Any:
        return self._run(self._exact | self._fixed) if self._fixed else self._exact_output

    def _switchable(self, by_groups: bool) -> dict[str, Any]:
        """Returns the planned weights, each adjustable one with a run-time switch for rounding its inputs, set to off.

        With `by_groups`, all those that would round whole rows are `int8`, so that one more program serves them all.
        """
        values = self._exact | self._fixed
        for path, choice in self._adjustable.items():
            if choice.rounds_activations:
                tried = Choice("int8") if by_groups and choice.rounds_whole_rows else choice
                values[path] = SwitchedWeight(**vars(self._packer.value(path, tried)), rounds=np.False_)
        return values
