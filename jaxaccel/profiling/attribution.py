"""From each instruction of a compiled program to the entries of the tape that it works for.

Most instructions keep their equation's label. A kernel that holds several equations is shared among them by their
FLOPs, and goes to its matmuls alone if it has any. What XLA adds, such as a copy in another layout, goes where its
result is used. A matmul that XLA has rewritten without its label is known by its size and its neighbours.
"""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxaccel.profiling.hlo import Instruction, Program
from jaxaccel.tape.entries import Entry
from jaxaccel.tape.labels import Labels

_MATMULS = ("dot", "convolution", "ragged-dot")
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
_MOVES = (
    *_FREE,
    *("broadcast", "concatenate", "convert", "copy", "copy-done", "copy-start", "dynamic-slice", "iota"),
    *("dynamic-update-slice", "gather", "pad", "reshape", "reverse", "slice", "transpose"),
)


class Charge(NamedTuple):
    """The part of an instruction's time that goes to one entry, as work of some kind."""

    entry: int
    kind: str
    share: float


def attribute(program: Program, labels: Labels, entries: Sequence[Entry]) -> dict[str, list[Charge]]:
    """Returns the charges of each instruction by its name. They add up to 1, or there are none."""
    return _Attribution(program, labels, entries).charges()


class _Attribution:
    def __init__(self, program: Program, labels: Labels, entries: Sequence[Entry]) -> None:
        self._program = program
        self._labels = labels
        self._entries = entries
        fused = {name for x in program.instructions.values() if x.opcode == "fusion" for name in x.calls}
        self._bodies = [body for name, body in program.computations.items() if name not in fused]
        self._parts = {x.name: list(program.parts(x)) for body in self._bodies for x in body}
        self._users = collections.defaultdict(list)
        for instruction in (x for body in self._bodies for x in body):
            for operand in instruction.operands:
                self._users[operand].append(instruction.name)
        self._labelled = {name: self._labelled_entries(program.instructions[name]) for name in self._parts}
        labelled = (id for parts in self._parts.values() for part in parts for id in self._matmuls_of(part))
        self._claimed = set(labelled)
        self._matmuls = [entry for entry in entries if entry.kind == "matmul"]
        self._guesses: dict[str, int] = {}

    def charges(self) -> dict[str, list[Charge]]:
        found = {name: self._own_charges(self._program.instructions[name]) for name in self._parts}
        for body in self._bodies:
            for instruction in reversed(body):
                self._borrow(instruction, self._users[instruction.name], found)
            for instruction in body:
                self._borrow(instruction, instruction.operands, found)
            for instruction in body:
                if not found[instruction.name]:
                    found[instruction.name] = self._shared(dict.fromkeys(self._labels.own(instruction.label), 1))
        return found

    def _labelled_entries(self, instruction: Instruction) -> list[int]:
        """Returns the entries that the working parts of an instruction stem from. A loop's slices stem from none."""
        if instruction.is_control:
            return self._labels.own(instruction.label)
        working = [part for part in self._parts[instruction.name] if part.opcode not in _FREE]
        for parts in (working, [instruction] if working else []):
            ids = (id for part in parts for id in self._entries_of(part))
            if found := [id for id in dict.fromkeys(ids) if self._entries[id].kind != "control"]:
                return found
        return []

    def _entries_of(self, part: Instruction) -> list[int]:
        """A native call stands for all the equations that it replaced."""
        own = self._labels.own(part.label)
        return own or (self._labels.within(part.label) if part.opcode == "custom-call" else [])

    def _matmuls_of(self, part: Instruction) -> list[int]:
        ids = self._entries_of(part) if part.opcode in (*_MATMULS, "custom-call") else []
        return [id for id in ids if self._entries[id].kind == "matmul"]

    def _own_charges(self, instruction: Instruction) -> list[Charge]:
        matmuls = []
        for part in self._parts[instruction.name]:
            found = self._matmuls_of(part)
            matmuls += found if found or part.opcode not in _MATMULS else self._unlabelled_matmul(instruction, part)
        if matmuls:
            return self._shared({id: self._entries[id].flops_once or 1 for id in matmuls})
        own = [self._entries[id] for id in self._labelled[instruction.name]]
        weights = {entry.id: _work_outside_matmuls(entry) for entry in own}
        charges = self._shared(weights if any(weights.values()) else {x.id: x.bytes_once or 1 for x in own})
        return self._with_kind(instruction, charges)

    def _shared(self, weights: Mapping[int, int]) -> list[Charge]:
        total = sum(weights.values())
        return [Charge(id, self._entries[id].kind, weight / total) for id, weight in weights.items() if weight]

    def _with_kind(self, instruction: Instruction, charges: list[Charge]) -> list[Charge]:
        """An instruction that only moves data is of that kind, whichever entries it does so for."""
        if all(part.opcode in _MOVES for part in self._parts[instruction.name]):
            return [charge._replace(kind="data") for charge in charges]
        return charges

    def _borrow(self, instruction: Instruction, neighbours: Iterable[str], found: dict[str, list[Charge]]) -> None:
        """Gives an instruction without charges those of its first neighbour that has some."""
        if not found[instruction.name]:
            charges = next(filter(None, map(found.get, neighbours)), [])
            found[instruction.name] = self._with_kind(instruction, charges)

    def _unlabelled_matmul(self, instruction: Instruction, part: Instruction) -> list[int]:
        if part.name in self._guesses:  # A small loop's product is met twice: in the body, and in the loop's kernel.
            return [self._guesses[part.name]]
        guessed = set(self._guesses.values())
        near = {
            *self._labelled[instruction.name],
            *self._nearest(instruction, upstream=True),
            *self._nearest(instruction, upstream=False),
        }
        values = {value.id for id in near for value in (*self._entries[id].inputs, *self._entries[id].outputs)}

        def likeness(entry: Entry) -> tuple[int, ...]:
            return (
                entry.id not in self._claimed,
                math.prod(entry.outputs[0].shape) == math.prod(part.shape),
                entry.id not in guessed,
                sum(value.id in values for value in (*entry.inputs, *entry.outputs)),
                -min((abs(entry.id - id) for id in near), default=0),
            )

        best = max(self._matmuls, key=likeness, default=None)
        if best is None or (best.id in self._claimed and best.id not in near):
            return []
        self._guesses[part.name] = best.id
        return [best.id]

    def _nearest(self, start: Instruction, upstream: bool) -> set[int]:
        """Returns the entries of the first labelled instructions on each way from this one."""
        found: set[int] = set()
        seen = {start.name}
        waiting = [start.name]
        while waiting:
            name = waiting.pop()
            for other in self._program.instructions[name].operands if upstream else self._users[name]:
                if other in seen:
                    continue
                seen.add(other)
                found.update(self._labelled[other])
                if not self._labelled[other] and all(part.opcode in _MOVES for part in self._parts[other]):
                    waiting.append(other)
        return found


def _work_outside_matmuls(entry: Entry) -> int:
    """For a kernel without a matmul, which may still prepare or finish one."""
    if entry.kind == "matmul" or entry.flops_once is None:
        return sum(math.prod(value.shape) for value in entry.outputs)
    return entry.flops_once
