"""Packing a small weight in blocks of a few fixed shapes. A program for its own shape would take longer to compile."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats.array import QuantizedArray, Split
from jaxaccel.formats.fit import exponent_for, pack_block
from jaxaccel.formats.spec import FORMATS, GROUP, PANEL, Scales, panel_count

MAX_VALUES = 1 << 22
"""A larger weight is packed by one program, which needs no copy of it."""
_BLOCK_ROWS = 1024

_pack_block = jax.jit(pack_block, static_argnums=0)


def quantize_in_blocks(w: np.ndarray, format: str, split: Split) -> tuple[QuantizedArray | None, float]:
    """Returns a packed weight with NumPy leaves and its relative error, or None and NaN if it is not finite."""
    spec = FORMATS[format]
    layers, inputs, outputs = split.matrices
    matrices = as_matrices(w, split)
    peaks = np.abs(matrices).max(axis=(1, 2))
    if not np.isfinite(peaks).all():
        return None, np.nan
    exponent = exponent_for(peaks.view(np.int32), np)
    length = spec.padded_inputs(inputs)
    panels = panel_count(outputs)
    padded = np.zeros((layers, length, panels * PANEL), np.float32)
    padded[:, :inputs, :outputs] = np.ldexp(matrices, -exponent[:, None, None])
    rows = padded.reshape(layers, length, panels, PANEL).swapaxes(1, 2)

    # A column's scale needs all of it. Groups have nothing to do with each other, so any run of them is a block.
    is_by_column = spec.scales is Scales.COLUMN
    pieces = rows.reshape(-1, length, PANEL) if is_by_column else rows.reshape(1, -1, PANEL)
    size = _BLOCK_ROWS
    while is_by_column and size < length:
        size *= 4
    is_real = np.resize(np.arange(length) < inputs, pieces.shape[1])
    blocks = [
        (piece[first : first + size], is_real[first : first + size])
        for piece in pieces
        for first in range(0, len(piece), size)
    ]
    pack = functools.partial(_pack_block, spec, length=np.float32(length))
    # All are started before any is awaited, so that the copies overlap the arithmetic.
    results = [pack(_pad_rows(block, size), _pad_rows(real, size)) for block, real in blocks]
    block_codes, block_scales, block_squares = zip(*results, strict=True)

    def concatenate(arrays: Sequence[jax.Array], rows_for: Callable[[int], int]) -> np.ndarray:
        """Joins one result of each block, without the rows that come from the block's padding."""
        pairs = zip(arrays, blocks, strict=True)
        return np.concatenate([np.asarray(array)[: rows_for(len(block))] for array, (block, _) in pairs])

    like = split.abstract(format, w.dtype, w.shape)
    columns = like.codes.shape[-1]
    codes = concatenate(block_codes, spec.code_rows)[:, :columns].reshape(like.codes.shape)
    scales = concatenate(block_scales, spec.scale_rows)[:, :columns].reshape(like.scales.shape)
    squares = concatenate(block_squares, lambda count: count // GROUP)
    layer_squares = squares.reshape(layers, -1, 2).sum(axis=1, dtype=np.float64)
    squared_error, squared_norm = np.exp2(2.0 * (exponent - exponent.max())) @ layer_squares
    packed = jax.tree.unflatten(jax.tree.structure(like), (codes, scales, exponent.reshape(like.exponent.shape)))
    return packed, float(np.sqrt(squared_error / max(squared_norm, 1e-30)))


def as_matrices(w: np.ndarray, split: Split) -> np.ndarray:
    """Returns the weight as `float32[layers, inputs, outputs]`."""
    return w.reshape(split.shape).transpose(split.order).reshape(split.matrices).astype(jnp.float32, copy=False)


def _pad_rows(rows: np.ndarray, count: int) -> np.ndarray:
    if len(rows) == count:
        return rows
    return np.concatenate([rows, np.zeros((count - len(rows), *rows.shape[1:]), rows.dtype)])
