"""Building a fast function and its packed parameters from a graph."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from flax import linen, nnx
from jax.extend.backend import get_default_device

from jaxaccel.calibration.examples import Data, Example
from jaxaccel.display.terminal import printable, warn
from jaxaccel.formats import trees
from jaxaccel.formats.array import is_packed
from jaxaccel.formats.floats import compute_dtype
from jaxaccel.formats.settings import TreeSettings
from jaxaccel.formats.variables import with_float_weights, with_plain_variables
from jaxaccel.pipeline import example, keras, stages
from jaxaccel.pipeline.accelerated import Accelerated
from jaxaccel.pipeline.batching import Batcher
from jaxaccel.pipeline.fitting import Fitter
from jaxaccel.pipeline.graph import Graph, Program
from jaxaccel.pipeline.packed_tree import TreePacker, saved_settings
from jaxaccel.pipeline.planning import wanted_in_float
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.report import pooled
from jaxaccel.pipeline.settings import CASTS, Inference
from jaxaccel.pipeline.trace import trace_graph
from jaxaccel.pipeline.without_kernels import with_floats_if_faster
from jaxaccel.tracing.calls import Statics
from jaxaccel.tracing.function import PackedFunction

USAGE = (
    "call accelerate_module(model, x) for NNX and Keras, accelerate(model.apply, variables, x) for Linen, and "
    "accelerate(lambda model, x: model(x), model, x) for Equinox"
)


class Further:
    """Another function of a graph's parameters, with its example. The graph must hold its uses of them too."""

    def __init__(self, graph: Graph, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        self.args = args
        self.plain = _jitted(graph, fn, Statics())
        self.fused = _jitted(graph, fn, Statics(), patterns=graph.settings.get("fuse", {}).get("patterns", ()))


def accelerate(
    fn: Callable[..., Any],
    params: Any,
    *example_args: Any,
    weights: str = "auto",
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    calibration: Iterable[Any] | None = None,
    **settings: Any,
) -> tuple[Accelerated, Any]:
    """Packs the weights of `fn(params, *args, **kwargs)`, and makes a jitted function that runs on them.

    This is `trace_graph`, `inference_pipeline(weights, **settings)` and `build_inference` in one.

    Args:
      fn: a function of the parameters, in plain JAX or any library.
      params: its first argument, which is left as it is. Packed parameters keep the settings that they were made with.
      *example_args: its other arguments. The error is measured on them, so they should be typical.
      weights: a format. With `"auto"`, the error of the output on the example is held under 5%. On a CPU without
        the native kernels, `"auto"` packs nothing.
      kwargs: the example's keyword arguments.
      static_argnums: as for `jax.jit`, with `params` as number 0.
      static_argnames: as for `jax.jit`.
      calibration: tuples of arguments like `example_args`, to round the weights against. See `stages.calibrate`.
      **settings: those of `stages.inference`, such as `max_bytes`, and `fuse=False` to run every equation on its own.

    Returns:
      The function, and the packed parameters that it takes.

    >>> import jax.numpy as jnp
    >>> params, x = {"w": jnp.ones((256, 128))}, jnp.ones((1, 256))
    >>> fast, packed = accelerate(lambda p, x: (x @ p["w"]).sum(), params, x)
    >>> packed["w"].format, float(fast(packed, x))
    ('ternary', 32768.0)
    """
    # In `accelerate(model, x)`, it is `x` that would be packed.
    holds_arrays = not isinstance(fn, jax.tree_util.Partial) and any(map(trees.is_array, jax.tree.leaves(fn)))
    is_model = isinstance(fn, nnx.Module | linen.Module) or keras.is_keras_layer(fn)
    if is_model or (holds_arrays and not (example_args or kwargs)):
        raise TypeError(f"accelerate takes a function of the parameters, not a {type(fn).__name__}; {USAGE}")
    pipeline = inference_pipeline(weights, calibration=calibration, **settings)
    statics: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    return build(pipeline(trace_graph(fn, params, *example_args, kwargs=kwargs, **statics)), params)


def build_inference(graph: Graph, params: Any) -> tuple[Accelerated, Any]:
    """Packs `params` by the graph's plan, and makes the function that takes them.

    Args:
      graph: from `trace_graph` and `stages.inference`. If its example has values, the function is run on it.
      params: with the paths, shapes and dtypes that the graph was traced for. It is left as it is.

    Returns:
      The function, and the packed parameters that it takes.
    """
    return build(graph, params)


def build(graph: Graph, params: Any, further: Sequence[Further] = ()) -> tuple[Accelerated, Any]:
    """For the public builders to call directly, so that warnings point at their caller.

    `further` are other functions of the same parameters, whose errors count too.
    """
    settings = stages.inference_settings(graph)
    program = graph.program
    given = trees.arrays_by_path(with_float_weights(params))
    _check_fit(graph, given)
    own = Example("the example", program.args, program.kwargs)
    data = Data.of(own, graph.calibration.items if graph.calibration else (), program.statics)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(given)):
        if data.fit or settings.max_bytes is not None or settings.tolerance is not None:
            raise TypeError("the parameters have shapes but no values, which calibration, max_bytes and tolerance need")
        data = dataclasses.replace(data, has_weights=False)
    if settings.tolerance is not None and not data.measured:
        raise ValueError("tolerance needs example arguments with values, not only shapes")

    planned = graph.plan.keys()
    graph = with_floats_if_faster(graph, get_default_device())
    left_in_float = planned - graph.plan.keys()
    patterns = graph.settings.get("fuse", {}).get("patterns", ())
    unfused = functools.partial(_jitted, graph, program.fn, program.statics)
    donate = _donated(program, settings)
    function = unfused(patterns=patterns, donate=donate)
    plain = unfused() if patterns else function
    carried = saved_settings(given)
    if settings.batch_size is not None:
        carried = TreeSettings(batch_size=settings.batch_size, batch_axes=settings.batch_axes)
    batcher = None
    if carried.batch_size is not None:
        try:
            batcher = Batcher(plain, program, params, carried.batch_size, carried.batch_axes).around(function)
        except ValueError as error:
            if settings.batch_size is not None:
                raise
            warn(f"batches run whole, though the parameters were packed with a batch_size: {error}")

    def bind(call: Example, values: Mapping[str, Any], fused: bool) -> Callable[[], Any]:
        changed = with_plain_variables(params, values)
        chosen = function if fused else plain
        if batcher:
            return functools.partial(batcher.around(chosen), changed, (call.args, dict(call.kwargs)))
        return functools.partial(chosen.pure, changed, *call.args, **call.kwargs)

    def bind_measured(values: Mapping[str, Any], fused: bool) -> Callable[[], Any]:
        def run() -> list[Any]:
            changed = with_plain_variables(params, values)
            results = [pooled([bind(call, values, fused)() for call in group]) for group in data.measured]
            return results + [(other.fused if fused else other.plain).pure(changed, *other.args) for other in further]

        return run

    packer = TreePacker(graph, given, carried)
    fitter = Fitter(graph, params, packer, progress=None)
    if settings.max_bytes is not None:
        fitter.choose_formats(data.fit or data.own_with_values)
    if data.fit:
        packer.adopt(fitter.calibrate(data.fit, data.held_out)[0])
    graph = fitter.graph
    timed = functools.partial(bind, data.timed)
    error_of = None if not data.measured else bind_measured if data.fit or further else timed
    outcome = example.choose(graph, settings, packer, error_of, timed)
    report = dataclasses.replace(outcome.report, held_out=len(data.held_out))
    if settings.max_bytes is not None and report.bytes_after > settings.max_bytes:
        raise ValueError(
            f"the tolerance was met only in {report.bytes_after} bytes, which is over "
            f"max_bytes={settings.max_bytes}; raise one of them"
        )
    for event in graph.events:
        if event.level in ("warning", "error"):
            warn(event.message)
    report.warn()
    if not any(event.id == "audit.nothing" for event in graph.events):
        report.warn_of_floats(wanted_in_float(graph, settings) | left_in_float)
    if outcome.is_blind:
        warn("the example's output does not depend on the packed weights, so it shows no error")
    # A call would otherwise delete the arrays that the packed tree shares with `params`.
    shared = [path for path, x in outcome.values.items() if x is given[path]]
    donated = {*program.donated, *(shared if 0 in donate.numbers else ())}
    copies = {path: jax.tree.map(lambda x: x.copy(), outcome.values[path]) for path in donated}
    packed = with_plain_variables(params, outcome.values | copies)
    call = program.args, dict(program.kwargs)
    args, kwargs = batcher.piece(call) if batcher else call
    fusions = function.fusions(packed, *args, **kwargs) if patterns or 0 in donate.numbers else ()
    if 0 in donate.numbers and not function.donates:
        raise ValueError("of the parameters, only NNX variables that a call replaces can be donated, and it has none")
    return Accelerated(function, batcher, graph, dataclasses.replace(report, fusions=fusions)), packed


def _jitted(graph: Graph, fn: Callable[..., Any], statics: Statics, **options: Any) -> PackedFunction:
    return PackedFunction(
        fn, stages.inference_settings(graph).activations, statics, prepare=_cast_back(graph), **options
    )


def _donated(program: Program, settings: Inference) -> Statics:
    """Returns the arguments that the settings donate. The example must have each of them, and not as a static one."""
    given = [Statics.of(program.fn, number, ()) for number in settings.donate_argnums]
    given += [Statics.of(program.fn, (), name) for name in settings.donate_argnames]
    for spelled, own in zip((*settings.donate_argnums, *settings.donate_argnames), given, strict=True):
        if not (own.names & program.kwargs.keys() or any(number <= len(program.args) for number in own.numbers)):
            raise ValueError(f"argument {spelled!r} is to be donated, and the example has none such")
        if own.names & program.statics.names or own.numbers & program.statics.numbers:
            raise ValueError(f"argument {spelled!r} cannot be both static and donated")
    return Statics.of(program.fn, settings.donate_argnums, settings.donate_argnames)


def _cast_back(graph: Graph) -> Callable[[tuple[Any, ...], Any], dict[str, Any]] | None:
    """Returns a `prepare` that gives a cast weight the function's dtype, also if a call passes it as a plain array."""
    plan = graph.plan
    dtypes = {parameter.path: parameter.dtype for parameter in graph.parameters if plan.get(parameter.path) in CASTS}
    return functools.partial(_cast, dtypes) if dtypes else None


def _cast(dtypes: Mapping[str, str], args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
    arrays = trees.arrays_by_path(args[0])
    return {path: x.astype(dtypes[path]) for path, x in arrays.items() if path in dtypes and not is_packed(x)}


def _check_fit(graph: Graph, given: Mapping[str, Any]) -> None:
    problem = "the params do not fit the graph"
    trees.check_shapes(problem, given, {parameter.path: parameter for parameter in graph.parameters})
    for parameter in graph.parameters:
        leaf = given[parameter.path]
        kind = leaf.format if is_packed(leaf) else str(compute_dtype(leaf))
        expected = parameter.packed or parameter.dtype
        if kind != expected:
            raise ValueError(f"{problem}: {printable(parameter.path)} is {kind}, not {expected}")
