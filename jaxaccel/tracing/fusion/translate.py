"""Translating chains of equations into the programs of a native call."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from jaxaccel.kernels import products_by_shard, programs
from jaxaccel.kernels.programs import Program, Step
from jaxaccel.kernels.simplify import simplified
from jaxaccel.tracing.fusion import flat
from jaxaccel.tracing.fusion.flat import Graph, Match, Node, Value
from jaxaccel.tracing.fusion.labels import Labels
from jaxaccel.tracing.fusion.rows import Chain, Matrix

_EXACT = ("neg", "abs", "sign", "max", "min", "clamp", "select_n", "reduce_max")
"""The primitives whose results need no rounding to bfloat16."""


@dataclasses.dataclass(frozen=True)
class _Operand:
    """A value that a program reads.

    Attributes:
      value: the value.
      matrix: the matrix that the program runs on.
      labels: the letters of its axes, with none where it is a broadcast. None for a matrix that is read in slices.
    """

    value: Value
    matrix: Matrix
    labels: Labels | None

    def as_array(self, array: Any) -> Any:
        if self.labels is None:
            return array.reshape(*self.matrix.row_shape, -1).astype("float32")
        varying = frozenset(axis for axis, label in enumerate(self.labels) if label)
        return self.matrix.pack(flat.without_broadcasts(array, varying), self.labels)


class Translator:
    """Writes the programs of one native call, which share its operands."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._operands: list[_Operand] = []
        self._longest = 0

    @property
    def operands(self) -> list[Value]:
        """The values that the programs so far read, in the order in which the call takes them."""
        return [operand.value for operand in self._operands]

    @property
    def fits(self) -> bool:
        """Whether the programs so far are within the limits of a call."""
        return len(self._operands) <= programs.MAX_OPERANDS and self._longest <= programs.MAX_STEPS

    def arrays(self, arrays: Sequence[Any]) -> list[Any]:
        """Returns the arrays of `operands`, each with the axes of its program's matrix."""
        return [operand.as_array(array) for operand, array in zip(self._operands, arrays, strict=True)]

    def program(self, chain: Chain, product: Value | None = None) -> Program:
        """Returns the steps of a chain. `product` is the value that it starts from, if it runs after one."""
        steps = [Step("product")] if product else []
        numbers = {product: 0} if product else {}

        def read(value: Value, labels: Labels) -> int:
            if value in numbers:
                return numbers[value]
            steps.append(self._read_step(value, chain.matrix, labels))
            return len(steps) - 1

        for node in sorted(chain.nodes, key=lambda node: node.number):
            args = list(itertools.starmap(read, zip(node.inputs, chain.nodes[node], strict=True)))
            known = len(steps)
            number = _add_steps(node, args, steps)
            is_cast = node.name == "convert_element_type" and node.inputs[0].dtype == "float32"
            if node.outputs[0].dtype == "bfloat16" and (is_cast or (len(steps) > known and node.name not in _EXACT)):
                steps.append(Step("to_bfloat16", (number,)))
                number = len(steps) - 1
            numbers[node.outputs[0]] = number
        last = read(chain.result, chain.labels)
        program = tuple(steps[: last + 1])
        program = simplified(program) if product else program
        self._longest = max(self._longest, len(program))
        return program

    def _read_step(self, value: Value, matrix: Matrix, labels: Labels) -> Step:
        """Returns the step that reads a constant or an operand, and registers the operand if it is new."""
        if value.literal is not None:
            return Step("constant", constant=value.literal)
        column: tuple[int, ...] = ()
        if value.producer and matrix.is_in_order(labels):
            column = _first_column(value.producer, value)
        if value.producer and column:
            operand = _Operand(value.producer.inputs[0], matrix, None)
        else:
            varying = self._graph.varying_axes(value)
            operand = _Operand(value, matrix, tuple(x if axis in varying else () for axis, x in enumerate(labels)))
        if operand not in self._operands:
            self._operands.append(operand)
        return Step("operand", (self._operands.index(operand), *column))


def match_chain(graph: Graph, chain: Chain, summary: str) -> Match | None:
    """Returns the match that runs a chain of steps on rows as one native call, or None if it is too long for one."""
    translator = Translator(graph)
    program = translator.program(chain)
    if not translator.fits:
        return None

    def native(*arrays: Any, partitioned: bool = False) -> list[Any]:
        operands = translator.arrays(arrays)
        options: dict[str, Any] = {"inputs": chain.matrix.width, "keep_input": True, "partitioned": partitioned}
        (result,) = products_by_shard.multiply(operands, program, [], row_shape=chain.matrix.row_shape, **options)
        return [chain.unpack(result)]

    return Match(summary, frozenset(chain.nodes), translator.operands, [chain.result], native, takes_shards=True)


def _first_column(node: Node, value: Value) -> tuple[int, ...]:
    """Returns where a value begins in the node's input, if it is a run of its columns, such as one half of them."""
    if node.name not in ("slice", "split") or not value.shape or node.inputs[0].shape[:-1] != value.shape[:-1]:
        return ()
    if node.name == "split":
        return (sum(x.shape[-1] for x in node.outputs[: node.outputs.index(value)] if x.size),)
    return () if set(node.params["strides"] or ()) - {1} else (int(node.params["start_indices"][-1]),)


def _add_steps(node: Node, args: list[int], steps: list[Step]) -> int:
    """Appends the steps of a node, and returns the number of its result."""

    def add(op: str, *args: int) -> int:
        steps.append(Step(op, args))
        return len(steps) - 1

    if node.name in ("integer_pow", "pow"):
        power = args[0]
        for _ in range(int(node.params.get("y") or node.inputs[1].literal or 1) - 1):
            power = add("mul", power, args[0])
        return power
    if node.name == "clamp":
        return add("min", add("max", args[1], args[0]), args[2])
    return add(node.name, *args) if node.name in programs.ELEMENTWISE | programs.REDUCTIONS else args[0]
