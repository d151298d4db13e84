"""`accelerate_module`: `accelerate` for an NNX module or a Keras model, giving one that is called like it."""

import dataclasses
import functools
import inspect
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import jax
from flax import nnx

from jaxaccel.formats import trees
from jaxaccel.pipeline import keras, stages, subclasses
from jaxaccel.pipeline.accelerated import Accelerated
from jaxaccel.pipeline.build import USAGE, Further, build
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.settings import CASTS
from jaxaccel.pipeline.trace import trace_graph

Module = TypeVar("Module", bound=nnx.Module)


class AcceleratedKerasModel:
    """Calls a Keras model for inference, on packed copies of the variables that it had when it was accelerated.

    Attributes:
      accelerated: the function of `params`, with the `report` and the `graph`.
      params: the packed variables, by their paths in Keras.
    """

    def __init__(self, accelerated: Accelerated, params: Mapping[str, Any]) -> None:
        self.accelerated = accelerated
        self.params = params

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Returns what the model does for these arguments."""
        return self.accelerated(self.params, *args, **kwargs)

    def __repr__(self) -> str:
        return f"AcceleratedKerasModel({self.accelerated.report.table().title})"


@overload
def accelerate_module(module: Module, *example_args: Any, **settings: Any) -> Module: ...
@overload
def accelerate_module(module: Any, *example_args: Any, **settings: Any) -> AcceleratedKerasModel: ...
def accelerate_module(
    module: Any,
    *example_args: Any,
    weights: str = "auto",
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    calibration: Iterable[Any] | None = None,
    methods: Mapping[str, Sequence[Any]] | None = None,
    **settings: Any,
) -> Any:
    """Returns a copy of a model with packed weights and a jitted `__call__`.

    The copy of an NNX module is of a subclass with the same attributes, so paths, `eval()` and NNX's filters work as
    before. Changes that a call makes to its variables, such as batch statistics and random counters, are carried
    through. The copy of a Keras model can only be called, and has its packed variables in `params`.

    Args:
      module: a callable `nnx.Module`, or a Keras 3 model on the JAX back end. It is left as it is.
      *example_args: as for `accelerate`, like the other arguments but `methods`. They apply to `__call__`.
      weights: a format, or `"auto"`.
      kwargs: the example's keyword arguments.
      static_argnums: as for `jax.jit`, with the module as number 0.
      static_argnames: as for `jax.jit`.
      calibration: tuples of arguments like `example_args`.
      methods: further methods of an NNX module to jit, by name, each with a tuple of example arguments. The weights
        that they use are packed too, and their errors count.
      **settings: those of `accelerate`.

    Returns:
      The copy. Its attribute `accelerated` has the `report` and the `graph`.

    >>> import jax.numpy as jnp
    >>> model = accelerate_module(nnx.Linear(256, 128, rngs=nnx.Rngs(0)), jnp.ones((1, 256)), weights="int4")
    >>> model.kernel.get_value().format, model(jnp.ones((3, 256))).shape
    ('int4', (3, 128))
    """
    pipeline = inference_pipeline(weights, calibration=calibration, **settings)
    example: dict[str, Any] = {"kwargs": kwargs, "static_argnums": static_argnums, "static_argnames": static_argnames}
    if keras.is_keras_layer(module):
        if methods:
            raise TypeError("methods= is for NNX modules; accelerate each part of a Keras model by itself")
        fn, params = keras.as_function(module)
        return AcceleratedKerasModel(*build(pipeline(trace_graph(fn, params, *example_args, **example)), params))
    if not isinstance(module, nnx.Module) or not callable(module):
        raise TypeError(
            f"accelerate_module needs a callable nnx.Module, and this {type(module).__name__} is none; {USAGE}"
        )
    trees.check_acyclic(module)
    copy = subclasses.plain_copy(module)
    plain = type(copy)
    examples = _checked_methods(plain, methods or {})
    own = {name: subclasses.PlainMethod(plain, name) for name in ("__call__", *examples)}

    @functools.wraps(plain.__call__)
    def every_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return own["__call__"](self, *args, **kwargs), [own[name](self, *examples[name]) for name in examples]

    graph = trace_graph(every_method if examples else own["__call__"], copy, *example_args, **example)
    graph = pipeline(graph.replace(program=dataclasses.replace(graph.program, fn=own["__call__"])))
    further = {name: Further(graph, own[name], args) for name, args in examples.items()}
    # The copy has its final form before the build, so the program that is compiled for the report serves its calls.
    jitted = subclasses.attach(copy, own.keys(), _behaviour(graph))
    jitted["__call__"], packed = build(graph, copy, list(further.values()))
    jitted |= {name: other.fused for name, other in further.items()}
    return packed


def _behaviour(graph: Graph) -> Hashable:
    """Returns all that tells apart the functions of two graphs of one module, given the same packed weights."""
    packing: dict[str, Any] = {"weights": "auto", "rules": (), "exclude": (), "tolerance": None, "max_bytes": None}
    settings = dataclasses.replace(stages.inference_settings(graph), **packing)
    plan = graph.plan
    casts = tuple((own.path, own.dtype) for own in graph.parameters if plan.get(own.path) in CASTS)
    return settings, graph.settings.get("fuse"), graph.program.statics, casts


def _checked_methods(plain: type, methods: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    if not isinstance(methods, Mapping):
        raise TypeError(f"methods must map each name to example arguments, as in {{'encode': (x,)}}, not {methods!r}")
    for name, args in methods.items():
        if name == "__call__" or not inspect.isfunction(inspect.getattr_static(plain, name, None)):
            raise ValueError(f"methods: {plain.__name__} has no further method {name!r}")
        if not isinstance(args, tuple):
            raise TypeError(f"methods: the example of {name!r} must be a tuple of arguments, not {type(args).__name__}")
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(args)):
            raise TypeError(f"methods: the example of {name!r} needs values, not only shapes")
    return dict(methods)
