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

# The share of its result that each of n workers sends, and receives, in a ring or by direct messages.
_SHARES: dict[str, Callable[[int], float]] = {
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
    """Runs the second branch if the condition holds, and else the first. `wire_bytes` finds their names."""
    with jax.named_scope(f"phases.{'.'.join(branches)}"):
        return jax.lax.cond(condition, *reversed(branches.values()))


@dataclasses.dataclass(frozen=True)
class Traffic:
    """Bytes for one device in one step.

    Attributes:
      sent: by all its collectives.
      received: as many.
      axes: by mesh axis, what it sends in the collectives that cross that axis. One may cross several.
    """

    sent: int
    received: int
    axes: Mapping[str, int]


@dataclasses.dataclass(frozen=True, repr=False)
class WireBytes(Traffic, Tabular):
    """What a device moves in a step. `sent`, `received` and `axes` are each for the most expensive way through it.

    Attributes:
      branches: by name, the traffic of a whole step that takes that branch, and elsewhere the most expensive.
      exact: False if a loop of unknown length holds collectives, which then count once.
    """

    branches: Mapping[str, Traffic]
    exact: bool

    __repr__ = Tabular.__repr__

    def table(self) -> Table:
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
      *args: its arguments.
      **kwargs: its keyword arguments.

    Returns:
      The bytes in all, by mesh axis in `axes`, and by branch in `branches`.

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
"""The bytes in all, and then those that cross each mesh axis."""


class _Program:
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

        most, branches = self._count("ENTRY", 1)
        named = {name: Traffic(*fields(count)) for name, count in branches.items()}
        return WireBytes(*fields(most), types.MappingProxyType(named), self._exact)

    def _count(self, computation: str, repeats: int) -> tuple[_Bytes, dict[str, _Bytes]]:
        """Returns the bytes of the most expensive way through it, and of that through each innermost branch."""
        most = np.zeros(1 + len(self._mesh), np.int64)
        savings: dict[str, _Bytes] = {}
        for name, shape, opcode, rest in self._computations[computation]:
            if opcode.removesuffix("-start") in _SHARES:
                most += self._collective(name, shape, opcode, rest, computation) * repeats
                continue
            for ways in self._calls(opcode, rest, repeats):
                highest = np.max([count for count, _ in ways.values()], axis=0)
                most += highest
                for label, (count, inner) in ways.items() if highest.any() else ():
                    for branch, total in (inner or ({label: count} if label else {})).items():
                        names = (f"{branch} ({i + 1})" if i else branch for i in itertools.count())
                        savings[next(n for n in names if n not in savings)] = highest - total
        return most, {branch: most - saved for branch, saved in savings.items()}

    def _calls(self, opcode: str, rest: str, repeats: int) -> Iterator[dict[str, Any]]:
        """For each choice that an instruction makes, the counts of its alternatives by name."""
        if opcode == "conditional":
            listed = re.search(r"branch_computations=\{(.*?)\}", rest)
            names = (
                re.findall(r"[\w.-]+", listed[1]) if listed else _named(rest, "false_computation", "true_computation")
            )
            scope = re.search(r'op_name="[^"]*phases\.([\w.]+)/cond"', rest)
            labels = scope[1].split(".") if scope else [f"branch {number}" for number in range(len(names))]
            yield {label: self._count(n, repeats) for label, n in zip(labels, names, strict=True)}
        elif opcode == "while":
            length = re.search(r'"known_trip_count":\{(?:"n":"(\d+)")?', rest)
            for name in _named(rest, "condition", "body"):
                counts = self._count(name, repeats * (int(length[1] or 0) if length else 1))
                self._exact &= bool(length) or not counts[0].any()
                yield {"": counts}
        elif opcode in ("call", "fusion") or opcode.endswith("-start"):
            for name in _named(rest, "to_apply", "calls"):
                yield {"": self._count(name, repeats)}

    def _collective(self, name: str, shape: str, opcode: str, rest: str, computation: str) -> _Bytes:
        if (kind := opcode.removesuffix("-start")) != opcode:
            # The first half of an asynchronous pair holds its operands too.
            ends = (
                s
                for _, s, op, r in self._computations[computation]
                if op == f"{kind}-done" and name in re.findall(r"[\w.-]+", r)
            )
            shape = next(ends, shape)
        shape = re.sub(r"\{.*?\}|/\*.*?\*/", "", shape)
        arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
        size = sum(int(bits or 8) * math.prod(_numbers(sizes)) for bits, sizes in arrays) / 8
        groups = self._groups(rest)
        places = np.unravel_index(groups, tuple(self._mesh.values())) if self._mesh else ()
        crossed = [bool(np.ptp(place, axis=1).any()) for place in places]
        return round(size * _SHARES[kind](groups.shape[1])) * np.array([True, *crossed], np.int64)

    def _groups(self, rest: str) -> np.ndarray:
        """Returns a row for each group of a collective, with the places of its devices in the flattened mesh."""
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
    """Returns the groups along some axes of a mesh. A part of an axis comes with the size before it and its own."""
    places = dict(zip(sizes, np.indices(tuple(sizes.values())).reshape(len(sizes), -1), strict=True))
    count = 1
    for axis, before, part in axes:
        size = int(part or sizes[axis])
        stride = sizes[axis] // int(before or 1) // size
        places[axis] = places[axis] - places[axis] // stride % size * stride
        count *= size
    return devices[np.lexsort(list(places.values()))].reshape(-1, count)


def _named(attributes: str, *keys: str) -> list[str]:
    return [found[1] for key in keys if (found := re.search(rf"\b{key}=%?([\w.-]+)", attributes))]
