"""Joining stages, and the usual chains of them."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from jaxaccel.pipeline import stages
from jaxaccel.pipeline.graph import Graph
from jaxaccel.pipeline.stages import Stage
from jaxaccel.tracing.function import patterns_for
from jaxaccel.training.exchange import check_share


def chain(*steps: Stage) -> Stage:
    """One stage that runs these in order. Any function from `Graph` to `Graph` is a stage."""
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


def inference_pipeline(
    weights: str = "auto", *, fuse: bool = True, calibration: Iterable[Any] | None = None, **settings: Any
) -> Stage:
    """`validate`, `inference` with these settings, `fuse` with every pattern or none, `audit` and `fingerprint`.

    With `calibration`, `calibrate` on those examples comes after `fuse`.
    """
    _check_names(stages.inference, settings)
    planning = [stages.inference(weights, **settings), stages.fuse(patterns_for(fuse))]
    if calibration is not None:
        planning.append(stages.calibrate(calibration))
    return chain(stages.validate(), *planning, stages.audit(), stages.fingerprint())


def training_pipeline(ratio: float, **settings: Any) -> Stage:
    """`validate`, `training` with the best measured recipe for this ratio, and `fingerprint`.

    That is PowerSGD above 0.2, and rotated codes down to 0.06. Below, it is ternary codes over local steps with
    `catch_up`, whose period leaves each exchange about 4% of the gradient's bytes.

    Args:
      ratio: the share of the float32 gradient's bytes that a worker may send per step.
      **settings: those of `stages.training`. Giving `method` or `local_steps` sets the recipe aside.

    Returns:
      A stage.
    """
    check_share("ratio", ratio)
    _check_names(stages.training, settings)
    if ratio <= 0.2 and not settings.keys() & {"method", "local_steps"}:
        local = {"method": "ternary", "local_steps": round(0.04 / float(ratio)), "catch_up": True}
        settings = (local if ratio < 0.06 else {"method": "rotated"}) | settings
    return chain(stages.validate(), stages.training(ratio, **settings), stages.fingerprint())


def _check_names(stage: Callable[..., Stage], settings: Mapping[str, Any]) -> None:
    known = inspect.signature(stage).parameters
    if unknown := settings.keys() - known:
        raise TypeError(
            f"unknown setting {min(unknown)!r}; choose from {', '.join(known)}. The keyword arguments of a function "
            "that is traced go in kwargs="
        )
