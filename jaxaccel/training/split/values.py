"""What a worker holds of each value of a program that was written for the whole batch."""

import dataclasses
import enum
from collections.abc import Iterable, Sequence
from typing import Any

from jaxaccel.tracing.jaxprs import Equation

SMALL = 65_536
"""The most values in one all-reduce in the middle of a step. More would undo what compression saves."""

TRAINED = -1
"""Among the sources of a value, stands for any trained parameter."""


class Whole(enum.Enum):
    """The layouts in which a worker holds an array of the value's full shape. Each converts to those after it."""

    REPLICATED = 0
    """All workers hold the same value."""

    VARYING = 1
    """Each worker has a version of its own, such as its drifted parameters or its batch statistics."""

    PARTIAL = 2
    """The value is the sum of the floats that the workers hold."""


@dataclasses.dataclass(frozen=True)
class Split:
    """A block-cyclic layout: along `axis`, the workers take turns to hold `block` consecutive entries."""

    axis: int
    block: int

    def around_axis(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], int, tuple[int, ...]]:
        """Returns the sizes before the split axis, its own size, and the sizes after it."""
        return shape[: self.axis], shape[self.axis], shape[self.axis + 1 :]


Layout = Whole | Split


@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """Where a value comes from: it is output `number` of `eqn` on `inputs`."""

    eqn: Equation
    inputs: Sequence["Value"]
    number: int


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """One value of the program, as a worker holds it.

    Attributes:
      array: the array that this worker holds.
      layout: how that array relates to the value.
      sources: the indices of the batch's arrays that it depends on, and `TRAINED` if it depends on parameters.
      origin: how it was computed, so that it can be recomputed from shards or sums of the inputs.
      earlier_sum_cost: for a partial sum, how many values are sent if its origin's inputs are all-reduced instead.
    """

    array: Any
    layout: Layout = Whole.REPLICATED
    sources: frozenset[int] = frozenset()
    origin: Origin | None = None
    earlier_sum_cost: int | None = None


def sources_of(values: Iterable[Value]) -> frozenset[int]:
    """Returns the union of the values' sources."""
    return frozenset().union(*(value.sources for value in values))


class MixesExamples(Exception):
    """Raised where a worker would need the examples of another.

    Attributes:
      inputs: the values that could not be combined.
      eqn: the innermost equation that was running.
    """

    def __init__(self, reason: str, inputs: Sequence[Value]) -> None:
        super().__init__(reason)
        self.inputs = inputs
        self.eqn: Equation = None
