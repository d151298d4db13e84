"""`chain`, which joins stages, and the standard pipelines for inference and for training."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, TypeVar, cast

from jaxaccel.formats.spec import Activations
from jaxaccel.pipeline import stages
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.settings import Weights
from jaxaccel.pipeline.stages import Stage
from jaxaccel.tracing.function import patterns_for
from jaxaccel.tracing.fusion.replace import Pattern
from jaxaccel.training.exchange import Method, check_fraction
from jaxaccel.training.precision import HalfPrecision

_P = ParamSpec("_P")
_R = TypeVar("_R")


def explains_unknown_settings(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes the error for an unknown keyword list the settings, and say where the traced function's keywords go."""
    parameters = inspect.signature(function).parameters
    optional = [name for name, parameter in parameters.items() if parameter.default is not parameter.empty]

    @functools.wraps(function)
    def checked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if unknown := kwargs.keys() - parameters.keys():
            raise TypeError(
                f"unknown setting {min(unknown)!r}; choose from {', '.join(optional)}. The keyword arguments of a "
                "function that is traced go in kwargs="
            )
        return function(*args, **kwargs)

    return checked


def chain(*steps: Stage) -> Stage:
    """Joins stages into one.

    Args:
      *steps: the stages. Any function from `Graph` to `Graph` is one.

    Returns:
      A stage that runs them in order.

    Raises:
      TypeError: if a step is not callable, or is a function of `stages` that has not been called.
    """
    for step in steps:
        if not callable(step):
            raise TypeError(f"chain: a stage is a function from Graph to Graph, not a {type(step).__name__}")
        if any(step is getattr(stages, name) for name in stages.__all__):
            raise TypeError(f"chain: stages.{step.__name__} makes a stage, so it must be called first")

    def chained(graph: Graph) -> Graph:
        if not isinstance(graph, Graph):
            raise TypeError(f"a stage takes the Graph from trace_graph, not a {type(graph).__name__}")
        for step in steps:
            graph = step(graph)
            if not isinstance(graph, Graph):
                raise TypeError(
                    f"the stage {getattr(step, '__name__', step)} returned {type(graph).__name__}, not a Graph"
                )
        return graph

    return chained


@explains_unknown_settings
def inference_pipeline(
    weights: Weights = "auto",
    *,
    rules: Mapping[str, Weights | None] | None = None,
    exclude: str | Iterable[str] = (),
    activations: Activations | None = None,
    tolerance: float | None = None,
    calibration: Iterable[Any] | None = None,
    max_bytes: int | None = None,
    batch_size: int | None = None,
    batch_axes: int | Sequence[int | None] | None = None,
    fuse: bool = True,
    donate_argnums: int | Iterable[int] = (),
    donate_argnames: str | Iterable[str] = (),
    kv_cache: bool | None = None,
    max_seq_len: int | None = None,
) -> Stage:
    """Makes the pipeline that `accelerate` runs. See there for each setting in full.

    It chains `validate`, `inference`, `fuse`, `calibrate` if there is calibration data, `audit` and `fingerprint`.

    Args:
      weights: the format of the weights, or `"auto"`.
      rules: maps a glob over parameter paths to the format of the matches, or to None to leave them as they are.
      exclude: globs of parameters to leave as they are.
      activations: `"int8"` or `"float"` for every packed weight. By default the measured error decides.
      tolerance: the largest relative error of the output.
      calibration: examples to round the weights against, as for `stages.calibrate`.
      max_bytes: a size for all the parameters, within which the builder chooses the best formats.
      batch_size: runs batches of any length in chunks of this size.
      batch_axes: the batch axis of every argument, or an axis or None for each positional one. The default is 0.
      fuse: whether to fuse every known pattern, or none.
      donate_argnums: the positions of the arguments to donate, with the parameters as number 0.
      donate_argnames: the names of the arguments to donate.
      kv_cache: for `text_generation` only. False keeps no keys and values between tokens.
      max_seq_len: for `text_generation` only. The most tokens that a prompt and its answer may have together.

    Returns:
      A stage, whose result goes to `build_inference`.

    Raises:
      ValueError: if a setting is out of its range.
      TypeError: if `rules` is not a mapping, or a glob is not a string.
    """
    inference = stages.inference(
        weights,
        rules=rules,
        exclude=exclude,
        activations=activations,
        tolerance=tolerance,
        batch_size=batch_size,
        batch_axes=batch_axes,
        kv_cache=kv_cache,
        max_seq_len=max_seq_len,
        donate_argnums=donate_argnums,
        donate_argnames=donate_argnames,
        max_bytes=max_bytes,
    )
    patterns = cast(tuple[Pattern, ...], patterns_for(fuse))
    steps = [stages.validate(), inference, stages.fuse(patterns)]
    if calibration is not None:
        steps.append(stages.calibrate(calibration))
    return chain(*steps, stages.audit(), stages.fingerprint())


@explains_unknown_settings
def training_pipeline(
    ratio: float,
    *,
    method: Method | Literal["auto"] = "auto",
    seed: int | None = 0,
    deterministic: bool = False,
    mixed_precision: HalfPrecision | None = None,
    warmup_steps: int = 0,
    local_steps: int | Literal["auto"] | None = "auto",
    dense: str | Iterable[str] = (),
    catch_up: bool | Literal["auto"] = "auto",
    max_bytes: int | None = None,
) -> Stage:
    """Chains `validate`, `training` with the best measured recipe for this ratio, and `fingerprint`.

    The recipe is PowerSGD above a ratio of 0.2, and rotated codes down to 0.06. Below that it is ternary codes over
    local steps with `catch_up`, with a period that lets each exchange send about 4% of the gradient's bytes.

    Giving `method` or `local_steps`, even as `local_steps=None`, turns the recipe off. Whatever is then left as
    `"auto"` has its default in `stages.training`.

    Args:
      ratio: the share of the float32 gradient's bytes that a worker may send per step, in (0, 1].
      method: `"powersgd"`, `"topk"`, `"ternary"`, `"rotated"`, `"vsa"`, or a subclass of `Compressor`.
      seed: the seed of the method's random choices. None draws a new one for each step function that is built.
      deterministic: whether the same seed must produce the same bits, also on a GPU.
      mixed_precision: the dtype of the operands of matmuls and convolutions. None leaves them as they are.
      warmup_steps: how many steps at the start send the gradient uncompressed.
      local_steps: how many steps each worker takes between exchanges. None exchanges gradients in every step.
      dense: globs of parameters that are always sent uncompressed, out of the same budget.
      catch_up: as for `jaxaccel.local_steps`.
      max_bytes: a memory budget for the loss and its gradient on one worker, as for `fit_memory`.

    Returns:
      A stage, whose result goes to `build_train_step`.

    Raises:
      ValueError: if a setting is out of its range.
      TypeError: if `ratio` is an array, or a glob is not a string.
    """
    check_fraction("ratio", ratio)
    chosen = {"method": method, "local_steps": local_steps, "catch_up": catch_up}
    given: dict[str, Any] = {name: value for name, value in chosen.items() if value != "auto"}
    recipe = {} if given.keys() & {"method", "local_steps"} else _recipe(ratio)
    training = stages.training(
        ratio,
        seed=seed,
        deterministic=deterministic,
        mixed_precision=mixed_precision,
        warmup_steps=warmup_steps,
        dense=dense,
        max_bytes=max_bytes,
        **(recipe | given),
    )
    return chain(stages.validate(), training, stages.fingerprint())


def _recipe(ratio: float) -> dict[str, Any]:
    """Returns the arguments of `stages.training` that trained best at this ratio."""
    if ratio > 0.2:
        return {"method": "powersgd"}
    if ratio >= 0.06:
        return {"method": "rotated"}
    return {"method": "ternary", "local_steps": round(0.04 / float(ratio)), "catch_up": True}
