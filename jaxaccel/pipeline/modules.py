"""`accelerate_module`: `accelerate` for an NNX module or a Keras model, whose result is called like the model."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, overload

import jax
from flax import nnx

from jaxaccel.formats import trees
from jaxaccel.formats.spec import Activations
from jaxaccel.pipeline import keras, stages, subclasses
from jaxaccel.pipeline.accelerated import Accelerated
from jaxaccel.pipeline.build import ExtraMethod, build
from jaxaccel.pipeline.functions import USAGE
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.presets import explains_unknown_settings, inference_pipeline
from jaxaccel.pipeline.settings import CASTS, Weights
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
        """Runs the model for inference.

        Args:
          *args: the Keras model's positional arguments.
          **kwargs: its keyword arguments.

        Returns:
          The model's result, up to the error of packing.

        Raises:
          ValueError: if `training=True` is passed.
        """
        return self.accelerated(self.params, *args, **kwargs)

    def __repr__(self) -> str:
        return f"AcceleratedKerasModel({self.accelerated.report.table().title})"


@overload
def accelerate_module(
    module: Module,
    *example_args: Any,
    weights: Weights = ...,
    rules: Mapping[str, Weights | None] | None = ...,
    exclude: str | Iterable[str] = ...,
    activations: Activations | None = ...,
    tolerance: float | None = ...,
    calibration: Iterable[Sequence[Any]] | None = ...,
    max_bytes: int | None = ...,
    batch_size: int | None = ...,
    batch_axes: int | Sequence[int | None] | None = ...,
    fuse: bool = ...,
    methods: Mapping[str, Sequence[Any]] | None = ...,
    kwargs: Mapping[str, Any] | None = ...,
    static_argnums: int | Iterable[int] = ...,
    static_argnames: str | Iterable[str] = ...,
    donate_argnums: int | Iterable[int] = ...,
    donate_argnames: str | Iterable[str] = ...,
) -> Module: ...
@overload
def accelerate_module(
    module: Any,
    *example_args: Any,
    weights: Weights = ...,
    rules: Mapping[str, Weights | None] | None = ...,
    exclude: str | Iterable[str] = ...,
    activations: Activations | None = ...,
    tolerance: float | None = ...,
    calibration: Iterable[Sequence[Any]] | None = ...,
    max_bytes: int | None = ...,
    batch_size: int | None = ...,
    batch_axes: int | Sequence[int | None] | None = ...,
    fuse: bool = ...,
    kwargs: Mapping[str, Any] | None = ...,
    static_argnums: int | Iterable[int] = ...,
    static_argnames: str | Iterable[str] = ...,
    donate_argnums: int | Iterable[int] = ...,
    donate_argnames: str | Iterable[str] = ...,
) -> AcceleratedKerasModel: ...
@explains_unknown_settings
def accelerate_module(
    module: Any,
    *example_args: Any,
    weights: Weights = "auto",
    rules: Mapping[str, Weights | None] | None = None,
    exclude: str | Iterable[str] = (),
    activations: Activations | None = None,
    tolerance: float | None = None,
    calibration: Iterable[Sequence[Any]] | None = None,
    max_bytes: int | None = None,
    batch_size: int | None = None,
    batch_axes: int | Sequence[int | None] | None = None,
    fuse: bool = True,
    methods: Mapping[str, Sequence[Any]] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    donate_argnames: str | Iterable[str] = (),
) -> Any:
    """Copies a model with packed weights and a jitted `__call__`. See `accelerate` for each setting in full.

    The copy of an NNX module is of a subclass with the same attributes, so paths, `eval()` and NNX's filters work as
    before. Changes that a call makes to its variables, such as batch statistics and random counters, are kept. The copy
    of a Keras model can only be called, and has its packed variables in `params`.

    Args:
      module: a callable `nnx.Module`, or a Keras 3 model on the JAX back end. It is not modified.
      *example_args: typical arguments of `__call__`, on which the error is measured.
      weights: the format of the weights, or `"auto"`.
      rules: maps a glob over parameter paths to the format of the matches, or to None to leave them as they are.
      exclude: globs of parameters to leave as they are.
      activations: `"int8"` or `"float"` for every packed weight. By default the measured error decides.
      tolerance: the largest relative error of the output.
      calibration: tuples of arguments like `example_args`, to round the weights against.
      max_bytes: a size for all the parameters, within which the best formats are chosen.
      batch_size: makes `__call__` run batches of any length in chunks of this size.
      batch_axes: the batch axis of every argument, or an axis or None for each positional one. The default is 0.
      fuse: whether to replace attention, norms and the operations around each product with native calls.
      methods: further methods of an NNX module to jit, by name, each with a tuple of example arguments. The weights
        that they use are packed too, and their errors count.
      kwargs: the example's keyword arguments.
      static_argnums: as for `jax.jit`, for `__call__` with the module as number 0.
      static_argnames: as for `jax.jit`.
      donate_argnums: as for `jax.jit`. Number 0 donates the module's variables that a call replaces, such as caches.
      donate_argnames: as for `jax.jit`.

    Returns:
      The copy. Its attribute `accelerated` has the `report` and the `graph`.

    Raises:
      TypeError: if the model is of another kind, or an example in `methods` is not a tuple with values.
      ValueError: if a name in `methods` is no method, or for the reasons that `accelerate` has.

    Examples:
      >>> import jax.numpy as jnp
      >>> model = accelerate_module(nnx.Linear(256, 128, rngs=nnx.Rngs(0)), jnp.ones((1, 256)), weights="int4")
      >>> model.kernel.get_value().format, model(jnp.ones((3, 256))).shape
      ('int4', (3, 128))
    """
    pipeline = inference_pipeline(
        weights,
        rules=rules,
        exclude=exclude,
        activations=activations,
        tolerance=tolerance,
        calibration=calibration,
        max_bytes=max_bytes,
        batch_size=batch_size,
        batch_axes=batch_axes,
        fuse=fuse,
        donate_argnums=donate_argnums,
        donate_argnames=donate_argnames,
    )

    def trace(fn: Callable[..., Any], params: Any) -> Graph:
        return trace_graph(
            fn, params, *example_args, kwargs=kwargs, static_argnums=static_argnums, static_argnames=static_argnames
        )

    if keras.is_keras_layer(module):
        if methods:
            raise TypeError("methods= is for NNX modules; accelerate each part of a Keras model by itself")
        fn, params = keras.as_function(module)
        fast, packed = build(pipeline(trace(fn, params)), params)
        return AcceleratedKerasModel(fast, packed)
    if not isinstance(module, nnx.Module) or not callable(module):
        raise TypeError(
            f"accelerate_module needs a callable nnx.Module, and this {type(module).__name__} is none; {USAGE}"
        )
    trees.check_acyclic(module)
    copy = subclasses.plain_copy(module)
    user_class = type(copy)
    examples = _checked_methods(user_class, methods or {})
    call = subclasses.PlainMethod(user_class, "__call__")
    others = {name: subclasses.PlainMethod(user_class, name) for name in examples}

    @functools.wraps(user_class.__call__)
    def every_method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call(self, *args, **kwargs), [others[name](self, *examples[name]) for name in examples]

    # The graph must show every method's uses of the weights, but its function is `__call__` alone.
    graph = trace(every_method if examples else call, copy)
    graph = pipeline(graph.replace(program=dataclasses.replace(graph.program, fn=call)))
    extra = {name: ExtraMethod(graph, others[name], args) for name, args in examples.items()}
    # The copy has its final form before the build, so the program that is compiled for the report serves its calls.
    jitted = subclasses.attach(copy, ["__call__", *others], _behaviour(graph))
    fast, packed = build(graph, copy, list(extra.values()))
    jitted["__call__"] = fast
    jitted |= {name: method.fused for name, method in extra.items()}
    return packed


def _behaviour(graph: Graph) -> Hashable:
    """Returns a key that is equal for two graphs of one module if they compute the same on the same packed weights."""
    packing: dict[str, Any] = {"weights": "auto", "rules": (), "exclude": (), "tolerance": None, "max_bytes": None}
    settings = dataclasses.replace(stages.inference_settings(graph), **packing)
    plan = graph.plan
    casts = tuple((p.path, p.dtype) for p in graph.parameters if plan.get(p.path) in CASTS)
    return settings, graph.settings.get("fuse"), graph.program.statics, casts


def _checked_methods(user_class: type, methods: Mapping[str, Sequence[Any]]) -> dict[str, Sequence[Any]]:
    if not isinstance(methods, Mapping):
        raise TypeError(f"methods must map each name to example arguments, as in {{'encode': (x,)}}, not {methods!r}")
    for name, args in methods.items():
        if name == "__call__" or not inspect.isfunction(inspect.getattr_static(user_class, name, None)):
            raise ValueError(f"methods: {user_class.__name__} has no further method {name!r}")
        if not isinstance(args, tuple):
            raise TypeError(f"methods: the example of {name!r} must be a tuple of arguments, not {type(args).__name__}")
        if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(args)):
            raise TypeError(f"methods: the example of {name!r} needs values, not only shapes")
    return dict(methods)
