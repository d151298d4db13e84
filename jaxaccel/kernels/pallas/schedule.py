"""The tiles of a packed matmul in each kernel, their limits, and what they cost on chip."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxaccel.display.table import Table, Tabular
from jaxaccel.display.units import format_bytes
from jaxaccel.formats.sizes import ceil_div, next_power_of_two
from jaxaccel.formats.spec import GROUP, PANEL, Format, Scales, panel_count
from jaxaccel.kernels.pallas.chips import KIB, Chip
from jaxaccel.kernels.pallas.limits import Hints, ScheduleError, require, require_memory

SERVED = ("ternary", "int4", "q4_k", "int8", "int8_channel")
"""The formats that the kernels can unpack."""
DEPTH = 16
"""The groups in a span: the contraction of one tensor-core instruction, and one TPU tile of 16-bit scales."""
SPAN = DEPTH * GROUP
"""The inputs in a span."""
QUAD_INPUTS = 4 * GROUP
"""What a GPU warp reads at once: one group for each lane of a quad."""
THREADS = 128
REGISTERS = 255


@dataclasses.dataclass(frozen=True)
class Problem:
    """The sizes of a packed matmul.

    Attributes:
      spec: the format of the weight.
      rows: the rows of each product.
      inputs: the inputs of the weight.
      outputs: the outputs of the weight.
      terms: how many bfloat16 values stand for one activation.
      batch: the number of products, each with a layer of its own.
    """

    spec: Format
    rows: int
    inputs: int
    outputs: int
    terms: int = 1
    batch: int = 1

    @property
    def groups(self) -> int:
        """The number of groups of inputs, padding included."""
        return self.spec.padded_inputs(self.inputs) // GROUP

    @property
    def spans(self) -> int:
        """The number of spans that cover the inputs."""
        return ceil_div(self.groups, DEPTH)

    @property
    def columns(self) -> int:
        """The number of outputs, padded to whole panels."""
        return panel_count(self.outputs) * PANEL

    def key(self, chip: Chip) -> str:
        """Returns the name under which the tuning cache keeps hints for problems like this one on a chip."""
        sizes = next_power_of_two(self.batch), self.terms, next_power_of_two(self.rows), self.inputs, self.outputs
        return f"{chip.name}-{chip.cores}-{chip.family}-{self.spec.name}-{'x'.join(map(str, sizes))}"


@dataclasses.dataclass(frozen=True, repr=False)
class Schedule(Tabular):
    """How a `matmul` is tiled on a GPU or TPU. `KernelHints.summary` returns one, and it prints as a table.

    Besides these attributes, you can rely on `registers`, `shared_bytes` and `high_pressure`. The other members serve
    the kernels, and may change.

    Attributes:
      chip: the chip, with its limits.
      problem: the format and the sizes of the matmul.
      tile_rows: the rows of one block.
      tile_columns: the outputs of one block.
      tile_inputs: the inputs of one step of the pipeline.
      stages: the depth of the pipeline.
      swizzle: the shared-memory swizzle in bytes, or None if the kernel has none.
      occupancy: the blocks per multiprocessor to aim for, or None if the kernel does not follow that hint.
    """

    kernel: ClassVar[str]
    chip: Chip
    problem: Problem
    tile_rows: int
    tile_columns: int
    tile_inputs: int
    stages: int
    swizzle: int | None = None
    occupancy: int | None = None

    @property
    def hints(self) -> Hints:
        """The value of each hint that the kernel follows."""
        fields = vars(self).items()
        return {name: value for name, value in fields if name not in ("chip", "problem") and value is not None}

    @property
    def row_tiles(self) -> int:
        """The number of tiles along the rows."""
        return ceil_div(self.problem.rows, self.tile_rows)

    @property
    def column_tiles(self) -> int:
        """The number of tiles along the columns."""
        return ceil_div(self.problem.columns, self.tile_columns)

    @property
    def tiles(self) -> int:
        """The number of tiles of the whole result."""
        return self.problem.batch * self.row_tiles * self.column_tiles

    @property
    def splits(self) -> int:
        """How many GPU blocks share the inputs of one tile, so that no multiprocessor idles. XLA adds their sums."""
        if self.occupancy is None:
            return 1
        wanted = max(self.occupancy * self.chip.cores // self.tiles, 1)
        return ceil_div(self.problem.spans, ceil_div(self.problem.spans, wanted))

    @property
    def steps(self) -> int:
        """The number of steps of one block's pipeline."""
        return ceil_div(ceil_div(self.problem.spans, self.splits) * SPAN, self.tile_inputs)

    def padded(self, x: jax.Array) -> jax.Array:
        """Pads activations with zeros.

        Args:
          x: `[batch, rows, inputs]`.

        Returns:
          `x` in whole tiles.
        """
        rows = self.row_tiles * self.tile_rows
        inputs = self.splits * self.steps * self.tile_inputs
        return jnp.pad(x, ((0, 0), (0, rows - x.shape[1]), (0, inputs - x.shape[2])))

    @property
    def largest_array(self) -> int:
        """The elements of the padded activations, or of the sums if they have more."""
        width = max(self.problem.terms * self.steps * self.tile_inputs, self.column_tiles * self.tile_columns)
        return self.problem.batch * self.splits * self.row_tiles * self.tile_rows * width

    @property
    def shared_bytes(self) -> int:
        """The bytes of a block's shared memory, or of VMEM, that the kernel uses."""
        raise NotImplementedError

    @property
    def registers(self) -> int | None:
        """A rough count of the registers of a GPU thread, or None on a TPU."""
        return None

    @property
    def warpgroups(self) -> int:
        """The number of warpgroups of a GPU block that multiply."""
        return 1

    @property
    def high_pressure(self) -> bool:
        """Whether memory or registers are so scarce that the kernel may spill or miss its occupancy."""
        return bool(self._pressures())

    def table(self) -> Table:
        """Returns the hints and their cost as a table."""
        problem = self.problem
        rows = list(self.hints.items())
        if self.registers:
            rows += [("splits of the inputs", self.splits), ("registers, about", self.registers)]
        title = f"[{problem.rows}, {problem.inputs}] @ {problem.spec.name}[{problem.inputs}, {problem.outputs}]"
        memory = "VMEM" if self.chip.family == "tpu" else "shared memory"
        notes = [f"High pressure on {pressure}" for pressure in self._pressures()]
        cells = [*rows, (memory, format_bytes(self.shared_bytes))]
        return Table(f"{title} on {self.chip.name}", ("", "value"), cells, notes, numbers=(1,))

    def check(self) -> None:
        """Raises `ScheduleError` unless the chip can run this schedule."""
        self._check_tiles()
        name = self.chip.name
        require(name, "occupancy", self.occupancy or 1, most=16)
        require(name, "stages", self.stages, most=16)
        require(name, "the estimate of registers for these tiles", self.registers or 0, most=REGISTERS)
        require_memory(name, self.hints, self.shared_bytes, self.chip.memory - KIB)

    def _check_tiles(self) -> None:
        raise NotImplementedError

    def _require_power_of_two(self, field: str, least: int, most: int) -> None:
        value = getattr(self, field)
        require(self.chip.name, field, value, multiple=least, most=most)
        if value != next_power_of_two(value):
            raise ScheduleError(f"KernelHints: {field} must be a power of two on {self.chip.name}, not {value}")

    def _pressures(self) -> list[str]:
        blocks = self.occupancy or 1
        found = []
        if self.shared_bytes * blocks > self.chip.memory * (1 if self.occupancy else 0.75):
            found.append(f"memory: {blocks} x {format_bytes(self.shared_bytes)} of {format_bytes(self.chip.memory)}")
        if self.registers and self.registers > min(REGISTERS - 15, 65536 / THREADS / self.warpgroups / blocks):
            found.append(f"registers: they may spill, or keep the occupancy under {blocks}")
        return found

    @property
    def _activation_bytes(self) -> int:
        """The bytes of the activations of one step."""
        return self.problem.terms * self.tile_rows * self.tile_inputs * 2

    @property
    def _weight_bytes(self) -> int:
        """The bytes of the codes and scales of one step."""
        spec = self.problem.spec
        scale_rows = 0 if spec.scales is Scales.COLUMN else max(self.tile_inputs, SPAN) // GROUP
        return self.tile_columns * (self.tile_inputs * spec.bits // 8 + scale_rows * 2)


class TpuSchedule(Schedule):
    """The schedule of the TPU kernel, whose grid walks along the inputs last."""

    kernel = "tpu"

    @property
    def shared_bytes(self) -> int:
        """The bytes of VMEM for each stage's activations and weights, and for the sums."""
        # Activations that are one block are copied once.
        copies = 1 if self.steps == self.row_tiles == self.problem.batch == 1 else self.stages
        sums = 2 * 4 * self.tile_rows * self.tile_columns
        return copies * self._activation_bytes + self.stages * self._weight_bytes + sums

    def _check_tiles(self) -> None:
        require(self.chip.name, "tile_rows", self.tile_rows, multiple=16)
        require(self.chip.name, "tile_columns", self.tile_columns, multiple=PANEL)
        require(self.chip.name, "tile_inputs", self.tile_inputs, multiple=SPAN)
        require(self.chip.name, "stages", self.stages, most=2)


class TritonSchedule(Schedule):
    """The schedule of the Triton kernel."""

    kernel = "triton"

    @property
    def shared_bytes(self) -> int:
        """The bytes of each stage's activations and weights."""
        return min(self.stages, self.steps) * (self._activation_bytes + self._weight_bytes)

    @property
    def registers(self) -> int:
        """A rough count of the registers for its sums, a plane with its scales, and activations."""
        plane = self.tile_columns * DEPTH // THREADS
        scales = {Scales.COLUMN: 0, Scales.GROUP: 1, Scales.SUPER: 2}[self.problem.spec.scales]
        return self.tile_rows * self.tile_columns // THREADS + plane * (4 + scales) + min(self.tile_rows, 64) + 16

    def _check_tiles(self) -> None:
        self._require_power_of_two("tile_rows", 16, 256)
        self._require_power_of_two("tile_columns", 64, PANEL)
        self._require_power_of_two("tile_inputs", SPAN // self.problem.spec.bits, SPAN)


class NarrowSchedule(Schedule):
    """The schedule of the Mosaic GPU kernel for few rows, whose warps take other inputs of the same few columns."""

    kernel = "narrow"

    @property
    def warpgroups(self) -> int:
        """The number of warpgroups, each of which takes one span of a step."""
        return self.tile_inputs // SPAN

    @property
    def row_pitch(self) -> int:
        """The distance between rows of the warps' sums in shared memory. It puts a quad's rows in different banks."""
        return self.tile_columns + 4

    @property
    def shared_bytes(self) -> int:
        """The bytes of every warp's float32 sums."""
        return 4 * self.warpgroups * self.tile_rows * self.row_pitch * 4

    @property
    def registers(self) -> int:
        """A rough count of the registers for two steps of codes, and for its activations and sums."""
        words = self.tile_columns // 8 * self.problem.spec.bits
        return 2 * words + self.tile_rows * 3 * self.problem.terms + 44

    def _check_tiles(self) -> None:
        self._require_power_of_two("tile_rows", 8, 16)
        self._require_power_of_two("tile_columns", 16, 32)
        # Before Hopper, Mosaic has no barrier between warpgroups.
        self._require_power_of_two("tile_inputs", SPAN, 4 * SPAN if self.chip.has_copy_engine else SPAN)


class WideSchedule(Schedule):
    """The schedule of the Mosaic GPU kernel for many rows, whose warps take other columns of the same activations."""

    kernel = "wide"

    @property
    def warpgroups(self) -> int:
        """The number of warpgroups. Two share each tile of activations, but take all of the registers."""
        return 2 if self.chip.family == "wgmma" and self.occupancy == 1 and self.tile_columns >= PANEL else 1

    @property
    def steps(self) -> int:
        """The number of steps of one block's pipeline, which need not cover whole spans."""
        return ceil_div(self.problem.groups * GROUP, self.splits * self.tile_inputs)

    @property
    def shared_bytes(self) -> int:
        """The bytes of each stage's activations. The weight does not pass through shared memory."""
        return min(self.stages, self.steps) * self._activation_bytes

    @property
    def registers(self) -> int:
        """A rough count of the registers for its sums, its codes and their unpacking, and any activations."""
        columns = self.tile_columns // self.warpgroups // 32
        words = columns * self.problem.spec.bits * self.tile_inputs // QUAD_INPUTS
        activations = 0 if self.chip.family == "wgmma" else min(self.tile_rows, 64)
        return columns * self.tile_rows // 4 + words + 12 * columns + activations + 24

    def _check_tiles(self) -> None:
        self._require_power_of_two("tile_rows", 8, 256)
        self._require_power_of_two("tile_columns", 64, self.warpgroups * PANEL)
        self._require_power_of_two("tile_inputs", QUAD_INPUTS, SPAN)


@dataclasses.dataclass(frozen=True)
class MatmulCall:
    """The argument of each kernel's `product`: a schedule with its operands.

    Attributes:
      schedule: the tiles to use.
      x: the activations, `[batch, rows, inputs]`.
      codes: the weight's codes, with one stack axis and whole panels.
      scales: its scales, likewise.
      exponent: the exponent of each layer.
      layers: `int32[batch]`, the layer of each product. One that is outside the stack gives NaN.
      weight_terms: how many bfloat16 values stand for one weight.
      interpret: as for `pallas_call`.
    """

    schedule: Schedule
    x: jax.Array
    codes: jax.Array
    scales: jax.Array
    exponent: jax.Array
    layers: jax.Array
    weight_terms: int
    interpret: Any
