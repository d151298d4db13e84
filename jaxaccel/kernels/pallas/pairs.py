"""From a packed weight in GPU memory to the pairs of bfloat16 values that tensor cores take.

A thread reads one group of a few neighbouring columns, straight into registers. So it needs one scale per column, and
no value crosses a lane.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaccel.formats import layout
from jaxaccel.formats.spec import PANEL, Format, Scales
from jaxaccel.kernels.pallas import unpack
from jaxaccel.kernels.pallas.mosaic import divide
from jaxaccel.kernels.pallas.registers import Registers
from jaxaccel.kernels.pallas.schedule import MatmulCall, Problem

BOTH = 0x10001
"""Multiplying a 16-bit value by this copies it into both halves of a pair."""


class Packed(NamedTuple):
    """What a thread loads in one step."""

    words: list[jax.Array]
    scales: list[jax.Array]


def operands(call: MatmulCall) -> list[jax.Array]:
    """Returns the arrays whose references `Reader.open` takes."""
    return [call.codes.reshape(-1), call.scales.reshape(-1), call.exponent, call.layers]


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads `[groups, columns]` tiles of one panel.

    Attributes:
      spec: the weight's format.
      tile: the shape and layout of a tile. The lanes of a quad hold four neighbouring groups.
      codes_ref: the codes of the whole stack, flat.
      scales_ref: its scales, flat.
      groups: the number of groups in a panel.
      panel: which of the stack's panels is read.
      column: the tile's first column, within the panel.
      layer_gain: two to the layer's exponent, or NaN if the stack has no such layer.
    """

    spec: Format
    tile: Registers
    codes_ref: Any
    scales_ref: Any
    groups: int
    panel: jax.Array
    column: jax.Array
    layer_gain: jax.Array

    @classmethod
    def open(
        cls, problem: Problem, tile: Registers, refs: Sequence[Any], item: jax.Array, column: jax.Array
    ) -> "Reader":
        """Returns a reader of the layer that this item of the batch uses, from this column on."""
        codes_ref, scales_ref, exponent_ref, layers_ref = refs
        (depth,) = exponent_ref.shape
        wanted = layers_ref[item]
        # With one layer, no load of the weight has to wait for that of the index.
        layer = lax.clamp(0, wanted, depth - 1) if depth > 1 else 0
        gain = jnp.where(layer == wanted, layout.power_of_two(exponent_ref[layer]), jnp.nan)
        panel, column = divide(column, PANEL)
        panel += layer * (problem.columns // PANEL)
        return cls(problem.spec, tile, codes_ref, scales_ref, problem.groups, panel, column, gain)

    def gain(self, row_layout: Any) -> jax.Array:
        """Returns the factor that `pairs` leaves out of each column."""
        width = self.tile.shape[1]
        if self.spec.scales is not Scales.COLUMN:
            return plgpu.layout_cast(jnp.full(width, self.layer_gain), row_layout)
        rows = (self.scales_ref.at[pl.ds((2 * self.panel + half) * PANEL + self.column, width)] for half in (0, 1))
        low, high = (plgpu.load(row, layout=row_layout, optimized=False).astype(jnp.int32) for row in rows)
        return lax.bitcast_convert_type(low | high << 16, jnp.float32) * self.layer_gain

    def load(self, first: jax.Array) -> Packed:
        """Returns the tile that starts at this group. Past the weight's end, the last group repeats."""
        words, *scales = (self.tile.gather(*read) for read in self._reads(first))
        return Packed(words, [row for rows in scales for row in rows])

    def prefetch(self, first: jax.Array) -> None:
        """Starts to bring the tile that starts at this group into the L2 cache."""
        for read in self._reads(first):
            self.tile.prefetch(*read)

    def _reads(self, first: jax.Array) -> Iterator[tuple[Any, jax.Array, Sequence[int]]]:
        """Yields the reference, the indices and the shifts of each read of the tile that starts at this group."""
        group_in_tile = self.tile.iota(0)
        group = self.panel * self.groups + jnp.minimum(first + group_in_tile, self.groups - 1)
        column = self.column + self.tile.iota(1)
        words = self.spec.bits * PANEL
        yield self.codes_ref, group * words + column, range(0, words, PANEL)
        if self.spec.scales is Scales.GROUP:
            yield self.scales_ref, group * PANEL + column, [0]
        if self.spec.scales is Scales.SUPER:
            # A quad reads all eight rows of its super-block, since each holds a nibble of the multipliers.
            yield self.scales_ref, (group & ~4) * PANEL + column, [0, 4 * PANEL]

    def pairs(self, packed: Packed, first: jax.Array, terms: int) -> Iterator[list[jax.Array]]:
        """Yields the 16 pairs of each group in the order of their inputs, each as `terms` pairs whose sum it is."""
        tile = self.tile
        codes = (pair for word in packed.words for pair in self._centred_codes(word))
        if self.spec.scales is Scales.COLUMN:
            yield from ([pair] for pair in codes)
            return
        scale, shift = self._factors(packed.scales, first)
        if terms == 1:
            scale = tile.pair(scale, scale)
            shift = tile.pair(shift, shift)
            yield from ([tile.multiply_add(pair, scale, shift)] for pair in codes)
            return
        for pair in codes:
            halves = (lax.bitcast_convert_type(bits, jnp.float32) for bits in (pair << 16, pair & -0x10000))
            low, high = (unpack.split(half * scale + shift, terms) for half in halves)
            yield [tile.pair(a.astype(jnp.float32), b.astype(jnp.float32)) for a, b in zip(low, high, strict=True)]

    @property
    def _centre(self) -> int:
        """What is taken off each code. The smaller a code is, the less the rounding of its scale matters."""
        return self.spec.offset or 1 << (self.spec.bits - 1)

    def _centred_codes(self, word: jax.Array) -> Iterator[jax.Array]:
        """Yields a word's pairs of `code - centre`, which are exact."""
        tile = self.tile
        bits = self.spec.bits
        one = tile.full(_twice(1), jnp.int32)
        # Neighbouring inputs lie in neighbouring bytes, and a pair wants them 16 bits apart.
        word = tile.swap_middle_bytes(word)
        for position in (byte * 8 + field * bits for field in range(8 // bits) for byte in (0, 1)):
            # Under the exponent of `base`, a field counts whole numbers where it lies in the 7 bits of a mantissa.
            # That takes one instruction for two codes, and GPUs convert integers far more slowly.
            if bits == 8:
                value = tile.mask_and_flip(word >> position, 0x7F * BOTH, _twice(128))
                # The eighth bit falls into the exponent, where it makes -128 of -256.
                shift = tile.mask_and_flip(word >> position, 0x80 * BOTH, _twice(-256))
            else:
                mantissa_bit = position % (7 // bits * bits)
                base = 128 >> mantissa_bit
                mask = ((1 << bits) - 1) << mantissa_bit
                value = tile.mask_and_flip(word >> (position - mantissa_bit), mask * BOTH, _twice(base))
                shift = tile.full(_twice(-base - self._centre), jnp.int32)
            yield tile.multiply_add(value, one, shift)

    def _factors(self, rows: list[jax.Array], first: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the float32 `scale` and `shift` that make a centred code into a weight."""
        rows = [row.astype(jnp.int32) for row in rows]
        if self.spec.scales is Scales.GROUP:
            return unpack.native_half(rows[0]), self.tile.full(0, jnp.float32)
        group = first + self.tile.iota(0)
        nibbles = (rows[0] >> 12 | rows[1] >> 12 << 16) << (group & 3) * 4
        multipliers = self.tile.sum_over_quad(nibbles)
        group_row = jnp.where(group & 4 == 0, rows[0], rows[1])
        scale = unpack.native_half(multipliers) * (group_row & 63).astype(jnp.float32)
        minimum = unpack.native_half(multipliers >> 16) * (group_row >> 6 & 63).astype(jnp.float32)
        return scale, self._centre * scale - minimum


def _twice(value: float) -> int:
    """Returns the pair that holds this value in both halves."""
    return int(np.full(2, value, jnp.bfloat16).view(np.int32)[0])
