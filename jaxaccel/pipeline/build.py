"""Building a fast function and its packed parameters from a graph."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.backend import get_default_device

from jaxaccel.calibration.examples import Example, Examples
from jaxaccel.display.terminal import printable, warn
from jaxaccel.formats import trees
from jaxaccel.formats.array import is_packed
from jaxaccel.formats.floats import compute_dtype
from jaxaccel.formats.settings import TreeSettings
from jaxaccel.formats.variables import with_float_weights, with_plain_variables
from jaxaccel.pipeline import example, stages
from jaxaccel.pipeline.accelerated import Accelerated
from jaxaccel.pipeline.batching import Batcher
from jaxaccel.pipeline.fitting import Fitter
from jaxaccel.pipeline.graph import Graph, Params, Program
from jaxaccel.pipeline.packed_tree import TreePacker, saved_settings
from jaxaccel.pipeline.planning import wanted_in_float
from jaxaccel.pipeline.report import Report, concatenate_results, warn_of_floats
from jaxaccel.pipeline.settings import CASTS, Inference
from jaxaccel.pipeline.without_kernels import with_floats_if_faster
from jaxaccel.tracing.calls import Statics
from jaxaccel.tracing.function import PackedFunction


class ExtraMethod:
    """A method other than `__call__` that shares a graph's parameters. The graph must include its uses of them.

    Attributes:
      args: its example arguments.
      unfused: the jitted method with no fusion.
      fused: the jitted method with the graph's fusions.
    """

    def __init__(self, graph: Graph, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        self.args = args
        self.unfused = _jitted(graph, fn, Statics())
        self.fused = _jitted(graph, fn, Statics(), patterns=_patterns(graph))


def build_inference(graph: Graph, params: Params) -> tuple[Accelerated, Any]:
    """Packs `params` by the graph's plan, and makes the function that takes them.

    Args:
      graph: from `trace_graph` and `stages.inference`. If its example has values, the function is run on it.
      params: parameters with the paths, shapes and dtypes that the graph was traced for. They are not modified.

    Returns:
      `(fast, packed)`: the function, and the packed parameters to call it with.

    Raises:
      TypeError: if the parameters have only shapes, and a setting needs their values.
      ValueError: if the graph has no plan or is invalid, the parameters do not fit it, or `tolerance`, `max_bytes` or
        `batch_size` cannot be met.
    """
    return build(graph, params)


def build(graph: Graph, params: Any, methods: Sequence[ExtraMethod] = ()) -> tuple[Accelerated, Any]:
    """Does the work of `build_inference`. The errors of the `methods` count together with the function's."""
    settings = stages.inference_settings(graph)
    program = graph.program
    given = trees.arrays_by_path(with_float_weights(params))
    _check_params(graph, given)
    examples = _examples(graph, settings, given)

    planned = graph.plan.keys()
    graph = with_floats_if_faster(graph, get_default_device())
    left_in_float = planned - graph.plan.keys()

    patterns = _patterns(graph)
    donate = _donated(program, settings)
    donates_params = 0 in donate.numbers
    function = _jitted(graph, program.fn, program.statics, patterns=patterns, donate=donate)
    unfused = _jitted(graph, program.fn, program.statics) if patterns else function
    tree_settings = saved_settings(given)
    if settings.batch_size is not None:
        tree_settings = TreeSettings(batch_size=settings.batch_size, batch_axes=settings.batch_axes)
    batcher = None
    if tree_settings.batch_size is not None:
        try:
            batcher = Batcher(unfused, program, params, tree_settings.batch_size, tree_settings.batch_axes)
            batcher = batcher.with_function(function)
        except ValueError as error:
            if settings.batch_size is not None:
                raise
            warn(f"batches run whole, though the parameters were packed with a batch_size: {error}")

    def bind(call: Example, values: Mapping[str, Any], fused: bool) -> Callable[[], Any]:
        """Returns a thunk that runs one example with these parameter values."""
        changed = with_plain_variables(params, values)
        chosen = function if fused else unfused
        if batcher:
            return functools.partial(batcher.with_function(chosen), changed, (call.args, dict(call.kwargs)))
        return functools.partial(chosen.pure, changed, *call.args, **call.kwargs)

    def bind_all(values: Mapping[str, Any], fused: bool) -> Callable[[], Any]:
        """Returns a thunk that runs every example on which the error is measured, and every extra method."""

        def run() -> list[Any]:
            changed = with_plain_variables(params, values)
            results: list[Any] = []
            for group in examples.measured:
                results.append(concatenate_results([bind(call, values, fused)() for call in group]))
            for method in methods:
                results.append((method.fused if fused else method.unfused).pure(changed, *method.args))
            return results

        return run

    packer = TreePacker(graph, given, tree_settings)
    fitter = Fitter(graph, params, packer, progress=None)
    if settings.max_bytes is not None:
        fitter.choose_formats(examples.fit or examples.runnable)
    if examples.fit:
        calibrated, _ = fitter.calibrate(examples.fit, examples.held_out)
        packer.adopt(calibrated)
    graph = fitter.graph

    bind_timed = functools.partial(bind, examples.timed)
    bind_measured: example.Bind | None = None
    if examples.measured:
        bind_measured = bind_all if examples.fit or methods else bind_timed
    outcome = example.choose(graph, settings, packer, bind_measured, bind_timed)
    report = dataclasses.replace(outcome.report, held_out=len(examples.held_out))
    if settings.max_bytes is not None and report.bytes_after > settings.max_bytes:
        raise ValueError(
            f"the tolerance was met only in {report.bytes_after} bytes, which is over "
            f"max_bytes={settings.max_bytes}; raise one of them"
        )
    _warn(graph, settings, report, left_in_float)
    if outcome.ignores_weights:
        warn("the example's output does not depend on the packed weights, so it shows no error")

    # A call would otherwise delete the arrays that the packed tree shares with `params`.
    donated = set(program.donated)
    if donates_params:
        donated.update(path for path, x in outcome.values.items() if x is given[path])
    copies = {path: jax.tree.map(lambda x: x.copy(), outcome.values[path]) for path in donated}
    packed = with_plain_variables(params, outcome.values | copies)

    call = program.args, dict(program.kwargs)
    args, kwargs = batcher.chunk(call) if batcher else call
    fusions = function.fusions(packed, *args, **kwargs) if patterns or donates_params else ()
    if donates_params and not function.donates:
        raise ValueError("of the parameters, only NNX variables that a call replaces can be donated, and it has none")
    return Accelerated(function, batcher, graph, dataclasses.replace(report, fusions=fusions)), packed


def _examples(graph: Graph, settings: Inference, given: Mapping[str, Any]) -> Examples:
    """Returns the graph's example and calibration data, and raises if a setting needs values that are missing."""
    program = graph.program
    main = Example("the example", program.args, program.kwargs)
    examples = Examples.of(main, graph.calibration.items if graph.calibration else (), program.statics)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(given)):
        if examples.fit or settings.max_bytes is not None or settings.tolerance is not None:
            raise TypeError("the parameters have shapes but no values, which calibration, max_bytes and tolerance need")
        examples = dataclasses.replace(examples, has_weights=False)
    if settings.tolerance is not None and not examples.measured:
        raise ValueError("tolerance needs example arguments with values, not only shapes")
    return examples


def _warn(graph: Graph, settings: Inference, report: Report, left_in_float: set[str]) -> None:
    """Issues the stages' warnings and the report's. The user has been told of the paths in `left_in_float`."""
    for event in graph.events:
        if event.level in ("warning", "error"):
            warn(event.message)
    report.warn()
    if not any(event.id == "audit.nothing" for event in graph.events):
        warn_of_floats(report, wanted_in_float(graph, settings) | left_in_float)


def _patterns(graph: Graph) -> Sequence[str]:
    """Returns the patterns to fuse, of which there are none without `stages.fuse`."""
    return graph.settings.get("fuse", {}).get("patterns", ())


def _jitted(graph: Graph, fn: Callable[..., Any], statics: Statics, **options: Any) -> PackedFunction:
    activations = stages.inference_settings(graph).activations
    return PackedFunction(fn, activations, statics, prepare=_cast_back(graph), **options)


def _donated(program: Program, settings: Inference) -> Statics:
    """Returns the arguments that the settings donate. The example must have each of them, and not as a static one."""
    given = [Statics.of(program.fn, number, ()) for number in settings.donate_argnums]
    given += [Statics.of(program.fn, (), name) for name in settings.donate_argnames]
    for label, argument in zip((*settings.donate_argnums, *settings.donate_argnames), given, strict=True):
        if not (
            argument.names & program.kwargs.keys() or any(number <= len(program.args) for number in argument.numbers)
        ):
            raise ValueError(f"argument {label!r} is to be donated, and the example has none such")
        if argument.names & program.statics.names or argument.numbers & program.statics.numbers:
            raise ValueError(f"argument {label!r} cannot be both static and donated")
    return Statics.of(program.fn, settings.donate_argnums, settings.donate_argnames)


def _cast_back(graph: Graph) -> Callable[[tuple[Any, ...], Any], dict[str, Any]] | None:
    """Returns a `prepare` hook that casts weights stored in another float dtype back to the function's dtype."""
    plan = graph.plan
    dtypes = {parameter.path: parameter.dtype for parameter in graph.parameters if plan.get(parameter.path) in CASTS}
    return functools.partial(_cast, dtypes) if dtypes else None


def _cast(dtypes: Mapping[str, str], args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
    arrays = trees.arrays_by_path(args[0])
    return {path: x.astype(dtypes[path]) for path, x in arrays.items() if path in dtypes and not is_packed(x)}


def _check_params(graph: Graph, given: Mapping[str, Any]) -> None:
    problem = "the params do not fit the graph"
    trees.check_shapes(problem, given, {parameter.path: parameter for parameter in graph.parameters})
    for parameter in graph.parameters:
        leaf = given[parameter.path]
        kind = leaf.format if is_packed(leaf) else str(compute_dtype(leaf))
        expected = parameter.packed or parameter.dtype
        if kind != expected:
            raise ValueError(f"{problem}: {printable(parameter.path)} is {kind}, not {expected}")
