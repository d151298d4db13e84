"""`wire_bytes`: what a compiled step sends, read from its collectives."""

import dataclasses
import itertools
import math
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jaxaccel.display.table import Table, Tabular
from jaxaccel.display.units import format_bytes

# The multiple of a collective's result that each of n devices sends, and receives, in a ring or by direct messages.
_SEND_FACTORS: dict[str, Callable[[int], float]] = {
    "all-reduce": lambda n: 2 * (n - 1) / n,
    "all-gather": lambda n: (n - 1) / n,
    "reduce-scatter": lambda n: n - 1,
    "all-to-all": lambda n: (n - 1) / n,
    "ragged-all-to-all": lambda n: (n - 1) / n,
    "collective-permute": lambda n: 1,
    "collective-broadcast": lambda n: n > 1,
}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?(\S+) = (.+?) ([a-z][\w-]*)\((.*)")


def phases(condition: jax.Array, **branches: Callable[[], Any]) -> Any:
    """A `lax.cond` that runs the second branch if the condition holds. `wire_bytes` reports each by its keyword."""
    with jax.named_scope(f"phases.{'.'.join(branches)}"):
        return jax.lax.cond(condition, *reversed(branches.values()))


@dataclasses.dataclass(frozen=True)
class Traffic:
    """The bytes that one device moves in one step.

    Attributes:
      sent: the bytes that it sends in all its collectives.
      received: the bytes that it receives, which are as many.
      axes: for each mesh axis, the bytes that it sends in the collectives that cross that axis. One collective may
        cross several axes.
    """

    sent: int
    received: int
    axes: Mapping[str, int]


@dataclasses.dataclass(frozen=True, repr=False)
class WireBytes(Traffic, Tabular):
    """The result of `wire_bytes`. It prints as a table.

    Attributes:
      sent: the bytes that one device sends, on the most expensive path through the step.
      received: the bytes that it receives, which are as many.
      axes: for each mesh axis, the most bytes that it sends in the collectives that cross that axis.
      branches: for each branch of a conditional, by name, the traffic of a whole step that takes it. Every other
        conditional counts with its most expensive branch.
      exact: False if a loop of unknown length holds collectives, which then count once.
    """

    branches: Mapping[str, Traffic]
    exact: bool

    __repr__ = Tabular.__repr__

    def table(self) -> Table:
        """Lays the traffic out for printing.

        Returns:
          A table with a row for each branch. On a mesh with several axes, it has a column for each.
        """
        axes = list(self.axes) if len(self.axes) > 1 else []
        rows = [
            (name, *map(format_bytes, (traffic.sent, traffic.received, *(traffic.axes[axis] for axis in axes))))
            for name, traffic in (self.branches or {"every step": self}).items()
        ]
        columns = ("branch", "sent", "received", *(f"sent over {axis}" for axis in axes))
        notes = [] if self.exact else ["A loop of unknown length counts once, so a step may send more."]
        return Table("Bytes per device and step", columns, rows, notes, numbers=range(1, len(columns)))


def wire_bytes(step: Callable[..., Any], *args: Any, **kwargs: Any) -> WireBytes:
    """Compiles `step(*args, **kwargs)`, and counts the bytes that its collectives move for each device.

    Among `n` devices, an all-reduce of `b` bytes sends `2 b (n - 1) / n` from each, as a ring does, and as many
    arrive. Nothing is run, and the network's own headers are not counted.

    Args:
      step: a function, jitted or not.
      *args: its positional arguments.
      **kwargs: its keyword arguments.

    Returns:
      The total bytes, with those of each mesh axis in `axes` and those of each branch in `branches`.

    Raises:
      ValueError: if the platform does not show the text of its compiled programs.
      NotImplementedError: if a collective lists its devices in a notation that is not known here.

    Examples:
      >>> int(wire_bytes(lambda x: x + 1, 1.0).sent)
      0
    """
    jitted: Any = step if hasattr(step, "lower") else nnx.jit(step)
    compiled = jitted.lower(*args, **kwargs).compile()
    compiled = getattr(compiled, "compiled", compiled)  # Equinox and NNX wrap it
    if not (text := compiled.as_text()):
        raise ValueError("this platform does not show its compiled programs")
    shardings = jax.tree.leaves((compiled.input_shardings, compiled.output_shardings))
    meshes = [sharding.mesh for sharding in shardings if isinstance(sharding, jax.NamedSharding)]
    return _Program(text, meshes[0].shape if meshes else {}).traffic()


_Bytes = np.ndarray
"""A vector of the total bytes, and then the bytes that cross each mesh axis."""


class _Program:
    """The text of a compiled HLO module, parsed into the instructions of each computation."""

    def __init__(self, text: str, mesh: Mapping[str, int]) -> None:
        self._mesh = mesh
        self._devices = math.prod(
            map(int, re.findall(r"(?:num_partitions|replica_count)=(\d+)", text.partition("\n")[0]))
        )
        self._computations: dict[str, list[tuple[str, ...]]] = {}
        self._exact = True
        body: list[tuple[str, ...]] = []
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%?(\S+) \(.*\{$", line):
                body = self._computations.setdefault("ENTRY" if header[1] else header[2], [])
            elif instruction := _INSTRUCTION.match(line):
                body.append(instruction.groups())

    def traffic(self) -> WireBytes:
        def fields(count: _Bytes) -> tuple[int, int, Mapping[str, int]]:
            sent, *by_axis = count.tolist()
            return sent, sent, types.MappingProxyType(dict(zip(self._mesh, by_axis, strict=True)))

        worst_case, branches = self._count("ENTRY", 1)
        named = {name: Traffic(*fields(count)) for name, count in branches.items()}
        return WireBytes(*fields(worst_case), types.MappingProxyType(named), self._exact)

    def _count(self, computation: str, repeats: int) -> tuple[_Bytes, dict[str, _Bytes]]:
        """Returns the bytes of a computation's most expensive path, and of that through each innermost branch."""
        worst_case = np.zeros(1 + len(self._mesh), np.int64)
        savings: dict[str, _Bytes] = {}
        for name, shape, opcode, rest in self._computations[computation]:
            if opcode.removesuffix("-start") in _SEND_FACTORS:
                worst_case += self._collective(name, shape, opcode, rest, computation) * repeats
                continue
            for alternatives in self._calls(opcode, rest, repeats):
                highest = np.max([count for count, _ in alternatives.values()], axis=0)
                worst_case += highest
                if not highest.any():
                    continue
                for label, (count, inner) in alternatives.items():
                    named = {label: count} if label else {}
                    for branch, total in (inner or named).items():
                        names = (f"{branch} ({i + 1})" if i else branch for i in itertools.count())
                        savings[next(n for n in names if n not in savings)] = highest - total
        return worst_case, {branch: worst_case - saved for branch, saved in savings.items()}

    def _calls(self, opcode: str, rest: str, repeats: int) -> Iterator[dict[str, Any]]:
        """Yields, for each body or conditional that an instruction calls, the counts of its alternatives by name."""
        if opcode == "conditional":
            listed = re.search(r"branch_computations=\{(.*?)\}", rest)
            if listed:
                names = re.findall(r"[\w.-]+", listed[1])
            else:
                names = _called_computations(rest, "false_computation", "true_computation")
            scope = re.search(r'op_name="[^"]*phases\.([\w.]+)/cond"', rest)
            labels = scope[1].split(".") if scope else [f"branch {number}" for number in range(len(names))]
            yield {label: self._count(n, repeats) for label, n in zip(labels, names, strict=True)}
        elif opcode == "while":
            length = re.search(r'"known_trip_count":\{(?:"n":"(\d+)")?', rest)
            for name in _called_computations(rest, "condition", "body"):
                counts = self._count(name, repeats * (int(length[1] or 0) if length else 1))
                self._exact &= bool(length) or not counts[0].any()
                yield {"": counts}
        elif opcode in ("call", "fusion") or opcode.endswith("-start"):
            for name in _called_computations(rest, "to_apply", "calls"):
                yield {"": self._count(name, repeats)}

    def _collective(self, name: str, shape: str, opcode: str, rest: str, computation: str) -> _Bytes:
        """Returns the bytes that each device sends in one collective."""
        kind = opcode.removesuffix("-start")
        if kind != opcode:
            # The first half of an asynchronous pair holds its operands too.
            ends = (
                end_shape
                for _, end_shape, end_opcode, end_rest in self._computations[computation]
                if end_opcode == f"{kind}-done" and name in re.findall(r"[\w.-]+", end_rest)
            )
            shape = next(ends, shape)
        shape = re.sub(r"\{.*?\}|/\*.*?\*/", "", shape)
        arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
        size = sum(int(bits or 8) * math.prod(_numbers(sizes)) for bits, sizes in arrays) / 8
        groups = self._groups(rest)
        coordinates = np.unravel_index(groups, tuple(self._mesh.values())) if self._mesh else ()
        crossed = [bool(np.ptp(coordinate, axis=1).any()) for coordinate in coordinates]
        return round(size * _SEND_FACTORS[kind](groups.shape[1])) * np.array([True, *crossed], np.int64)

    def _groups(self, rest: str) -> np.ndarray:
        """Returns a row for each replica group of a collective, with its devices' indices in the flattened mesh."""
        groups = re.split(r"replica_groups=|source_target_pairs=|$", rest, maxsplit=1)[1]
        if listed := re.match(r"\{(\{[\d,{}]+\})\}", groups):
            return np.array([_numbers(group) for group in listed[1].split("},{")])
        if tiled := re.match(r"\[\d+,(\d+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)", groups):
            return _devices(tiled[2]).reshape(-1, int(tiled[1]))
        if mesh := re.match(r"mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", groups):
            sizes = {axis: int(size) for axis, size in re.findall(r"'(.*?)'=(\d+)", mesh[1])}
            devices = _devices(mesh[2] or f"[{math.prod(sizes.values())}]")
            return _along_axes(devices, sizes, re.findall(r"'(.*?)'(?::\((\d+)\)(\d+))?", mesh[3]))
        if groups and not groups.startswith("{}"):
            raise NotImplementedError(f"wire_bytes cannot read the replica groups {groups[:60]}")
        return np.arange(self._devices)[None]


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))


def _devices(text: str) -> np.ndarray:
    """Reads a list of devices, or `[2,4]T(1,0)` for a range that is reshaped and transposed."""
    if not text.startswith("["):
        return np.array(_numbers(text))
    shape, _, order = map(_numbers, text.partition("T"))
    return np.arange(math.prod(shape)).reshape(shape).transpose(order or range(len(shape))).reshape(-1)


def _along_axes(devices: np.ndarray, sizes: Mapping[str, int], axes: list[tuple[str, ...]]) -> np.ndarray:
    """Returns the replica groups along some mesh axes. A sub-axis comes with the size before it and its own size."""
    coordinates = dict(zip(sizes, np.indices(tuple(sizes.values())).reshape(len(sizes), -1), strict=True))
    count = 1
    for axis, size_before, sub_size in axes:
        size = int(sub_size or sizes[axis])
        stride = sizes[axis] // int(size_before or 1) // size
        coordinates[axis] = coordinates[axis] - coordinates[axis] // stride % size * stride
        count *= size
    return devices[np.lexsort(list(coordinates.values()))].reshape(-1, count)


def _called_computations(attributes: str, *keys: str) -> list[str]:
    """Returns the computations that an instruction's attributes name under these keys."""
    return [found[1] for key in keys if (found := re.search(rf"\b{key}=%?([\w.-]+)", attributes))]
