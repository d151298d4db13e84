"""From each instruction of a compiled program to the entries of the tape that it works for.

Most instructions keep their equation's label. A kernel that holds several equations is shared among them by their
FLOPs, and goes to its matmuls alone if it has any. What XLA adds, such as a copy in another layout, goes where its
result is used. A matmul that XLA has rewritten without its label is known by its size and its neighbours.
"""

import collections
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jaxaccel.profiling.hlo import HloProgram, Instruction
from jaxaccel.tape.entries import Entry
from jaxaccel.tape.labels import Labels

_MATMULS = ("dot", "convolution", "ragged-dot")
_FREE = ("parameter", "constant", "bitcast", "tuple", "get-tuple-element")
_DATA_MOVEMENT = (
    *_FREE,
    *("broadcast", "concatenate", "convert", "copy", "copy-done", "copy-start", "dynamic-slice", "iota"),
    *("dynamic-update-slice", "gather", "pad", "reshape", "reverse", "slice", "transpose"),
)


class Charge(NamedTuple):
    """The `share` of an instruction's time that goes to the entry with the id `entry`, as work of some `kind`."""

    entry: int
    kind: str
    share: float


def attribute(program: HloProgram, labels: Labels, entries: Sequence[Entry]) -> dict[str, list[Charge]]:
    """Returns the charges of each instruction, by its name. An instruction's shares add up to 1, if it has any."""
    return _Attribution(program, labels, entries).charges()


class _Attribution:
    def __init__(self, program: HloProgram, labels: Labels, entries: Sequence[Entry]) -> None:
        self._program = program
        self._labels = labels
        self._entries = entries
        fused = {name for x in program.instructions.values() if x.opcode == "fusion" for name in x.calls}
        self._bodies = [body for name, body in program.computations.items() if name not in fused]
        self._contents = {x.name: list(program.fused_instructions(x)) for body in self._bodies for x in body}
        self._users = collections.defaultdict(list)
        for instruction in (x for body in self._bodies for x in body):
            for operand in instruction.operands:
                self._users[operand].append(instruction.name)
        self._labelled = {name: self._labelled_entries(program.instructions[name]) for name in self._contents}
        all_inner = (inner for contents in self._contents.values() for inner in contents)
        self._claimed = {id for inner in all_inner for id in self._matmuls_of(inner)}
        self._matmuls = [entry for entry in entries if entry.kind == "matmul"]
        self._guesses: dict[str, int] = {}

    def charges(self) -> dict[str, list[Charge]]:
        charges = {name: self._direct_charges(self._program.instructions[name]) for name in self._contents}
        for body in self._bodies:
            for instruction in reversed(body):
                self._inherit_charges(instruction, self._users[instruction.name], charges)
            for instruction in body:
                self._inherit_charges(instruction, instruction.operands, charges)
            for instruction in body:
                if not charges[instruction.name]:
                    ids = self._labels.direct_entries(instruction.label)
                    charges[instruction.name] = self._share_among(dict.fromkeys(ids, 1))
        return charges

    def _labelled_entries(self, instruction: Instruction) -> list[int]:
        """Returns the entries that the work in an instruction stems from. The slices that a loop takes have none."""
        if instruction.is_control_flow:
            return self._labels.direct_entries(instruction.label)
        working = [inner for inner in self._contents[instruction.name] if inner.opcode not in _FREE]
        for candidates in (working, [instruction] if working else []):
            ids = (id for inner in candidates for id in self._entries_of(inner))
            if found := [id for id in dict.fromkeys(ids) if self._entries[id].kind != "control"]:
                return found
        return []

    def _entries_of(self, inner: Instruction) -> list[int]:
        """Returns the entries of an instruction's label. A native call stands for all the equations it replaced."""
        direct = self._labels.direct_entries(inner.label)
        return direct or (self._labels.nested_entries(inner.label) if inner.opcode == "custom-call" else [])

    def _matmuls_of(self, inner: Instruction) -> list[int]:
        ids = self._entries_of(inner) if inner.opcode in (*_MATMULS, "custom-call") else []
        return [id for id in ids if self._entries[id].kind == "matmul"]

    def _direct_charges(self, instruction: Instruction) -> list[Charge]:
        """Returns the charges that follow from what an instruction holds. They are empty for one that XLA added."""
        matmuls = []
        for inner in self._contents[instruction.name]:
            labelled = self._matmuls_of(inner)
            if labelled:
                matmuls += labelled
            elif inner.opcode in _MATMULS:
                matmuls += self._guess_matmul(instruction, inner)
        if matmuls:
            return self._share_among({id: self._entries[id].flops_once or 1 for id in matmuls})
        entries = [self._entries[id] for id in self._labelled[instruction.name]]
        weights = {entry.id: _work_outside_matmuls(entry) for entry in entries}
        if not any(weights.values()):
            weights = {entry.id: entry.bytes_once or 1 for entry in entries}
        return self._with_kind(instruction, self._share_among(weights))

    def _share_among(self, weights: Mapping[int, int]) -> list[Charge]:
        """Returns charges in proportion to `weights`, which are by entry id."""
        total = sum(weights.values())
        return [Charge(id, self._entries[id].kind, weight / total) for id, weight in weights.items() if weight]

    def _with_kind(self, instruction: Instruction, charges: list[Charge]) -> list[Charge]:
        """Returns the charges with the kind "data" if the instruction only moves data, and else unchanged."""
        if all(inner.opcode in _DATA_MOVEMENT for inner in self._contents[instruction.name]):
            return [charge._replace(kind="data") for charge in charges]
        return charges

    def _inherit_charges(
        self, instruction: Instruction, neighbours: Iterable[str], charges: dict[str, list[Charge]]
    ) -> None:
        """If an instruction has no charges, copies those of its first neighbour that has some."""
        if not charges[instruction.name]:
            inherited = next(filter(None, map(charges.get, neighbours)), [])
            charges[instruction.name] = self._with_kind(instruction, inherited)

    def _guess_matmul(self, instruction: Instruction, inner: Instruction) -> list[int]:
        """Returns the likeliest entry for a matmul that has lost its label, in a list that is empty if none fits."""
        if inner.name in self._guesses:  # A small loop's product is met twice: in the body, and in the loop's kernel.
            return [self._guesses[inner.name]]
        guessed = set(self._guesses.values())
        near = {
            *self._labelled[instruction.name],
            *self._nearest_entries(instruction, upstream=True),
            *self._nearest_entries(instruction, upstream=False),
        }
        values = {value.id for id in near for value in (*self._entries[id].inputs, *self._entries[id].outputs)}

        def similarity(entry: Entry) -> tuple[int, ...]:
            return (
                entry.id not in self._claimed,
                math.prod(entry.outputs[0].shape) == math.prod(inner.shape),
                entry.id not in guessed,
                sum(value.id in values for value in (*entry.inputs, *entry.outputs)),
                -min((abs(entry.id - id) for id in near), default=0),
            )

        best = max(self._matmuls, key=similarity, default=None)
        if best is None or (best.id in self._claimed and best.id not in near):
            return []
        self._guesses[inner.name] = best.id
        return [best.id]

    def _nearest_entries(self, start: Instruction, upstream: bool) -> set[int]:
        """Returns the entries of the first labelled instruction on each path upstream or downstream of `start`."""
        found: set[int] = set()
        seen = {start.name}
        pending = [start.name]
        while pending:
            name = pending.pop()
            for other in self._program.instructions[name].operands if upstream else self._users[name]:
                if other in seen:
                    continue
                seen.add(other)
                found.update(self._labelled[other])
                if not self._labelled[other] and all(inner.opcode in _DATA_MOVEMENT for inner in self._contents[other]):
                    pending.append(other)
        return found


def _work_outside_matmuls(entry: Entry) -> int:
    """Returns an entry's share of the work in a kernel without a matmul, which may still prepare or finish one."""
    if entry.kind == "matmul" or entry.flops_once is None:
        return sum(math.prod(value.shape) for value in entry.outputs)
    return entry.flops_once
