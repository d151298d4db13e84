"""`accelerate`: tracing, planning and building in one call, for a function of its parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
from flax import linen, nnx

from jaxaccel.formats import trees
from jaxaccel.formats.spec import Activations
from jaxaccel.pipeline import keras
from jaxaccel.pipeline.accelerated import Accelerated
from jaxaccel.pipeline.build import build_inference
from jaxaccel.pipeline.graph import Params
from jaxaccel.pipeline.presets import explains_unknown_settings, inference_pipeline
from jaxaccel.pipeline.settings import Weights
from jaxaccel.pipeline.trace import trace_graph

USAGE = (
    "call accelerate_module(model, x) for NNX and Keras, accelerate(model.apply, variables, x) for Linen, and "
    "accelerate(lambda model, x: model(x), model, x) for Equinox"
)


@explains_unknown_settings
def accelerate(
    fn: Callable[..., Any],
    params: Params,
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
    kwargs: Mapping[str, Any] | None = None,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
    donate_argnums: int | Iterable[int] = (),
    donate_argnames: str | Iterable[str] = (),
) -> tuple[Accelerated, Any]:
    """Packs the weights of `fn(params, *args, **kwargs)`, and makes a jitted function that runs on them.

    This is `trace_graph`, `inference_pipeline` and `build_inference` in one call.

    Args:
      fn: a function of the parameters, in plain JAX or any library.
      params: its first argument, which is not modified. Packed parameters keep the settings that they were made with.
      *example_args: its other arguments. The error is measured on them, so they should be typical.
      weights: a packed format such as `"int4"`, a float dtype to store the weights in, or `"auto"`. That picks ternary
        where it is lossless and int8 elsewhere, and keeps the output's error on the example under 5%. On a CPU without
        the native kernels, `"auto"` packs nothing.
      rules: maps a glob over parameter paths, such as `"layers/*/down"`, to the format of the matches, or to None to
        leave them as they are. The first rule that matches wins.
      exclude: globs of parameters to leave as they are, whatever the rules say.
      activations: `"int8"` rounds the inputs of every packed weight, and `"float"` those of none. By default they are
        rounded except where that costs too much accuracy.
      tolerance: the largest relative error of the output, whatever formats were named. The weights that cause the most
        error get float activations or finer formats until it holds.
      calibration: tuples of arguments like `example_args`, to round the weights against. One in eight is held out to
        measure the error on.
      max_bytes: a size for all the parameters. Each weight that no rule names gets the format that minimizes the
        output's error within it.
      batch_size: runs batches of any length in chunks of this size, through one compiled program. By default packed
        parameters keep the one that they were made with.
      batch_axes: the batch axis of every argument after the parameters, or an axis or None for each positional one.
        The default is 0.
      fuse: whether to replace attention, norms and the operations around each product with native calls.
      kwargs: the example's keyword arguments.
      static_argnums: as for `jax.jit`, with `params` as number 0.
      static_argnames: as for `jax.jit`.
      donate_argnums: as for `jax.jit`, with `params` as number 0. A donated cache is updated in place. Of the
        parameters, only the NNX variables that a call replaces are donated.
      donate_argnames: as for `jax.jit`.

    Returns:
      `(fast, packed)`: the function, and the packed parameters to call it with.

    Raises:
      TypeError: if `fn` is a model rather than a function, a keyword is not a setting, or a setting has the wrong type.
      ValueError: if a setting is invalid or contradicts another, a glob matches no parameter, `tolerance` or
        `max_bytes` cannot be met, or the rows of a batch affect each other under `batch_size`.

    Examples:
      >>> import jax.numpy as jnp
      >>> params = {"w": jnp.ones((256, 128))}
      >>> x = jnp.ones((1, 256))
      >>> fast, packed = accelerate(lambda p, x: (x @ p["w"]).sum(), params, x)
      >>> packed["w"].format, float(fast(packed, x))
      ('ternary', 32768.0)
    """
    # In `accelerate(model, x)`, it is `x` that would be packed.
    holds_arrays = not isinstance(fn, jax.tree_util.Partial) and any(map(trees.is_array, jax.tree.leaves(fn)))
    is_model = isinstance(fn, nnx.Module | linen.Module) or keras.is_keras_layer(fn)
    if is_model or (holds_arrays and not (example_args or kwargs)):
        raise TypeError(f"accelerate takes a function of the parameters, not a {type(fn).__name__}; {USAGE}")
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
    graph = trace_graph(
        fn, params, *example_args, kwargs=kwargs, static_argnums=static_argnums, static_argnames=static_argnames
    )
    return build_inference(pipeline(graph), params)
