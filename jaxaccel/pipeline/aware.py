"""`quantization_aware`: training any function with the rounded weights that it will be packed to."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxaccel.display.terminal import warn
from jaxaccel.formats import trees
from jaxaccel.formats.rounding import round_as
from jaxaccel.formats.spec import FITTED, FittedFormat
from jaxaccel.pipeline.trace import trace_graph
from jaxaccel.tracing.function import PackedFunction


def ternary_aware(fn: Callable[..., Any], *, exclude: str | Iterable[str] = ()) -> Callable[..., Any]:
    """Makes a function round its weights to ternary in every call, as `TernaryLinear` does.

    This is `quantization_aware(fn, "ternary", exclude=exclude)`.

    Args:
      fn: a function of the parameters, called as `fn(params, *args, **kwargs)`.
      exclude: globs of the paths of weights that are not to be rounded.

    Returns:
      A function with the signature of `fn`. It raises `ValueError` if a glob in `exclude` matches no parameter.

    Raises:
      TypeError: if a glob is not a string.

    Examples:
      >>> import jax, jax.numpy as jnp, jaxaccel as ja
      >>> model = ternary_aware(lambda params, x: x @ params["w"])
      >>> params = {"w": jax.random.normal(jax.random.key(0), (256, 128))}
      >>> fast, packed = ja.accelerate(model, params, jnp.ones((1, 256)))
      >>> packed["w"].format, fast.report.output_error < 1e-5
      ('ternary', True)
    """
    return quantization_aware(fn, "ternary", exclude=exclude)


def quantization_aware(
    fn: Callable[..., Any], format: FittedFormat, *, exclude: str | Iterable[str] = ()
) -> Callable[..., Any]:
    """Makes a function round its weights to a packed format in every call, for quantization-aware training.

    Every weight that `accelerate` could pack is rounded, except embedding tables. Gradients pass straight through the
    rounding. After training, pass this function to `accelerate` in place of `fn`, so that it packs the trained values.

    Args:
      fn: a function of the parameters, called as `fn(params, *args, **kwargs)`.
      format: any format that `quantize` makes.
      exclude: globs of the paths of weights that are not to be rounded.

    Returns:
      A function with the signature of `fn`. It raises `ValueError` if a glob in `exclude` matches no parameter.

    Raises:
      ValueError: if the format is unknown.
      TypeError: if a glob is not a string.
    """
    if not isinstance(format, str) or format not in FITTED:
        raise ValueError(f"quantization_aware: unknown format {format!r}; the formats are {', '.join(FITTED)}")
    globs = trees.as_globs("exclude", exclude)

    def rounded(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the rounded weights of one call, by path."""
        static_argnums = [number for number, x in enumerate(args) if number and isinstance(x, int | float)]
        static_argnames = [name for name, x in kwargs.items() if isinstance(x, int | float)]
        graph = trace_graph(fn, *args, kwargs=kwargs, static_argnums=static_argnums, static_argnames=static_argnames)
        weights = trees.arrays_by_path(args[0])
        skipped = {node.path for node in graph.nodes if node.kind == "lookup"}
        for glob in globs:
            skipped.update(trees.matching(glob, list(weights)))
        splits = {p.path: p.split for p in graph.parameters if p.split and p.path not in skipped}
        if not splits:
            warn(f"found no weight to round to {format}; stages.audit says why")
        done = {p.path for p in graph.parameters if p.packed or p.rounded}
        return {path: round_as(weights[path], format, split) for path, split in splits.items() if path not in done}

    return PackedFunction(fn, None, None, prepare=rounded).like(fn)
