"""Max pools over images, for the pattern of convolutions. Each becomes a maximum of slices, which XLA vectorizes."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from jax import lax

from jaxaccel.kernels.axes import transposed
from jaxaccel.tracing.fusion.flat import Graph, Match, Node

_MAX_TAPS = 9
_ORDERS: dict[tuple[int, ...], tuple[int, ...]] = {(1, 2): (0, 1, 2, 3), (2, 3): (0, 2, 3, 1)}


def find(graph: Graph) -> Iterator[Match]:
    """Yields a match for each max pool with a small window."""
    for node in graph.nodes:
        if node.name == "reduce_window_max" and (order := _channels_last(node)):
            native = functools.partial(_pool, node, order)
            yield Match("a max pool", frozenset([node]), node.inputs, node.outputs, native)


def _channels_last(node: Node) -> tuple[int, ...] | None:
    """Returns the order of axes that convolutions work in, if the node is a small, plain pool over two of four."""
    params = node.params
    window = params["window_dimensions"]
    is_plain = {*params["base_dilation"], *params["window_dilation"]} == {1} and math.prod(window) <= _MAX_TAPS
    if not (is_plain and node.outputs[0].dtype == "float32" and node.outputs[0].size and node.inputs[0].size):
        return None
    pooled = tuple(axis for axis, size in enumerate(window) if size > 1)
    return _ORDERS.get(pooled) if len(window) == 4 else None


def _pool(node: Node, order: tuple[int, ...], x: Any) -> list[Any]:
    window = [node.params["window_dimensions"][axis] for axis in order]
    strides = [node.params["window_strides"][axis] for axis in order]
    padding = [node.params["padding"][axis] for axis in order]
    counts = [node.outputs[0].shape[axis] for axis in order]
    x = lax.pad(transposed(x, order), np.float32(-np.inf), [(before, after, 0) for before, after in padding])
    spans = np.subtract(counts, 1) * strides + 1
    slices = (
        lax.slice(x, start, (start + spans).tolist(), strides) for start in itertools.product(*map(range, window))
    )
    return [transposed(functools.reduce(lax.max, slices), np.argsort(order).tolist())]
