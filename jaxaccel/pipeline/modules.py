"""`accelerate_module`: `accelerate` for an NNX module, giving a module."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from flax import nnx

from jaxaccel.formats import trees
from jaxaccel.pipeline.build import USAGE, Accelerated, build
from jaxaccel.pipeline.presets import inference_pipeline
from jaxaccel.pipeline.trace import trace_graph

Module = TypeVar("Module", bound=nnx.Module)


def accelerate_module(
    module: Module,
    *example_args: Any,
    weights: str = "auto",
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    calibration: Iterable[Any] | None = None,
    **settings: Any,
) -> Module:
    """A copy of `module` with packed weights and a jitted `__call__`. The arguments are those of `accelerate`.

    The copy is of a subclass with the same attributes, so paths, `eval()` and NNX's filters work as before. Changes
    that a call makes to its variables, such as batch statistics and random counters, are carried through. Its
    attribute `accelerated` has the `report` and the `graph`.

    >>> import jax.numpy as jnp
    >>> model = accelerate_module(nnx.Linear(256, 128, rngs=nnx.Rngs(0)), jnp.ones((1, 256)), weights="int4")
    >>> model.kernel.get_value().format, model(jnp.ones((3, 256))).shape
    ('int4', (3, 128))
    """
    if not isinstance(module, nnx.Module) or not callable(module):
        raise TypeError(
            f"accelerate_module needs a callable nnx.Module, and this {type(module).__name__} is none; {USAGE}"
        )
    trees.check_acyclic(module)
    plain = getattr(type(module), "_plain_class", type(module))
    pipeline = inference_pipeline(weights, calibration=calibration, **settings)
    statics: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    # The copy has the subclass from the start, so the program that is compiled for the report serves its calls.
    copy = nnx.clone(module)
    subclass = _subclass(plain)
    object.__setattr__(copy, "__class__", subclass)
    graph = trace_graph(plain.__call__, copy, *example_args, kwargs=kwargs, **statics)
    subclass.accelerated, packed = build(pipeline(graph), copy)
    return packed


def _subclass(plain: type) -> Any:
    class Subclass(plain):
        _plain_class = plain
        accelerated: Accelerated

        @functools.wraps(plain.__call__)
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return type(self).accelerated(self, *args, **kwargs)

    Subclass.__name__ = Subclass.__qualname__ = f"Accelerated{plain.__name__}"
    return Subclass
