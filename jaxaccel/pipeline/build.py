"""Building a fast function and its packed parameters from a graph."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from jaxaccel.formats import trees
from jaxaccel.formats.array import is_packed
from jaxaccel.pipeline import stages
from jaxaccel.pipeline.backoff import Packed, back_off
from jaxaccel.pipeline.batching import Batcher
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.packing import pack, reasons
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.report import Report, output_error
from jaxaccel.pipeline.settings import CASTS
from jaxaccel.pipeline.trace import trace_graph
from jaxaccel.tracing.calls import PackedFunction

USAGE = (
    "call accelerate_module(model, x) for NNX, accelerate(model.apply, variables, x) for Linen, and "
    "accelerate(lambda model, x: model(x), model, x) for Equinox"
)


class Accelerated:
    """A jitted function of packed parameters. Other shapes and static values trace it again.

    Attributes:
      graph: the graph that it was built from.
      report: each weight's format, size and error, and the error of the output.
    """

    def __init__(self, function: PackedFunction, batcher: Batcher | None, graph: Graph, report: Report) -> None:
        self._function, self._batcher, self.graph, self.report = function, batcher, graph, report

    def __call__(self, params: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._batcher(params, (args, kwargs)) if self._batcher else self._function(params, *args, **kwargs)

    def __repr__(self) -> str:
        return f"Accelerated({self.report.table().title})"

    def lower(self, params: Any, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The program that this call would run, as from `jax.jit(...).lower`."""
        args, kwargs = self._batcher.piece((args, kwargs)) if self._batcher else (args, kwargs)
        return self._function.trace(params, *args, **kwargs).lower()


def accelerate(
    fn: Callable[..., Any],
    params: Any,
    *example_args: Any,
    weights: str = "auto",
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    **settings: Any,
) -> tuple[Accelerated, Any]:
    """Packs the weights of `fn(params, *args, **kwargs)`, and makes a jitted function that runs on them.

    This is `trace_graph`, `inference_pipeline(weights, **settings)` and `build_inference` in one.

    >>> import jax.numpy as jnp
    >>> params, x = {"w": jnp.ones((256, 128))}, jnp.ones((1, 256))
    >>> fast, packed = accelerate(lambda p, x: (x @ p["w"]).sum(), params, x)
    >>> packed["w"].format, float(fast(packed, x))
    ('ternary', 32768.0)
    """
    # In `accelerate(model, x)`, it is `x` that would be packed.
    holds_arrays = not isinstance(fn, jax.tree_util.Partial) and any(map(trees.is_array, jax.tree.leaves(fn)))
    if isinstance(fn, nnx.Module | linen.Module) or (holds_arrays and not (example_args or kwargs)):
        raise TypeError(f"accelerate takes a function of the parameters, not a {type(fn).__name__}; {USAGE}")
    pipeline = inference_pipeline(weights, **settings)
    statics: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    return build(pipeline(trace_graph(fn, params, *example_args, kwargs=kwargs, **statics)), params)


def build_inference(graph: Graph, params: Any) -> tuple[Accelerated, Any]:
    """Packs `params` by the graph's plan, and gives the function that takes them. `params` is left as it is.

    If the graph's example has values, the function is run on it with float and with packed weights, for the report.
    """
    return build(graph, params)


def build(graph: Graph, params: Any) -> tuple[Accelerated, Any]:
    """For the public builders to call directly, so that warnings point at their caller."""
    settings, program = stages.inference_settings(graph), graph.program
    parameters, floats = {parameter.path: parameter for parameter in graph.parameters}, trees.arrays_by_path(params)
    _check_fit(graph, floats)
    has_example = not any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves((program.args, program.kwargs)))
    if settings.tolerance is not None and not has_example:
        raise ValueError("tolerance needs example arguments with values, not only shapes")

    dtypes = {path: parameters[path].dtype for path, format in graph.plan.items() if format in CASTS}

    def cast_back(args: tuple[Any, ...], _: Any) -> dict[str, Any]:
        """So that the function computes in the dtypes that it was written for."""
        return {path: x.astype(dtypes[path]) for path, x in trees.arrays_by_path(args[0]).items() if path in dtypes}

    function = PackedFunction(
        program.fn, settings.activations or "int8", program.statics, prepare=cast_back if dtypes else None
    )
    batcher = None
    if settings.batch_size is not None:
        batcher = Batcher(function, program, params, settings.batch_size, settings.batch_axes)

    def run(changes: Mapping[str, Any]) -> Any:
        changed = trees.with_arrays(params, changes)
        if batcher:
            return batcher(changed, (program.args, dict(program.kwargs)))
        return function.pure(changed, *program.args, **program.kwargs)

    def measure(changes: Mapping[str, Any]) -> float:
        return output_error(run(changes), expected)

    packed = _pack_all(graph, floats)
    expected = run({}) if has_example else None
    if settings.tolerance is not None:
        packed = back_off(packed, floats, parameters, measure, settings.tolerance)
    values = {path: value for path, (value, _) in packed.items()}
    report = Report(tuple(weight for _, weight in packed.values()), measure(values) if has_example else None)

    for event in graph.events:
        if event.level in ("warning", "error"):
            warnings.warn(event.message, stacklevel=3)
    report.warn(stacklevel=3)
    is_float = any(jnp.issubdtype(x.dtype, jnp.floating) for x in jax.tree.leaves(expected))
    if is_float and report.output_error == 0 and any(weight.error for weight in report.weights):
        warnings.warn("the example's output does not depend on the packed weights, so it shows no error", stacklevel=3)
    return Accelerated(function, batcher, graph, report), trees.with_arrays(params, values)


def _check_fit(graph: Graph, given: Mapping[str, Any]) -> None:
    problem = "the params do not fit the graph"
    trees.check_shapes(problem, given, {parameter.path: parameter for parameter in graph.parameters})
    for parameter in graph.parameters:
        leaf = given[parameter.path]
        kind = leaf.format if is_packed(leaf) else str(leaf.dtype)
        if kind != (parameter.packed or parameter.dtype):
            raise ValueError(f"{problem}: {parameter.path} is {kind}, not {parameter.packed or parameter.dtype}")


def _pack_all(graph: Graph, floats: Mapping[str, Any]) -> Packed:
    """One array that stands at several paths is packed once for each way that it is needed."""
    plan, notes = graph.plan, reasons(graph)
    packed: Packed = {}
    first: dict[Any, str] = {}
    for parameter in graph.parameters:
        path = parameter.path
        twin = first.setdefault((id(floats[path]), plan.get(path), parameter.split), path)
        if twin == path or path not in plan:
            packed[path] = pack(parameter, floats[path], plan.get(path), notes[path])
        else:
            value, report = packed[twin]
            packed[path] = (
                value,
                dataclasses.replace(report, path=path, bytes_before=0, bytes_after=0, note=f"it is {twin}"),
            )
    return packed
