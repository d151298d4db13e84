"""The description of each packed format. `kernels/cpu/format.h` holds the same table for the native code."""

import dataclasses
import enum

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


@dataclasses.dataclass(frozen=True)
class Format:
    """A weight is `(code - offset) * scale - minimum`, where the code is an unsigned integer of `bits` bits."""

    name: str
    bits: int
    offset: int
    scales: Scales

    def padded_inputs(self, inputs: int) -> int:
        block = SUPER_BLOCK if self.scales is Scales.SUPER else GROUP
        return -(-inputs // block) * block

    def code_rows(self, inputs: int) -> int:
        # A group fills exactly `bits` words at any width, so 5 and 6 bits need no other shape.
        return self.padded_inputs(inputs) // GROUP * self.bits

    def scale_rows(self, inputs: int) -> int:
        return 2 if self.scales is Scales.COLUMN else self.padded_inputs(inputs) // GROUP


FORMATS = {
    spec.name: spec
    for spec in (
        Format("ternary", bits=2, offset=1, scales=Scales.COLUMN),
        Format("int4", bits=4, offset=8, scales=Scales.GROUP),
        Format("q4_k", bits=4, offset=0, scales=Scales.SUPER),
        Format("int8", bits=8, offset=128, scales=Scales.GROUP),
    )
}


def panel_count(outputs: int) -> int:
    return -(-outputs // PANEL)
