"""`quantization_aware`: any function, trained with the rounded weights that it will be packed to."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxaccel.display.terminal import warn
from jaxaccel.formats import trees
from jaxaccel.formats.rounding import round_as
from jaxaccel.formats.spec import FITTED
from jaxaccel.pipeline.trace import trace_graph
from jaxaccel.tracing.function import PackedFunction


def ternary_aware(fn: Callable[..., Any], *, exclude: str | Iterable[str] = ()) -> Callable[..., Any]:
    """`fn(params, *args, **kwargs)`, with its weights rounded as in `TernaryLinear`.

    This is `quantization_aware(fn, "ternary", exclude=exclude)`.

    >>> import jax, jax.numpy as jnp, jaxaccel as ja
    >>> model = ternary_aware(lambda params, x: x @ params["w"])
    >>> params, x = {"w": jax.random.normal(jax.random.key(0), (256, 128))}, jnp.ones((1, 256))
    >>> fast, packed = ja.accelerate(model, params, x)
    >>> packed["w"].format, fast.report.output_error < 1e-5
    ('ternary', True)
    """
    return quantization_aware(fn, "ternary", exclude=exclude)


def quantization_aware(fn: Callable[..., Any], format: str, *, exclude: str | Iterable[str] = ()) -> Callable[..., Any]:
    """`fn(params, *args, **kwargs)`, with its weights rounded to a packed format in every call.

    That holds for each weight that `accelerate` could pack, but for embedding tables. Gradients pass straight through
    the rounding. After training, pass this function, not `fn`, to `accelerate`: it packs the values that were trained.

    Args:
      fn: a function of the parameters.
      format: any that `quantize` makes.
      exclude: globs of the paths of weights that are not to be rounded.

    Returns:
      A function with the signature of `fn`.
    """
    if not isinstance(format, str) or format not in FITTED:
        raise ValueError(f"quantization_aware: unknown format {format!r}; the formats are {', '.join(FITTED)}")
    globs = trees.as_globs(exclude)

    def rounded(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        fixed = [number for number, x in enumerate(args) if number and isinstance(x, int | float)]
        named = [name for name, x in kwargs.items() if isinstance(x, int | float)]
        graph = trace_graph(fn, *args, kwargs=kwargs, static_argnums=fixed, static_argnames=named)
        weights = trees.arrays_by_path(args[0])
        left = {node.path for node in graph.nodes if node.kind == "lookup"}
        left.update(*(trees.matching(glob, list(weights)) for glob in globs))
        splits = {p.path: p.split for p in graph.parameters if p.split and p.path not in left}
        if not splits:
            warn(f"found no weight to round to {format}; stages.audit says why")
        done = {p.path for p in graph.parameters if p.packed or p.rounded}
        return {path: round_as(weights[path], format, split) for path, split in splits.items() if path not in done}

    return PackedFunction(fn, None, None, prepare=rounded).like(fn)
