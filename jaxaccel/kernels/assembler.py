"""Turns a program into instructions for the machine that `cpu/program.h` describes.

A run of steps stays in the machine's accumulator, so only a value that is needed again goes to memory. Each level of
reductions is one pass over the row, which computes its arguments anew from the operands.
"""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from jaxaccel.kernels.programs import REDUCTIONS, SOURCES, Program, Step, check_program

_NAMES = """
    end load product store gather_sum gather_max fold_sum fold_max
    add sub sub_from mul div div_into max min lt le gt ge eq ne or select_n
    neg abs sign square sqrt rsqrt not exp expm1 log log1p tanh logistic erf erfc to_bfloat16
"""
OPCODES = {name: number for number, name in enumerate(_NAMES.split())}
"""The number of each instruction, in the order of `Op` in `cpu/program.h`."""

# What computes the same with its arguments swapped, for the operations where that is another one.
_SWAPPED = {"sub": "sub_from", "div": "div_into", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_NEUTRAL = {"sum": 0.0, "max": -np.inf}
_NO_OPERAND = -1
_ONE_PER_ROW = -1


def assemble(program: Program, columns: Sequence[int], width: int, *, after_product: bool) -> list[int]:
    """Checks and encodes a program.

    Args:
      program: the steps.
      columns: the number of columns of each operand of the call.
      width: the width of the rows that the program computes.
      after_product: whether it follows the product.

    Returns:
      The int32 words that `ProgramReader` reads.
    """
    check_program(program, after_product=after_product)
    for step in program:
        if step.op == "operand":
            _check_operand(step, columns, width)
    return _Assembler(program, columns).encode()


def _check_operand(step: Step, columns: Sequence[int], width: int) -> None:
    number, *first = step.args
    if number >= len(columns):
        raise ValueError(f"a program reads operand {number}, but the call has {len(columns)} operands")
    fits = first[0] + width <= columns[number] if first else columns[number] in (1, width)
    if not fits:
        where = f" from column {first[0]} on" if first else ""
        raise ValueError(f"operand {number} has {columns[number]} columns, but a program reads {width}{where}")


def _float_bits(value: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(value).view(np.int32))


class _Assembler:
    """Encodes one program. A value is the number of its step. It is wide if it varies along the row."""

    def __init__(self, program: Program, columns: Sequence[int]) -> None:
        self.ops: list[str] = []
        self.args: list[tuple[int, ...]] = []
        self.contents: list[tuple[int, int, int]] = []  # the `Place` of each value, should it need one
        self.is_wide: list[bool] = []
        self.level: list[int] = []  # how many passes of reductions must come before it
        self.known: dict[object, int] = {}
        values: list[int] = []
        for step in program:
            args = () if step.op in SOURCES else tuple(values[arg] for arg in step.args)
            values.append(self._define(step.op, args, self._contents(step, columns)))
        self.result = values[-1]

        self.places: dict[int, int] = {}
        self.instructions: list[tuple[int, int, int]] = []
        self.stored: set[int] = set()
        self.uses: collections.Counter[int] = collections.Counter()
        self.accumulator: int | None = None

    @staticmethod
    def _contents(step: Step, columns: Sequence[int]) -> tuple[int, int, int]:
        """Returns the fields of a `Place` for this step: its operand, its first column and the bits of its constant."""
        if step.op != "operand":
            return _NO_OPERAND, _ONE_PER_ROW, _float_bits(step.constant) if step.op == "constant" else 0
        number, *first = step.args
        default_column = _ONE_PER_ROW if columns[number] == 1 else 0
        return number, first[0] if first else default_column, 0

    def _define(self, op: str, args: tuple[int, ...], contents: tuple[int, int, int]) -> int:
        """Returns the value of a step, which is an earlier one's if that computes the same."""
        op = "mul" if op == "and" else op
        if op == "mul" and args[0] == args[1]:
            op = "square"
            args = args[:1]
        if (op, args, contents) not in self.known:
            self.known[op, args, contents] = len(self.ops)
            self.ops.append(op)
            self.args.append(args)
            self.contents.append(contents)
            varies = op == "product" or contents[1] != _ONE_PER_ROW or any(self.is_wide[arg] for arg in args)
            self.is_wide.append(varies and op not in REDUCTIONS)
            self.level.append(max((self.level[arg] for arg in args), default=0) + (op in REDUCTIONS))
        return self.known[op, args, contents]

    def encode(self) -> list[int]:
        needed = {self.result}
        for value in reversed(range(self.result + 1)):
            if value in needed:
                needed.update(self.args[value])
        per_row = [value for value in sorted(needed) if not self.is_wide[value] and self.ops[value] not in SOURCES]
        for level in range(self.level[self.result] + 1):
            gathered = [value for value in per_row if self.ops[value] in REDUCTIONS and self.level[value] == level + 1]
            self._row_pass([value for value in per_row if self.level[value] == level], gathered)
            self._block_pass(gathered)
        words = [len(self.places), len(self.instructions)]
        for triple in [*(self.contents[value] for value in self.places), *self.instructions]:
            words.extend(triple)
        return words

    def _row_pass(self, values: list[int], gathered_next: list[int]) -> None:
        """Computes these values once for the row, and starts the reductions that the next pass gathers."""
        for value in values:
            if self.ops[value] in REDUCTIONS:
                self._emit(self.ops[value].replace("reduce", "fold"), value)
                self.accumulator = value
                self._store(value)
            else:
                self._materialize(value)
        for value in gathered_next:
            neutral = _float_bits(_NEUTRAL[self.ops[value].removeprefix("reduce_")])
            self._load(self._define("constant", (), (_NO_OPERAND, _ONE_PER_ROW, neutral)))
            self._emit("store", value)
        self._end_pass()

    def _block_pass(self, reductions: list[int]) -> None:
        """Gathers these reductions, or computes the result if there are none."""
        self._count_uses([self.args[value][0] for value in reductions])
        for value in reductions:
            self._load(self.args[value][0])
            self._emit(self.ops[value].replace("reduce", "gather"), value)
        if not reductions:
            self._count_uses([self.result])
            self._load(self.result)
        self._end_pass()

    def _end_pass(self) -> None:
        self._emit("end")
        self.stored = {value for value in self.stored if not self.is_wide[value]}
        self.uses.clear()
        self.accumulator = None

    def _count_uses(self, values: Iterable[int]) -> None:
        for value in values:
            self.uses[value] += 1
            if self.uses[value] == 1 and not self._is_in_memory(value):
                self._count_uses(self.args[value])

    def _is_in_memory(self, value: int) -> bool:
        return value in self.stored or self.ops[value] in ("operand", "constant")

    def _load(self, value: int) -> None:
        """Brings a value into the accumulator."""
        if self.accumulator == value:
            return
        if self._is_in_memory(value):
            self._emit("load", value)
        elif self.ops[value] == "product":
            self._emit("product", value)
        else:
            self._compute(value)
        self.accumulator = value
        if self.uses[value] > 1 and not self._is_in_memory(value):
            self._store(value)

    def _materialize(self, value: int) -> None:
        """Brings a value into its place in memory."""
        if not self._is_in_memory(value):
            self._load(value)
        if not self._is_in_memory(value):
            self._store(value)

    def _store(self, value: int) -> None:
        self._emit("store", value)
        self.stored.add(value)

    def _compute(self, value: int) -> None:
        op = self.ops[value]
        first, *others = self.args[value]
        if len(others) == 1:
            second = others[0]
            if not self._is_in_memory(second):
                self._materialize(first)
            if self._is_in_memory(first) and (self.accumulator == second or not self._is_in_memory(second)):
                op = _SWAPPED.get(op, op)
                others = [first]
                first = second
        for other in others:
            self._materialize(other)
        self._load(first)
        self._emit(op, *others)

    def _emit(self, op: str, *values: int) -> None:
        places = [self.places.setdefault(value, len(self.places)) for value in values]
        place, other = [*places, 0, 0][:2]
        self.instructions.append((OPCODES[op], place, other))
