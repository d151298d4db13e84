"""Keeping the default from being slower than float on a CPU that has no native kernels."""

from typing import Any

from jaxaccel.display.terminal import warn
from jaxaccel.kernels.cpu import library
from jaxaccel.pipeline import stages
from jaxaccel.pipeline.graph import FORMAT, REASON, Graph

NOTE = "without the native kernels, it can be slower packed than in float"


def lacks_kernels(device: Any) -> bool:
    """Returns whether the device is a CPU on which XLA has to unpack every packed weight at each call."""
    return device.platform == "cpu" and library.why_unavailable() is not None


def with_floats_if_faster(graph: Graph, device: Any) -> Graph:
    """Leaves the weights that `"auto"` would pack in float, with a warning, if the device lacks kernels.

    A size budget, calibration or int8 activations ask for packing explicitly, so their plan is not changed.

    Args:
      graph: the graph after `stages.inference`.
      device: the device that the weights will be multiplied on.

    Returns:
      The graph with that plan.
    """
    settings = stages.inference_settings(graph)
    asks_for_packing = settings.max_bytes is not None or graph.calibration is not None or settings.activations == "int8"
    paths = {path for path, format in graph.plan.items() if format == "auto"}
    if asks_for_packing or settings.weights != "auto" or not paths or not lacks_kernels(device):
        return graph
    warn(
        f"{library.why_unavailable()}. Until then weights='auto' packs nothing, as that can be slower than float32; "
        "to save memory, name a format such as 'int8_channel', which XLA multiplies in integers"
    )
    floats = {FORMAT: None, REASON: NOTE}
    return graph.replace(nodes=[node.with_metadata(floats) if node.path in paths else node for node in graph.nodes])
