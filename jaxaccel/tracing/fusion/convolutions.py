"""The pattern of a convolution with the elementwise steps after it, such as a BatchNorm, a residual and a ReLU.

It takes packed convolutions, and those with float32 filters.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax import lax

from jaxaccel.kernels import convolution
from jaxaccel.kernels.convolution import Convolution
from jaxaccel.kernels.products_by_shard import as_matrix
from jaxaccel.tracing.fusion import pools, rows
from jaxaccel.tracing.fusion.flat import Graph, Match, NearMiss, Node, Value
from jaxaccel.tracing.fusion.translate import Translator

ANCHORS = ("conv_general_dilated", "reduce_window_max")


def find(graph: Graph) -> Iterator[Match | NearMiss]:
    """Yields a match for each small max pool, and for each convolution that the kernel can run."""
    yield from pools.find(graph)
    latest = graph.latest_products
    for node in graph.nodes:
        if node in graph.taken:
            continue

        def is_earlier(value: Value, number: int = node.number) -> bool:
            """Whether a value precedes this convolution. Reading a later one could make a cycle of fusions."""
            return latest[value] < number

        if node.name == "fusion" and isinstance(node.params["native"], Convolution):
            yield from _match(graph, node, node.params["native"], is_earlier)
        elif node.name == "conv_general_dilated" and (call := _with_floats(node)):
            yield from _match(graph, node, call, is_earlier)


def _with_floats(node: Node) -> Convolution | None:
    """Returns the native call for a float32 convolution, or None if the kernel cannot run it."""
    if any(value.dtype != "float32" for value in (*node.inputs, *node.outputs)):
        return None
    _, channels, *spatial = node.params["dimension_numbers"].rhs_spec
    order = [*spatial, channels]
    strides = {
        axis: math.prod(node.inputs[1].shape[later] for later in order[position + 1 :])
        for position, axis in enumerate(order)
    }
    call = Convolution.of(node.eqn, strides)
    # With other groups, the kernel's zeros for their inputs would turn one group's Inf into NaN in its neighbours.
    return call if call and (call.groups == 1 or call.is_depthwise) else None


def _match(
    graph: Graph, node: Node, call: Convolution, may_read: Callable[[Value], bool]
) -> Iterator[Match | NearMiss]:
    """Yields the match of one convolution with any zero padding before it and the elementwise steps after it."""
    is_packed = call.format is not None
    channels_last = (0, 3, 1, 2)
    image_axes, filter_axes, result_axes = (channels_last,) * 3 if is_packed else node.params["dimension_numbers"]
    chain = rows.after(node.outputs[0], may_read, graph.taken, (result_axes[0], *result_axes[2:], result_axes[1]))
    x = node.inputs[0]
    nodes = {node}
    if (zeros := _zero_padding(x, image_axes, call)) and x.producer and x.producer not in graph.taken:
        call = dataclasses.replace(call, windows=zeros)
        nodes.add(x.producer)
        x = x.producer.inputs[0]
    translator = Translator(graph)
    program = translator.program(chain, node.outputs[0])
    if not translator.fits:
        yield NearMiss("it has too many steps after it")
        return

    def native(x: Any, *arrays: Any) -> list[Any]:
        matrix = arrays[: len(node.inputs) - 1]
        operands = arrays[len(node.inputs) - 1 :]
        if not is_packed:
            filter = lax.transpose(matrix[0], (*filter_axes[2:], filter_axes[1], filter_axes[0]))
            matrix = (filter.reshape(-1, call.outputs),)
        read = [as_matrix(operand, chain.matrix.row_shape) for operand in translator.arrays(operands)]
        images = call.run(convolution.channels_last(x, image_axes), matrix, read, program)
        return [chain.unpack(images)]

    kind = "depthwise" if call.is_depthwise else "packed" if is_packed else "float"
    summary = f"a {kind} filter, steps after" if chain.nodes else f"a {kind} filter"
    operands = [x, *node.inputs[1:], *translator.operands]
    yield Match(summary, frozenset(nodes | chain.nodes.keys()), operands, [chain.result], native)


def _zero_padding(x: Value, axes: tuple[int, ...], call: Convolution) -> tuple[Any, ...] | None:
    """Returns windows that do the padding of `x` themselves, if it is a border of zeros that nothing else reads."""
    node = x.producer
    if node is None or node.name != "pad" or not _is_zero(node.inputs[1]):
        return None
    if len(x.users) > 1 or x.is_needed or x.wrapper:
        return None
    config = np.array(node.params["padding_config"])[list(axes)].tolist()
    spatial = [[0, 0, 0]] * (4 - len(axes)) + config[2:]
    is_border = not np.any(config[:2]) and all(
        before >= 0 and after >= 0 and not between for before, after, between in spatial
    )
    if not is_border or not node.inputs[0].size or any(window.input_dilation > 1 for window in call.windows):
        return None
    return tuple(
        dataclasses.replace(
            window,
            inputs=window.inputs - before - after,
            padding=(window.padding[0] + before, window.padding[1] + after),
        )
        for window, (before, after, _) in zip(call.windows, spatial, strict=True)
    )


def _is_zero(value: Value) -> bool:
    while value.producer and value.producer.name == "convert_element_type":
        value = value.producer.inputs[0]
    return value.literal == 0
