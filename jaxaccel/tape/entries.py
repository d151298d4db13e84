"""The records on a tape: values, operations, residuals, collectives and their totals."""

import dataclasses
from collections.abc import Iterable
from typing import Literal, NamedTuple, Self, get_args

from jaxaccel.display.terminal import printable

Phase = Literal["forward", "backward", "other"]
"""The pass that an operation belongs to. "other" is the rest of a training step, such as the optimizer."""

OperationKind = Literal[
    "matmul", "elementwise", "reduction", "data", "random", "linalg", "collective", "control", "custom"
]

PHASES: tuple[Phase, ...] = get_args(Phase)
KINDS: tuple[OperationKind, ...] = get_args(OperationKind)


class Value(NamedTuple):
    """An array that an operation on the tape reads or writes.

    Attributes:
      id: a number that identifies it on its tape. Inside a loop, a slice of the array has the same id.
      shape: its shape, or that of the slice.
      dtype: the name of its dtype, such as `"float32"`.
      nbytes: its size in bytes.
    """

    id: int
    shape: tuple[int, ...]
    dtype: str
    nbytes: int

    def __repr__(self) -> str:
        return f"v{self.id}:{self.dtype}{list(self.shape)}"


class Source(NamedTuple):
    """A line of the user's code.

    Attributes:
      file: the path of the file.
      line: the line number, from 1.
    """

    file: str
    line: int

    def __str__(self) -> str:
        return f"{printable(self.file)}:{self.line}"


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """One operation on a tape.

    Attributes:
      id: its index in `Tape.entries`.
      primitive: the name of its JAX primitive, such as `"dot_general"`.
      kind: the class of operations that it is counted in, such as `"matmul"` or `"elementwise"`.
      phase: `"forward"`, `"backward"`, or `"other"` for the rest of a training step.
      inputs: the arrays that it reads. Scalar constants are left out.
      outputs: the arrays that it writes.
      repeats: how often it runs, through loops and over the devices of a `shard_map`, or None if that is unknown.
      flops_once: the FLOPs of one run, or None if they are unknown.
      bytes_once: the bytes that one run reads and writes, if it is fused with nothing.
      weight_bytes: for a matmul with a float parameter, the part of `bytes_once` that is that parameter, and else 0.
      scope: its Flax module or `jax.named_scope`, or else the layer that is inferred from the parameters' paths.
      source: the line of the user's code that it comes from, or None if there is none.
      note: a remark, such as why its cost is unknown or which branch was counted. It is usually empty.
    """

    id: int
    primitive: str
    kind: OperationKind
    phase: Phase
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    repeats: int | None
    flops_once: int | None
    bytes_once: int
    weight_bytes: int
    scope: str
    source: Source | None
    note: str

    @property
    def flops(self) -> int | None:
        """The FLOPs of all its repeats, or None if they are unknown."""
        return None if self.repeats is None or self.flops_once is None else self.repeats * self.flops_once

    @property
    def bytes(self) -> int | None:
        """The bytes that all its repeats read and write, or None if the number of repeats is unknown."""
        return None if self.repeats is None else self.repeats * self.bytes_once


class Residual(NamedTuple):
    """An array that the forward pass keeps in memory for the backward pass.

    Attributes:
      value: the array, with the shape and the size of one device's shard.
      scope: the layer that computed it, or that it is a parameter of.
      source: the line of the user's code that computed it, or None if there is none.
      is_argument: whether it is an argument or a constant, which is in memory anyway.
      is_offloaded: whether it is in the host's memory.
    """

    value: Value
    scope: str
    source: Source | None
    is_argument: bool
    is_offloaded: bool


class Collective(NamedTuple):
    """One exchange between devices.

    Attributes:
      operation: XLA's name, such as `"all-reduce"`, or `"unknown"` where there may be one that cannot be predicted.
      axes: the mesh axes along which its devices lie.
      bytes_once: the bytes that one device sends in one run, with a ring algorithm, or None if they are unknown.
      repeats: how often loops run it, or None if that is unknown.
      phase: the phase of the operation that needs it.
      scope: the layer of that operation.
      source: the line of the user's code with that operation, or None if there is none.
      note: why its bytes or its repeats are unknown. It is empty if both are known.
    """

    operation: str
    axes: tuple[str, ...]
    bytes_once: int | None
    repeats: int | None = 1
    phase: Phase = "forward"
    scope: str = ""
    source: Source | None = None
    note: str = ""

    @property
    def bytes(self) -> int | None:
        """The bytes that one device sends in all its repeats, or None if they are unknown."""
        return None if self.repeats is None or self.bytes_once is None else self.repeats * self.bytes_once


class Count(int):
    """An `int` that also says whether it is exact. An inexact one prints as `384 + unknown` or `at most 384`.

    Attributes:
      exact: whether every cost in it is known. An inexact total of FLOPs or bytes leaves out the unknown costs, and
        counts one iteration of each loop of unknown length. An inexact size of residuals is an upper bound.
    """

    exact: bool

    def __new__(cls, count: int, exact: bool = True) -> Self:
        """Creates a count with the value `count`."""
        self = super().__new__(cls, count)
        self.exact = exact
        return self

    def __repr__(self) -> str:
        return f"{self:d}" + ("" if self.exact else " + unknown")


class UpperBound(Count):
    """A count that may be too high, unless it is `exact`."""

    def __repr__(self) -> str:
        return ("" if self.exact else "at most ") + f"{self:d}"


@dataclasses.dataclass(frozen=True)
class Totals:
    """The summed costs of a group of entries. Two of them can be added with `+`.

    Attributes:
      entries: the number of entries in the group.
      known_flops: the sum of their FLOPs, as far as those are known.
      known_bytes: the sum of the bytes that they read and write, as far as those are known.
      unknown: the number of entries whose cost is unknown.
    """

    entries: int = 0
    known_flops: int = 0
    known_bytes: int = 0
    unknown: int = 0

    @property
    def flops(self) -> Count:
        """`known_flops`, as a count that is exact if no cost is unknown."""
        return Count(self.known_flops, not self.unknown)

    @property
    def bytes(self) -> Count:
        """`known_bytes`, as a count that is exact if no cost is unknown."""
        return Count(self.known_bytes, not self.unknown)

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            self.entries + other.entries,
            self.known_flops + other.known_flops,
            self.known_bytes + other.known_bytes,
            self.unknown + other.unknown,
        )

    def __repr__(self) -> str:
        return f"Totals(entries={self.entries}, flops={self.flops!r}, bytes={self.bytes!r})"


def entry_totals(entry: Entry) -> Totals:
    """Returns the totals of a single entry. A loop of unknown length counts one iteration."""
    repeats = 1 if entry.repeats is None else entry.repeats
    return Totals(
        entries=1,
        known_flops=repeats * (entry.flops_once or 0),
        known_bytes=repeats * entry.bytes_once,
        unknown=int(entry.flops is None),
    )


def sum_entries(entries: Iterable[Entry]) -> Totals:
    """Returns the totals of several entries."""
    return sum(map(entry_totals, entries), Totals())
