"""Finding the array that a product's operand is only a view of, so that the kernel reads it in place."""

import dataclasses
from collections.abc import Collection

from jaxaccel.tracing.fusion.flat import Graph, Node, Value
from jaxaccel.tracing.fusion.labels import Labels, Letters

DTYPES = ("float32", "bfloat16", "float16")


@dataclasses.dataclass(frozen=True)
class Source:
    """An array that holds an operand.

    Attributes:
      value: the array.
      labels: the letters of its axes.
      picks: for each letter that the operand has only one entry of, the index of that entry.
      scalings: the steps that lead from the array to the operand, each a "mul" or a "div" with its scalar.
    """

    value: Value
    labels: Labels
    picks: dict[int, Value | int] = dataclasses.field(default_factory=dict)
    scalings: tuple[tuple[str, Value], ...] = ()


def earliest(
    graph: Graph, letters: Letters, operand: Source, last: int, repeated: Collection[int] = (), may_scale: bool = False
) -> Source:
    """Returns the earliest array that an operand is a view, a wider copy or one layer of.

    Args:
      graph: the graph that holds the operand.
      letters: the letters of the match.
      operand: the value that a product takes.
      last: the letter that the array should have last, if any such array has.
      repeated: the letters along which the operand may be a broadcast, as keys are for grouped heads.
      may_scale: whether to look through a scaling that comes after a transpose.
    """
    found = [operand]
    while node := found[-1].value.producer:
        earlier = _source(graph, letters, node, found[-1], may_scale)
        if earlier is None:
            break
        dropped = set(letters.flatten(found[-1].labels)) - set(letters.flatten(earlier.labels))
        if not dropped <= set(letters.flatten([tuple(repeated)])) - {last} or earlier.value.dtype not in DTYPES:
            break
        found.append(earlier)
    return next((source for source in reversed(found) if letters.flatten(source.labels)[-1] == last), found[-1])


def _source(graph: Graph, letters: Letters, node: Node, result: Source, may_scale: bool) -> Source | None:
    """Steps back through one node. Returns None if the kernel cannot read its input in place of its result."""
    if not node.inputs:
        return None
    source = dataclasses.replace(result, value=node.inputs[0])
    if node.name == "convert_element_type":
        return source if result.value.dtype in ("float32", source.value.dtype) else None
    if node.name in ("mul", "div"):
        is_transposed = source.value.producer and source.value.producer.name == "transpose"
        if not (may_scale and is_transposed and source.value.shape == result.value.shape):
            return None
        scalings = (*result.scalings, (node.name, node.inputs[1]))
        return None if graph.varying_axes(node.inputs[1]) else dataclasses.replace(source, scalings=scalings)
    if node.name in ("slice", "dynamic_slice"):
        return _picked(letters, node, source)
    labels = letters.backward(node, result.labels)
    return None if labels is None else dataclasses.replace(source, labels=labels)


def _picked(letters: Letters, node: Node, source: Source) -> Source | None:
    """Returns the input of a slice that keeps all of each axis, or one entry."""
    starts = node.inputs[1:] if node.name == "dynamic_slice" else list(map(int, node.params["start_indices"]))
    sizes = list(zip(node.inputs[0].shape, node.outputs[0].shape, strict=True))
    if any(kept not in (1, whole) for whole, kept in sizes):
        return None
    labels = list(source.labels)
    picks = dict(source.picks)
    for axis, (whole, kept) in enumerate(sizes):
        if kept != whole:
            labels[axis] = letters.new(whole)
            letters.keep_whole(*labels[axis])
            picks[labels[axis][0]] = starts[axis]
    return dataclasses.replace(source, labels=tuple(labels), picks=picks)
