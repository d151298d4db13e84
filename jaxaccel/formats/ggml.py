"""GGML's tensor types in our layout. Bits are only moved, so every value stays what it was.

The readers work on *quads*: uint32 values whose four bytes are the codes of four inputs in a row. Their arrays are
`[blocks, items, columns]`, so that NumPy's inner loops run along the 128 columns of a panel.
"""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import numpy as np

from jaxaccel.formats.array import QuantizedArray, Split
from jaxaccel.formats.spec import FORMATS, PANEL

BYTES = np.uint32(0x01010101)
_BYTES_AT_ONCE = 600_000
"""The source bytes of one step. Each NumPy call is then long enough for threads to overlap, and stays in the cache."""
QuadsAndScales = tuple[np.ndarray, np.ndarray]
"""For each block, its quads and its uint16 scales."""


Allocator = Callable[[tuple[int, ...], np.dtype], np.ndarray]


class Rows(Protocol):
    """The bytes of a tensor as `uint8[outputs, bytes]`, which need not all be in memory."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of rows, and the bytes of each."""

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class TensorType:
    """One of GGML's tensor types.

    Attributes:
      name: GGML's name for it.
      format: the name of our format that holds it.
      block: the number of values in a block.
      block_bytes: the size of a block.
      read: decodes `uint8[panels, columns, blocks, block_bytes]`. A float type needs no reader.
      is_exact: whether `format` holds this type's values as they are. If not, `repack` cannot take it.
    """

    name: str
    format: str
    block: int
    block_bytes: int
    read: Callable[[np.ndarray], QuadsAndScales] | None = None
    is_exact: bool = True


def _field(blocks: np.ndarray, start: int, end: int | None, dtype: str = "<u4") -> np.ndarray:
    """Returns these bytes of each block as `[blocks, items, columns]`."""
    items = np.ascontiguousarray(blocks[..., start:end].view(dtype).transpose(0, 2, 3, 1))
    return items.reshape(-1, *items.shape[2:])


def _spread(words: np.ndarray, width: int, run: int) -> np.ndarray:
    """Returns quads from runs of so many words, where the lowest field of each byte comes first, for the whole run."""
    blocks, _, columns = words.shape
    shifts = np.arange(0, 8, width, dtype=np.uint32)
    quads = words.reshape(blocks, -1, 1, run * columns) >> shifts[:, None]
    quads &= BYTES * np.uint32((1 << width) - 1)
    return quads.reshape(blocks, -1, columns)


def _nibbles(words: np.ndarray) -> np.ndarray:
    """Returns the eight nibbles of each block's one word, the lowest first."""
    return words >> np.arange(0, 32, 4, dtype=np.uint32)[:, None] & 15


def _legacy_reader(halves: int, bits: int) -> Callable[[np.ndarray], QuadsAndScales]:
    """Returns a reader of Q4_0, Q4_1, Q5_0 or Q5_1, whose blocks are one or two float16, any fifth bits and nibbles."""

    def read(blocks: np.ndarray) -> QuadsAndScales:
        quads = _spread(_field(blocks, -16, None), 4, 4)
        if bits == 5:  # The product moves each of four bits to a byte of its own.
            quads |= (_nibbles(_field(blocks, -20, -16)) * np.uint32(0x00204081) & BYTES) << 4
        signs = np.array([[0], [0x8000]][:halves], np.uint16)  # GGML adds what we subtract.
        return quads, _field(blocks, 0, 2 * halves, "<u2") ^ signs

    return read


def _q8_0(blocks: np.ndarray) -> QuadsAndScales:
    return _field(blocks, 2, 34) ^ BYTES * np.uint32(128), _field(blocks, 0, 2, "<u2")


def _q4_k(blocks: np.ndarray) -> QuadsAndScales:
    """Reads Q4_K, or Q5_K, which has its fifth bits before the nibbles."""
    quads = _spread(_field(blocks, -128, None), 4, 8)
    if blocks.shape[-1] == 176:
        quads |= _spread(_field(blocks, 16, 48), 1, 8) << 4
    sixes = _field(blocks, 4, 16, "u1").astype(np.uint16)
    first = sixes[:, :4]
    second = sixes[:, 4:8]
    rest = sixes[:, 8:]
    scale = np.concatenate([first & 63, rest & 15 | first >> 6 << 4], axis=1)
    minimum = np.concatenate([second & 63, rest >> 4 | second >> 6 << 4], axis=1)
    return quads, scale | minimum << 6 | _nibbles(_field(blocks, 0, 4)).astype(np.uint16) << 12


def _q6_k(blocks: np.ndarray) -> QuadsAndScales:
    quads = _spread(_field(blocks, 0, 128), 4, 16) | _spread(_field(blocks, 128, 192), 2, 8) << 4
    return quads, _field(blocks, 192, 210, "<u2")


def _tq2_0(blocks: np.ndarray) -> QuadsAndScales:
    return _spread(_field(blocks, 0, 64), 2, 8), _field(blocks, 64, 66, "<u2")


def _tq1_0(blocks: np.ndarray) -> QuadsAndScales:
    # A byte is a fraction of 256 whose base-3 digits are codes. Multiplying by 3 drops the first.
    words = _field(blocks, 0, 52).view(np.uint8)
    runs = (words[:, :8], 5), (words[:, 8:12], 5), (words[:, 12:], 4)
    fractions = np.concatenate([run * np.uint8(3**digit) for run, digits in runs for digit in range(digits)], axis=1)
    return (fractions.astype(np.uint16) * 3 >> 8).astype(np.uint8).view("<u4"), _field(blocks, 52, 54, "<u2")


TYPES = {
    0: TensorType("F32", "f32", 1, 4),
    1: TensorType("F16", "f16", 1, 2),
    2: TensorType("Q4_0", "int4", 32, 18, _legacy_reader(1, 4)),
    3: TensorType("Q4_1", "q4_1", 32, 20, _legacy_reader(2, 4)),
    6: TensorType("Q5_0", "q5_0", 32, 22, _legacy_reader(1, 5)),
    7: TensorType("Q5_1", "q5_1", 32, 24, _legacy_reader(2, 5)),
    8: TensorType("Q8_0", "int8", 32, 34, _q8_0),
    12: TensorType("Q4_K", "q4_k", 256, 144, _q4_k),
    13: TensorType("Q5_K", "q5_k", 256, 176, _q4_k),
    14: TensorType("Q6_K", "q6_k", 256, 210, _q6_k),
    30: TensorType("BF16", "bf16", 1, 2),
    34: TensorType("TQ1_0", "tq2_0", 256, 54, _tq1_0),
    35: TensorType("TQ2_0", "tq2_0", 256, 66, _tq2_0),
}
"""The supported tensor types, by their number in a GGUF file."""


def repack(rows: Rows, kind: TensorType, zeros: Allocator = np.zeros) -> QuantizedArray:
    """Returns the `[outputs, inputs]` weight that has these rows, with NumPy leaves from `zeros`."""
    inputs = rows.shape[1] // kind.block_bytes * kind.block
    like = Split((rows.shape[0], inputs), (1,)).abstract(kind.format, np.float32)
    codes, scales, exponent = (zeros(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(like))
    whole_panels = rows.shape[0] // PANEL
    step = max(_BYTES_AT_ONCE // (PANEL * rows.shape[1]), 1)
    runs = [slice(first, min(first + step, whole_panels)) for first in range(0, whole_panels, step)]
    if whole_panels < len(codes):
        runs.append(slice(whole_panels, len(codes)))
    for panels in runs:
        source = rows[panels.start * PANEL : panels.stop * PANEL]
        source = source.reshape(panels.stop - panels.start, -1, rows.shape[1])
        count, columns, _ = source.shape
        if kind.read is None:
            words = np.pad(source, ((0, 0), (0, 0), (0, -rows.shape[1] % 4))).view("<u4").mT
            scales[panels, 1, :columns] = 0x3F80  # the high half of 1.0
        else:
            quads, block_scales = kind.read(source.reshape(count, columns, -1, kind.block_bytes))
            words = _words(quads.reshape(-1, 8, columns), FORMATS[kind.format].bits).reshape(count, -1, columns)
            scales[panels, :, :columns] = block_scales.reshape(count, -1, columns)
        codes[panels, : words.shape[1], :columns] = words.view(np.int32)
    return jax.tree.unflatten(jax.tree.structure(like), (codes, scales, exponent))


def _words(quads: np.ndarray, bits: int) -> np.ndarray:
    """Returns `[groups, 8, columns]` quads as `[groups, bits, columns]` words."""
    if bits in (5, 6):
        return np.concatenate([_words(quads & BYTES * 15, 4), _words(quads >> 4 & BYTES * 3, bits - 4)], axis=1)
    fields = quads.reshape(len(quads), bits, 8 // bits, -1)
    words = fields[:, :, 0]
    for field in range(1, 8 // bits):
        words = words | fields[:, :, field] << field * bits
    return words
