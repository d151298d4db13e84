"""Choosing the tiles of a packed matmul, and what they cost on chip."""

import dataclasses
import itertools
from collections.abc import Iterator

from jaxaccel.display.table import Table, Tabular
from jaxaccel.display.units import format_bytes
from jaxaccel.formats.sizes import ceil_div, power_of_two_above
from jaxaccel.formats.spec import FORMATS, GROUP, PANEL, Format, Scales, panel_count
from jaxaccel.kernels import checks
from jaxaccel.kernels.pallas import cache, chips
from jaxaccel.kernels.pallas.chips import Chip
from jaxaccel.kernels.pallas.hints import KernelHints, Unfit, require, require_memory

SERVED = ("ternary", "int4", "q4_k", "int8", "int8_channel")
"""The formats that have a kernel. XLA runs the others."""
DEPTH = 16
"""The groups in a span: the contraction of one tensor-core instruction, and one TPU tile of 16-bit scales."""
SPAN = DEPTH * GROUP
FEW_ROWS = 32
THREADS, REGISTERS = 128, 255


@dataclasses.dataclass(frozen=True)
class Problem:
    """`batch` products of `[rows, inputs]` and `[inputs, outputs]`. Each activation is `terms` bfloat16 values."""

    spec: Format
    rows: int
    inputs: int
    outputs: int
    terms: int = 1
    batch: int = 1

    @property
    def spans(self) -> int:
        return ceil_div(self.spec.padded_inputs(self.inputs), SPAN)

    @property
    def columns(self) -> int:
        return panel_count(self.outputs) * PANEL

    def key(self, chip: Chip) -> str:
        sizes = power_of_two_above(self.batch), self.terms, power_of_two_above(self.rows), self.inputs, self.outputs
        return f"{chip.name}-{chip.cores}-{chip.family}-{self.spec.name}-{'x'.join(map(str, sizes))}"


@dataclasses.dataclass(frozen=True, repr=False)
class Schedule(Tabular):
    """A matmul on a chip, with every hint settled."""

    chip: Chip
    problem: Problem
    tile_rows: int
    tile_columns: int
    tile_inputs: int
    stages: int
    swizzle: int | None = None
    occupancy: int | None = None

    @property
    def hints(self) -> KernelHints:
        return KernelHints(**{name: value for name, value in vars(self).items() if name not in ("chip", "problem")})

    @property
    def row_tiles(self) -> int:
        return ceil_div(self.problem.rows, self.tile_rows)

    @property
    def column_tiles(self) -> int:
        return ceil_div(self.problem.columns, self.tile_columns)

    @property
    def splits(self) -> int:
        """How many GPU blocks share the inputs of one output tile. With many rows their sums would cost too much."""
        if self.occupancy is None or self.problem.rows > FEW_ROWS:
            return 1
        blocks, spans = self.problem.batch * self.row_tiles * self.column_tiles, self.problem.spans
        return ceil_div(spans, ceil_div(spans, ceil_div(self.occupancy * self.chip.cores, blocks)))

    @property
    def steps(self) -> int:
        """Of one block's pipeline."""
        return ceil_div(ceil_div(self.problem.spans, self.splits) * SPAN, self.tile_inputs)

    @property
    def shared_bytes(self) -> int:
        """Of a block's shared memory, or of VMEM."""
        problem, inputs = self.problem, self.tile_inputs
        scale_rows = 0 if problem.spec.scales is Scales.COLUMN else max(inputs, SPAN) // GROUP
        activations = problem.terms * self.tile_rows * inputs * 2
        stage = activations + self.tile_columns * (inputs * problem.spec.bits // 8 + scale_rows * 2)
        if self.chip.family == "tpu":
            # Activations that are one block are copied once.
            spare = (self.stages - 1) * activations if self.steps == self.row_tiles == problem.batch == 1 else 0
            return self.stages * stage - spare + 2 * 4 * self.tile_rows * self.tile_columns
        return min(self.stages, self.steps) * stage

    @property
    def registers(self) -> int | None:
        """A rough count per GPU thread: sums, a step's words and scales, operands in flight, and addresses."""
        if self.chip.family == "tpu":
            return None
        plane = self.tile_columns * DEPTH // THREADS
        scales = {Scales.COLUMN: 0, Scales.GROUP: 1, Scales.SUPER: 2}[self.problem.spec.scales]
        activations = 0 if self.chip.family == "wgmma" else min(self.tile_rows, 64)
        return self.tile_rows * self.tile_columns // THREADS + plane * (4 + scales) + activations + 16

    @property
    def high_pressure(self) -> bool:
        return bool(self._pressures())

    def _pressures(self) -> list[str]:
        blocks, found = self.occupancy or 1, []
        if self.shared_bytes * blocks > self.chip.memory * (1 if self.occupancy else 0.75):
            found.append(f"memory: {blocks} x {format_bytes(self.shared_bytes)} of {format_bytes(self.chip.memory)}")
        if self.registers and self.registers > min(REGISTERS - 15, 65536 / THREADS / blocks):
            found.append(f"registers: they may spill, or keep the occupancy under {blocks}")
        return found

    def table(self) -> Table:
        problem, rows = self.problem, [*self.hints.given().items()]
        if self.registers:
            rows += [("splits of the inputs", self.splits), ("registers, about", self.registers)]
        title = f"[{problem.rows}, {problem.inputs}] @ {problem.spec.name}[{problem.inputs}, {problem.outputs}]"
        memory = "VMEM" if self.chip.family == "tpu" else "shared memory"
        notes = [f"High pressure on {pressure}" for pressure in self._pressures()]
        cells = [*rows, (memory, format_bytes(self.shared_bytes))]
        return Table(f"{title} on {self.chip.name}", ("", "value"), cells, notes, numbers=(1,))

    def check(self) -> None:
        name, family = self.chip.name, self.chip.family
        if family == "tpu":
            require(name, "tile_rows", self.tile_rows, multiple=16)
            require(name, "tile_columns", self.tile_columns, multiple=PANEL)
            require(name, "tile_inputs", self.tile_inputs, multiple=SPAN)
            require(name, "stages", self.stages, most=2)
        else:
            least = {"tile_rows": 16 if family == "triton" else 8, "tile_columns": 64}
            least["tile_inputs"] = SPAN // self.problem.spec.bits
            for field, most in {"tile_rows": 256, "tile_columns": PANEL, "tile_inputs": SPAN}.items():
                require(name, field, value := getattr(self, field), multiple=least[field], most=most)
                if value != power_of_two_above(value):
                    raise Unfit(f"KernelHints: {field} must be a power of two on {name}, not {value}")
            require(name, "occupancy", self.occupancy or 1, most=16)
            require(name, "stages", self.stages, most=16)
            require(name, "the estimate of registers for these tiles", self.registers or 0, most=REGISTERS)
        require_memory(name, self.hints, self.shared_bytes, self.chip.memory - chips.KIB)


def choose(chip: Chip, problem: Problem, hints: KernelHints | None) -> Schedule:
    """From the hints, then from the cache, then from the heuristic."""
    hints = hints or KernelHints()
    try:
        return fit(chip, problem, hints.over(cache.read(problem.key(chip))))
    except Unfit:  # What was tuned need not fit with what is asked for.
        return fit(chip, problem, hints)


def fit(chip: Chip, problem: Problem, hints: KernelHints) -> Schedule:
    """The first of the heuristic's schedules that keeps the hints and fits."""
    applies = {"tile_rows", "tile_columns", "tile_inputs", "stages"}
    applies |= {"tpu": set(), "triton": {"occupancy"}}.get(chip.family, {"occupancy", "swizzle"})
    given = {name: value for name, value in hints.given().items() if name in applies}
    options = [dataclasses.replace(option, **given) for option in _preferred(chip, problem)]  # type: ignore[arg-type]
    valid = [option for option in options if _is_valid(option)]
    if not valid:
        options[-1].check()
    # A single stage overlaps nothing, so it is the last resort.
    valid = [option for option in valid if option.stages > 1] or valid
    relaxed = [option for option in valid if not option.high_pressure]
    return relaxed[0] if relaxed else min(valid, key=lambda option: option.shared_bytes)


def candidates(chip: Chip, problem: Problem) -> list[Schedule]:
    """What `autotune` times: the heuristic's choice, and those that differ from it in one hint."""
    first = fit(chip, problem, KernelHints())
    found = [first]
    for name, value in first.hints.given().items():
        others = (value - 1, value + 1) if name == "stages" else (value // 2, value * 2)
        found += [dataclasses.replace(first, **{name: n}) for n in others if n and name != "swizzle"]  # type: ignore[arg-type]
    return [option for option in found if _is_valid(option)]


def _is_valid(schedule: Schedule) -> bool:
    try:
        schedule.check()
    except Unfit:
        return False
    return True


def _preferred(chip: Chip, problem: Problem) -> Iterator[Schedule]:
    """From the best to the smallest."""
    rows, few = power_of_two_above(problem.rows), problem.rows <= FEW_ROWS
    if chip.family == "tpu":
        # Large tiles hide the cost of a step, and even ones waste nothing on padding.
        spans = max(n for n in range(1, 9 if few else 5) if problem.spans % n == 0)
        panels = max(n for n in range(1, 9) if problem.columns // PANEL % n == 0)
        for most, columns, inputs in ((512, panels * PANEL, spans * SPAN), (128, PANEL, SPAN)):
            yield Schedule(chip, problem, min(max(rows, 16), most), columns, inputs, 2)
        return
    triton = chip.family == "triton"
    rows = min(max(rows, 16 if triton else 8), 32 if problem.terms > 1 else 128 if chip.family == "wgmma" else 64)
    # A step of a whole span reads its scales once. With many rows the activations of a span would not fit.
    depths = [SPAN >> n for n in range(4) if 1 << n <= problem.spec.bits and (few or n or problem.spec.bits < 4)]
    for columns, inputs, stages in itertools.product(
        (PANEL, 64) if chip.family == "wgmma" and not few else (64,), depths, (3, 2, 1)
    ):
        yield Schedule(chip, problem, rows, columns, inputs, stages, None if triton else 128, 3 if few else 2)


def summary(
    hints: KernelHints, format: str, rows: int, inputs: int, outputs: int, activations: str, chip: str | None
) -> Schedule:
    if format not in SERVED:
        raise ValueError(f"summary: unknown format {format!r}; choose from {', '.join(SERVED)}")
    for name, size in (("rows", rows), ("inputs", inputs), ("outputs", outputs)):
        checks.check_count(name, size, least=1)
    checks.check_activations("summary", activations)
    try:
        target = chips.named(chip) if chip else chips.present() or chips.named("sm_90")
    except chips.Unserved as error:
        raise ValueError(f"summary: {error}") from None
    return choose(target, Problem(FORMATS[format], rows, inputs, outputs, 3 if activations == "float" else 1), hints)
