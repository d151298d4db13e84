"""Finding the equations before and after a matrix that work on one of its rows at a time.

No norm or activation is known by name, and a value may hold the matrix transposed, as Equinox's do under `vmap`.
"""

import collections
import dataclasses
import heapq
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxaccel.kernels import programs
from jaxaccel.tracing.fusion.flat import Node, Value
from jaxaccel.tracing.fusion.labels import Labels, Letters

MAX_NODES = programs.MAX_STEPS // 2
"""The longest chain. A typical node takes one step of a program, and one more for a constant or an operand."""

FLOATS = ("float32", "bfloat16")
"""A program computes in float32, and rounds each result that is bfloat16 in the equations."""

_SMALL_POWERS = (1, 2, 3, 4)


class Matrix:
    """The letters of an array of this shape, as a matrix whose columns are its last axis."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.letters = Letters()
        self.row_shape = tuple(shape[:-1])
        self.rows = math.prod(self.row_shape)
        self.width = shape[-1]
        self._labels = tuple(map(self.letters.new, shape))
        self._row_label = sum(self._labels[:-1], ())
        self._column_label = self._labels[-1]

    def labels(self, shape: tuple[int, ...]) -> Labels:
        """Returns the labels of the matrix in a shape that cuts its rows into several axes."""
        labels = self.letters.regrouped((self._row_label, self._column_label), shape)
        assert labels is not None
        return labels

    def holds_rows(self, labels: Labels) -> bool:
        """Whether a value has all of each row, or one entry for each."""
        rows, columns = self._letters()
        return set(self.letters.flatten(labels)) in (set(rows), {*rows, *columns})

    def is_in_order(self, labels: Labels) -> bool:
        """Whether a value is the whole matrix, with the columns as its last axis."""
        rows, columns = self._letters()
        return (self.letters.flatten(labels[:-1]), self.letters.flatten(labels[-1:])) == (rows, columns)

    def before_reduction(self, node: Node, labels: Labels) -> Labels | None:
        """Returns the labels of a reduction's input, if it reduces exactly the columns."""
        axes = sorted(node.params["axes"])
        sizes = [node.inputs[0].shape[axis] for axis in axes]
        if math.prod(sizes) != self.width or node.outputs[0].size != self.rows:
            return None
        if (reduced := self.letters.regrouped((self._column_label,), sizes)) is None:
            return None
        kept = list(labels)
        for axis, label in zip(axes, reduced, strict=True):
            kept.insert(axis, label)
        return tuple(kept)

    def pack(self, array: Any, labels: Labels) -> Any:
        """Returns an array in float32 with the axes of the matrix, of size 1 where it does not vary."""
        given = self.letters.flatten(labels)
        axes = (self.letters.flatten([label]) for label in self._labels)
        groups = [group if set(group) & set(given) else [] for group in axes]
        wanted = [letter for group in groups for letter in group]
        present = [letter for letter in wanted if letter in given]
        array = self.letters.permuted(lax.convert_element_type(array, jnp.float32), given, present)
        if present != wanted:
            array = lax.reshape(array, self.letters.sizes(present))
            array = lax.broadcast_in_dim(array, self.letters.sizes(wanted), list(map(wanted.index, present)))
        return lax.reshape(array, [math.prod(self.letters.sizes(group)) for group in groups])

    def unpack(self, matrix: Any, labels: Labels, value: Value) -> Any:
        """Returns the whole matrix with the layout and dtype of a value."""
        rows, columns = self._letters()
        array = self.letters.permuted(matrix, [*rows, *columns], self.letters.flatten(labels))
        return lax.convert_element_type(lax.reshape(array, value.shape), value.aval.dtype)

    def _letters(self) -> tuple[list[int], list[int]]:
        return self.letters.flatten([self._row_label]), self.letters.flatten([self._column_label])


@dataclasses.dataclass(frozen=True)
class Chain:
    """Connected nodes that one native program can run, a row at a time.

    Attributes:
      matrix: the matrix whose letters their values have.
      nodes: each node, with the labels of its inputs.
      result: the value that they end in.
      labels: the labels of the result.
    """

    matrix: Matrix
    nodes: dict[Node, list[Labels]]
    result: Value
    labels: Labels

    @property
    def computes(self) -> bool:
        """Whether any node does more than rearrange values."""
        return not all(node.is_view for node in self.nodes)

    @property
    def reduces(self) -> bool:
        """Whether any node is a sum or a maximum along the row."""
        return any(node.name in programs.REDUCTIONS for node in self.nodes)

    def unpack(self, matrix: Any) -> Any:
        """Returns the program's output with the layout and dtype of `result`."""
        return self.matrix.unpack(matrix, self.labels, self.result)


def is_elementwise(node: Node) -> bool:
    """Whether the node is arithmetic that a program can do on each value alone."""
    if any(x.dtype not in (*FLOATS, "bool") for x in (*node.inputs, *node.outputs)):
        return False
    match node.name:
        case "convert_element_type":
            return node.outputs[0].dtype in FLOATS
        case "integer_pow":
            return node.params["y"] in _SMALL_POWERS
        case "pow":
            return node.inputs[1].literal in _SMALL_POWERS
        case "select_n":
            return len(node.inputs) == 3
    is_default = node.params.get("accuracy") is None
    return is_default and (node.name in programs.ELEMENTWISE or node.name == "clamp")


def after(
    start: Value, may_read: Callable[[Value], bool], taken: Collection[Node], order: Sequence[int] | None = None
) -> Chain:
    """Returns the longest run of elementwise nodes after a value that ends in one value.

    Args:
      start: a matrix with its columns last.
      may_read: whether another value may be an operand.
      taken: nodes to leave alone.
      order: the transpose that puts the columns of `start` last, if they are not.
    """
    order = range(len(start.shape)) if order is None else order
    shape = tuple(start.shape[axis] for axis in order)
    matrix = Matrix(shape)
    in_order = matrix.labels(shape)
    labels_of = {start: tuple(in_order[order.index(axis)] for axis in range(len(shape)))}
    best = Chain(matrix, {}, start, labels_of[start])
    nodes: dict[Node, list[Labels]] = {}
    waiting = sorted((user.number, user) for user in set(start.users))
    newest = start
    while waiting and not newest.is_needed and len(nodes) < MAX_NODES:
        _, node = heapq.heappop(waiting)
        input_labels = [labels_of[x] for x in node.inputs if x in labels_of]
        if node in taken or not (node.is_view or is_elementwise(node)) or node.outputs[0].size != start.size:
            break
        if not all(x in labels_of or may_read(x) for x in node.inputs) or not matrix.letters.agree(input_labels):
            break
        labels = matrix.letters.forward(node, input_labels[0]) if node.is_view else input_labels[0]
        if labels is None:
            break
        nodes[node] = [_as_operand(x, input_labels[0]) for x in node.inputs]
        (newest,) = node.outputs
        labels_of[newest] = labels
        if not (waiting or node.is_view or newest.is_hidden) and newest.dtype in FLOATS:
            best = Chain(matrix, dict(nodes), newest, labels)
        for user in set(newest.users) - {user for _, user in waiting}:
            heapq.heappush(waiting, (user.number, user))
    return best


def before(end: Value, matrix: Matrix, labels: Labels, taken: Collection[Node]) -> Chain:
    """Returns the nodes that compute a value one row at a time, and whose other values nothing else reads."""
    nodes: dict[Node, list[Labels]] = {}
    readings: dict[Value, list[Labels]] = collections.defaultdict(list, {end: [labels]})
    waiting = [(-end.producer.number, end.producer)] if end.producer else []
    while waiting and len(nodes) < MAX_NODES:
        _, node = heapq.heappop(waiting)
        if node in taken or len(node.outputs) != 1:
            continue
        (value,) = node.outputs
        is_private = value is end or (len(readings[value]) == len(value.users) and not value.is_needed)
        if not is_private or not matrix.letters.agree(readings[value]):
            continue
        if (inputs := _input_labels(node, matrix, readings[value][0])) is None:
            continue
        nodes[node] = inputs
        for source, source_labels in zip(node.inputs, inputs, strict=True):
            if source.producer and matrix.holds_rows(source_labels):
                readings[source].append(source_labels)
                if all(source.producer is not other for _, other in waiting):
                    heapq.heappush(waiting, (-source.producer.number, source.producer))
    return Chain(matrix, nodes, end, labels)


def ending_in(end: Value, taken: Collection[Node]) -> Chain | None:
    """Returns the chain `before` a value, with rows along its last axis, or None if the kernel cannot take its rows."""
    if not end.shape or not end.size or end.shape[-1] > programs.MAX_INPUTS:
        return None
    matrix = Matrix(end.shape)
    return before(end, matrix, matrix.labels(end.shape), taken)


def _input_labels(node: Node, matrix: Matrix, labels: Labels) -> list[Labels] | None:
    """Returns the labels of a node's inputs from those of its output, or None if it is not a step on rows."""
    if node.outputs[0].dtype not in (*FLOATS, "bool"):
        return None
    if is_elementwise(node):
        return [_as_operand(x, labels) for x in node.inputs]
    if node.name in programs.REDUCTIONS:
        source = matrix.before_reduction(node, labels)
    else:
        source = matrix.letters.backward(node, labels)
    return [source] if source is not None and matrix.holds_rows(source) else None


def _as_operand(value: Value, labels: Labels) -> Labels:
    """Returns the labels of a value that is broadcast against a result with these."""
    return tuple(label if size != 1 else () for label, size in zip(labels, value.shape, strict=False))
