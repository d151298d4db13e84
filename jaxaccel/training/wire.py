"""`wire_bytes`: what a compiled step sends, read from its collectives."""

import dataclasses
import math
import re
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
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
    """Bytes for one worker in one step."""

    sent: int
    received: int


@dataclasses.dataclass(frozen=True, repr=False)
class WireBytes(Traffic, Tabular):
    """What a worker moves in a step. `sent` and `received` are for the dearest way through the step.

    Attributes:
      branches: by name, the traffic of a whole step that takes that branch, and elsewhere the dearest.
      exact: False if a loop of unknown length holds collectives, which then count once.
    """

    branches: Mapping[str, Traffic]
    exact: bool

    __repr__ = Tabular.__repr__

    def table(self) -> Table:
        rows = [
            (name, format_bytes(traffic.sent), format_bytes(traffic.received))
            for name, traffic in (self.branches or {"every step": self}).items()
        ]
        notes = [] if self.exact else ["A loop of unknown length counts once, so a step may send more."]
        return Table("Bytes per worker and step", ("branch", "sent", "received"), rows, notes, numbers=(1, 2))


def wire_bytes(step: Callable[..., Any], *args: Any, **kwargs: Any) -> WireBytes:
    """Compiles `step(*args, **kwargs)`, and counts the bytes that its collectives move for each worker.

    Among `n` workers, an all-reduce of `b` bytes sends `2 b (n - 1) / n` from each, as a ring does, and as many
    arrive. Collectives over every mesh axis count. Nothing is run, and the network's own headers are not counted.

    >>> int(wire_bytes(lambda x: x + 1, 1.0).sent)
    0
    """
    jitted: Any = step if hasattr(step, "lower") else nnx.jit(step)
    compiled = jitted.lower(*args, **kwargs).compile()
    text = getattr(compiled, "compiled", compiled).as_text()  # Equinox wraps it
    if not text:
        raise ValueError("this platform does not show its compiled programs")
    return _Program(text).traffic()


class _Program:
    def __init__(self, text: str) -> None:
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
        most, branches = self._count("ENTRY", 1)
        named = {name: Traffic(count, count) for name, count in branches.items()}
        return WireBytes(most, most, types.MappingProxyType(named), self._exact)

    def _count(self, computation: str, repeats: int) -> tuple[int, dict[str, int]]:
        """The bytes of the dearest way through it, and of the dearest through each innermost branch."""
        most, savings = 0, dict[str, int]()
        for name, shape, opcode, rest in self._computations[computation]:
            if opcode.removesuffix("-start") in _SHARES:
                most += self._collective(name, shape, opcode, rest, computation) * repeats
                continue
            for ways in self._calls(opcode, rest, repeats):
                dearest = max(count for count, _ in ways.values())
                most += dearest
                for label, (count, inner) in ways.items() if dearest else ():
                    for branch, total in (inner or ({label: count} if label else {})).items():
                        unique = next(
                            n
                            for i in range(len(savings) + 1)
                            if (n := f"{branch} ({i + 1})" if i else branch) not in savings
                        )
                        savings[unique] = dearest - total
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
                self._exact &= bool(length) or not counts[0]
                yield {"": counts}
        elif opcode in ("call", "fusion") or opcode.endswith("-start"):
            for name in _named(rest, "to_apply", "calls"):
                yield {"": self._count(name, repeats)}

    def _collective(self, name: str, shape: str, opcode: str, rest: str, computation: str) -> int:
        if (kind := opcode.removesuffix("-start")) != opcode:
            # The first half of an asynchronous pair holds its operands too.
            ends = (
                s
                for _, s, op, r in self._computations[computation]
                if op == f"{kind}-done" and name in re.findall(r"[\w.-]+", r)
            )
            shape = next(ends, shape)
        shape, workers = re.sub(r"\{.*?\}|/\*.*?\*/", "", shape), self._group_size(rest)
        arrays = re.findall(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", shape)
        size = sum(int(bits or 8) * math.prod(map(int, re.findall(r"\d+", sizes))) for bits, sizes in arrays) / 8
        return round(size * _SHARES[kind](workers))

    def _group_size(self, rest: str) -> int:
        groups = rest.partition("replica_groups=")[2]
        if listed := re.match(r"\{\{([\d,]+)\}", groups):
            return listed[1].count(",") + 1
        if tiled := re.match(r"\[\d+,(\d+)\]<=", groups):
            return int(tiled[1])
        if mesh := re.match(r"mesh\[(.*?)\].*? \{(.*?)\}", groups):
            sizes = dict(re.findall(r"'(.*?)'=(\d+)", mesh[1]))
            return math.prod(
                int(part or sizes[axis]) for axis, part in re.findall(r"'(.*?)'(?::\(\d+\)(\d+))?", mesh[2])
            )
        if groups and not groups.startswith("{}"):
            raise NotImplementedError(f"wire_bytes cannot read the replica groups {groups[:60]}")
        return self._devices


def _named(attributes: str, *keys: str) -> list[str]:
    return [found[1] for key in keys if (found := re.search(rf"\b{key}=%?([\w.-]+)", attributes))]
