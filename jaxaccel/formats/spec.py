"""The description of each packed format. `kernels/cpu/format.h` holds the same table for the native code."""

import dataclasses
import enum
from typing import Literal, get_args

from jaxaccel.formats.sizes import ceil_div

PANEL = 128
"""Output columns that are stored together: one TPU vector register is this wide."""

GROUP = 32
"""Inputs that share a scale, for weights and for activations."""

SUPER_BLOCK = 256
"""Inputs that share the float16 multipliers of a GGML K type."""


class Scales(enum.Enum):
    """How a format stores its scales, as rows of uint16."""

    COLUMN = enum.auto()
    """One float32 per column: its low half, then its high half."""
    GROUP = enum.auto()
    """One float16 per group."""
    SUPER = enum.auto()
    """Per group a 6-bit scale, a 6-bit minimum, and a nibble of the super-block's two float16 multipliers."""
    PAIR = enum.auto()
    """Per group a row of float16 scales, then one of float16 minima."""
    HALVES = enum.auto()
    """Per group an int8 scale for each half. A ninth row ends the super-block, with its float16 multiplier."""
    BLOCK = enum.auto()
    """One float16 per super-block."""


@dataclasses.dataclass(frozen=True)
class Format:
    """A weight is `(code - offset) * scale - minimum`, where the code is an unsigned integer of `bits` bits.

    With `floats`, a code is the bits of a float of that dtype.
    """

    name: str
    bits: int
    offset: int
    scales: Scales
    floats: str | None = None

    @property
    def rounds_whole_rows(self) -> bool:
        """Whether int8 activations have one scale per row, so that a product's sums are integers throughout."""
        return self.bits == 8 and self.scales is Scales.COLUMN

    def padded_inputs(self, inputs: int) -> int:
        block = SUPER_BLOCK if self.scales in (Scales.SUPER, Scales.HALVES, Scales.BLOCK) else GROUP
        return ceil_div(inputs, block) * block

    def code_rows(self, inputs: int) -> int:
        # A group fills exactly `bits` words at any width, so 5 and 6 bits need no other shape.
        return self.padded_inputs(inputs) // GROUP * self.bits

    def scale_rows(self, inputs: int) -> int:
        per_super_block = {Scales.PAIR: 16, Scales.HALVES: 9, Scales.BLOCK: 1}.get(self.scales, 8)
        return 2 if self.scales is Scales.COLUMN else self.padded_inputs(inputs) * per_super_block // SUPER_BLOCK


FORMATS = {
    spec.name: spec
    for spec in (
        Format("ternary", bits=2, offset=1, scales=Scales.COLUMN),
        Format("int4", bits=4, offset=8, scales=Scales.GROUP),
        Format("q4_k", bits=4, offset=0, scales=Scales.SUPER),
        Format("int8", bits=8, offset=128, scales=Scales.GROUP),
        Format("q4_1", bits=4, offset=0, scales=Scales.PAIR),
        Format("q5_0", bits=5, offset=16, scales=Scales.GROUP),
        Format("q5_1", bits=5, offset=0, scales=Scales.PAIR),
        Format("q5_k", bits=5, offset=0, scales=Scales.SUPER),
        Format("q6_k", bits=6, offset=32, scales=Scales.HALVES),
        Format("tq2_0", bits=2, offset=1, scales=Scales.BLOCK),
        Format("f16", bits=16, offset=0, scales=Scales.COLUMN, floats="float16"),
        Format("bf16", bits=16, offset=0, scales=Scales.COLUMN, floats="bfloat16"),
        Format("f32", bits=32, offset=0, scales=Scales.COLUMN, floats="float32"),
        Format("int8_channel", bits=8, offset=128, scales=Scales.COLUMN),
        Format("int5", bits=5, offset=16, scales=Scales.GROUP),
        Format("int6", bits=6, offset=32, scales=Scales.GROUP),
    )
}
FittedFormat = Literal["ternary", "int4", "q4_k", "int5", "int6", "int8", "int8_channel"]
"""The formats that `quantize` makes. The others hold the tensors of GGUF files as they are."""
FITTED: tuple[FittedFormat, ...] = get_args(FittedFormat)
Activations = Literal["int8", "float"]
"""Whether a product rounds its input to 8 bits."""


def stored_columns(outputs: int) -> int:
    """Returns the width of a weight's panels. One that would be a quarter padding or more is stored without it."""
    return outputs if 0 < outputs <= PANEL * 3 // 4 else PANEL


def panel_count(outputs: int) -> int:
    return ceil_div(outputs, PANEL)
