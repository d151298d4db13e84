"""The records on a tape."""

import dataclasses
from typing import NamedTuple, Self

from jaxaccel.display.terminal import printable

PHASES = ("forward", "backward", "other")
KINDS = ("matmul", "elementwise", "reduction", "data", "random", "linalg", "collective", "control", "custom")


class Value(NamedTuple):
    """An array. Inside a loop, a slice of it has the same id and a smaller shape."""

    id: int
    shape: tuple[int, ...]
    dtype: str
    nbytes: int

    def __repr__(self) -> str:
        return f"v{self.id}:{self.dtype}{list(self.shape)}"


class Source(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{printable(self.file)}:{self.line}"


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """One operation. Scalar constants are not among its inputs.

    Attributes:
      kind: one of `KINDS`.
      repeats: how often it runs, through loops and over the devices of a `shard_map`, or None if that is unknown.
      flops_once: for one run, or None if that is unknown.
      bytes_once: what one run reads and writes, if it is fused with nothing.
      weight_bytes: the part of that which is the float parameter of a matmul.
      scope: the Flax module or `named_scope`, or else the layer by the paths of the parameters.
      note: why it is unknown, or which branch was counted.
    """

    id: int
    primitive: str
    kind: str
    phase: str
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
        """For all its repeats, or None if that is unknown."""
        return None if self.repeats is None or self.flops_once is None else self.repeats * self.flops_once

    @property
    def bytes(self) -> int | None:
        return None if self.repeats is None else self.repeats * self.bytes_once


class Residual(NamedTuple):
    """An array that the backward pass keeps.

    Attributes:
      value: with the shape and the bytes of one device's shard.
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
      operation: XLA's name, such as "all-reduce", or "unknown" where there may be one that cannot be foreseen.
      axes: the mesh axes along which its devices lie.
      bytes_once: what one device sends in one run, as in a ring, or None if that is unknown.
      repeats: how often loops run it, or None if that is unknown.
      note: why something is unknown.
    """

    operation: str
    axes: tuple[str, ...]
    bytes_once: int | None
    repeats: int | None = 1
    phase: str = "forward"
    scope: str = ""
    source: Source | None = None
    note: str = ""

    @property
    def bytes(self) -> int | None:
        """For all its repeats, or None if that is unknown."""
        return None if self.repeats is None or self.bytes_once is None else self.repeats * self.bytes_once


class Count(int):
    """A total. Unless it is `exact`, it leaves out what is unknown, and counts one pass of loops of unknown length."""

    exact: bool

    def __new__(cls, count: int, exact: bool = True) -> Self:
        self = super().__new__(cls, count)
        self.exact = exact
        return self

    def __repr__(self) -> str:
        return f"{self:d}" + ("" if self.exact else " + unknown")


class UpperBound(Count):
    """A total that is too high, unless it is `exact`."""

    def __repr__(self) -> str:
        return ("" if self.exact else "at most ") + f"{self:d}"


@dataclasses.dataclass(frozen=True)
class Totals:
    """Of some entries, of which `unknown` have no known cost."""

    entries: int = 0
    known_flops: int = 0
    known_bytes: int = 0
    unknown: int = 0

    @classmethod
    def of(cls, entry: Entry) -> "Totals":
        repeats = 1 if entry.repeats is None else entry.repeats
        return cls(1, repeats * (entry.flops_once or 0), repeats * entry.bytes_once, int(entry.flops is None))

    @property
    def flops(self) -> Count:
        return Count(self.known_flops, not self.unknown)

    @property
    def bytes(self) -> Count:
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
