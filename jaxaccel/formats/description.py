"""`Format`: the description of a packed format, from which its layout and its kernels are made."""

import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxaccel.formats.sizes import ceil_div

PANEL = 128
"""The number of output columns that are stored together. One TPU vector register is this wide."""

GROUP = 32
"""The number of inputs that share a scale, for weights and for activations."""

SUPER_BLOCK = 256
"""The number of inputs that share the float16 multipliers of a GGML K type."""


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


class Columns(NamedTuple):
    """What a fit with a scale per column must know of its columns. Other fits ignore it.

    Attributes:
      length: the rows of a stored column. The fit may get more, which are zeros.
      shards: the names of the mapped axes along which other rows of the same columns lie. Reduce over them too, as
        with `lax.pmax(x, shards)`.
    """

    length: jax.Array | int
    shards: tuple[str, ...] = ()


Fit = Callable[["Format", jax.Array, Columns], tuple[jax.Array, jax.Array]]
"""Chooses the codes and scales of `float32[padded inputs, columns]` weights, whose magnitudes are under `2 ** 17`.

It is traced by `jax.jit`, and gets whole groups, super-blocks or columns, as its scales need. It returns each code less
the format's offset, in the order of the weights but in any shape and dtype, and the `uint16[scale rows, columns]`
scales, as a `pack_*_scales` function of `layout.py` makes them. Weights that are zero must stay zero.
"""


@dataclasses.dataclass(frozen=True)
class Format:
    """A packed format, in which a weight is `(code - offset) * scale - minimum`.

    The build reads `name`, `bits`, `offset`, `scales` and `floats` from the source, so write them as literals.

    Attributes:
      name: the name by which users and files know it.
      bits: the width of a code, which is an unsigned integer: 2, 4, 5, 6 or 8.
      offset: the code of zero.
      scales: how the scales and any minima are stored.
      floats: for a format whose codes are the bits of floats, their dtype.
      levels: how many codes are used, from 0 up, if not all `2 ** bits` are.
      fit: how `quantize` chooses codes and scales. A format that only holds GGUF tensors has none.
      typical_error: the relative error of `fit` on Gaussian weights, by which `max_bytes` compares formats.
      finer: the format that a weight is given instead when this one misses a tolerance. With None it stays in float.
      is_budget_choice: whether `max_bytes` may choose it, beside the 8-bit format that suits a weight's use.
    """

    name: str
    _: dataclasses.KW_ONLY
    bits: int
    offset: int
    scales: Scales
    floats: str | None = None
    levels: int | None = None
    fit: Fit | None = dataclasses.field(default=None, repr=False, compare=False)
    typical_error: float = 0.0
    finer: str | None = None
    is_budget_choice: bool = False

    def __post_init__(self) -> None:
        widths = (2, 4, 8) if self.scales is Scales.COLUMN else (2, 4, 5, 6, 8)
        if not self.floats and self.bits not in widths:
            raise ValueError(f"{self.name}: with {self.scales}, bits must be one of {widths}, not {self.bits}")
        if self.fit and self.scales is Scales.HALVES:
            raise ValueError(f"{self.name}: a format with a fit cannot have {self.scales}, which calibration lacks")
        if self.fit and not self.typical_error > 0:
            raise ValueError(f"{self.name}: a format with a fit needs a typical_error above 0")

    @property
    def highest_code(self) -> int:
        """The highest code that a fit may choose."""
        return (self.levels or 2**self.bits) - 1

    @property
    def rounds_whole_rows(self) -> bool:
        """Whether int8 activations have one scale per row, so that a product's sums are integers throughout."""
        return self.bits == 8 and self.scales is Scales.COLUMN

    def activation_span(self, inputs: int) -> int:
        """Returns how many of a row's int8 activations share a scale, as `kSpan` does in the native kernel."""
        if self.rounds_whole_rows:
            return inputs
        return 2 * GROUP if self.bits == 2 and self.scales in (Scales.COLUMN, Scales.BLOCK) else GROUP

    def padded_inputs(self, inputs: int) -> int:
        """Returns the number of inputs, rounded up to whole groups or super-blocks."""
        block = SUPER_BLOCK if self.scales in (Scales.SUPER, Scales.HALVES, Scales.BLOCK) else GROUP
        return ceil_div(inputs, block) * block

    def code_rows(self, inputs: int) -> int:
        """Returns the number of int32 words that hold the codes of one column."""
        # A group fills exactly `bits` words at any width, so 5 and 6 bits need no other shape.
        return self.padded_inputs(inputs) // GROUP * self.bits

    def scale_rows(self, inputs: int) -> int:
        """Returns the number of uint16 values that hold the scales of one column."""
        per_super_block = {Scales.PAIR: 16, Scales.HALVES: 9, Scales.BLOCK: 1}.get(self.scales, 8)
        return 2 if self.scales is Scales.COLUMN else self.padded_inputs(inputs) * per_super_block // SUPER_BLOCK


def stored_columns(outputs: int) -> int:
    """Returns the width of a weight's panels. One that would be a quarter padding or more is stored without it."""
    return outputs if 0 < outputs <= PANEL * 3 // 4 else PANEL


def panel_count(outputs: int) -> int:
    """Returns the number of panels that hold this many output columns."""
    return ceil_div(outputs, PANEL)
