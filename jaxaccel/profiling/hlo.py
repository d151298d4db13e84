"""Reading the text of a compiled program: its instructions, what each reads, and the labels that they kept."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxaccel.tape.labels import innermost_label

_COMPUTATION = re.compile(r"(?:ENTRY )?%?(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?(\S+) = (.+?) ([a-z][\w-]*)\((.*)")
_NAME = re.compile(r"%([\w.-]+)")
_OP_NAME = re.compile(r'op_name="((?:[^"\\]|\\.)*)"')

_COLLECTIVES = ("all-", "collective-", "ragged-all-to-all", "reduce-scatter", "send", "recv")
_CONTROL = ("while", "conditional")
_WRAPPERS = ("fusion", "call", "async-start")


class Instruction(NamedTuple):
    """One HLO instruction.

    Attributes:
      name: its name, which the profiler reports too.
      opcode: its operation, such as "dot" or "fusion".
      shape: the shape of its result, or of its first result.
      operands: the names of the instructions that it reads.
      calls: the names of the computations that it runs.
      label: the label of the equation that it stems from, or None if XLA did not keep one.
    """

    name: str
    opcode: str
    shape: tuple[int, ...]
    operands: tuple[str, ...]
    calls: tuple[str, ...]
    label: int | None

    @property
    def is_collective(self) -> bool:
        """Whether it exchanges data between devices."""
        return self.opcode.startswith(_COLLECTIVES)

    @property
    def is_control_flow(self) -> bool:
        """Whether it is a loop or a conditional."""
        return self.opcode in _CONTROL


class HloProgram:
    """A compiled program, parsed from its text.

    Attributes:
      text: the program as XLA prints it.
      name: the name of its module, by which the profiler knows it.
      computations: the instructions of each computation, in an order in which they can run.
      instructions: the instructions of all computations, by name.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.name = text.split(maxsplit=2)[1].rstrip(",")
        self.computations: dict[str, list[Instruction]] = {}
        self.instructions: dict[str, Instruction] = {}
        body: list[Instruction] = []
        for line in text.splitlines():
            if header := _COMPUTATION.match(line):
                body = self.computations.setdefault(header[1], [])
            elif found := _INSTRUCTION.match(line):
                body.append(self._parse(*found.groups()))
                self.instructions[body[-1].name] = body[-1]

    def fused_instructions(self, instruction: Instruction) -> Iterator[Instruction]:
        """Yields the instructions that XLA fused into this one, or just this one if it is no fusion or call."""
        if instruction.opcode not in _WRAPPERS:
            yield instruction
            return
        for name in instruction.calls:
            yield from self._all_in(name)

    def _all_in(self, computation: str) -> Iterator[Instruction]:
        for inner in self.computations[computation]:
            if inner.is_control_flow:  # XLA makes one kernel of a small loop
                yield from (part for name in inner.calls for part in self._all_in(name))
            else:
                yield from self.fused_instructions(inner)

    def _parse(self, name: str, shape: str, opcode: str, rest: str) -> Instruction:
        names = _NAME.findall(rest.partition(", metadata={")[0])
        op_name = _OP_NAME.search(rest)
        sizes = shape.partition("[")[2].partition("]")[0]
        return Instruction(
            name=name,
            opcode=opcode,
            shape=tuple(map(int, re.findall(r"\d+", sizes))),
            operands=tuple(x for x in names if x in self.instructions),
            calls=tuple(x for x in names if x in self.computations),
            label=innermost_label(op_name[1]) if op_name else None,
        )
