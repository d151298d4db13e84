"""Parts of a packed weight, made on the host with NumPy. Bits are only moved, so every value stays what it was.

A weight is seen as a stack of `[inputs, outputs]` matrices. A part keeps the stack axes, the exponent and the static
data, apart from `outer_shape`. If the side that is cut has several axes, the first gets the new size and the others 1.
"""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jaxaccel.formats import hadamard
from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.sizes import ceil_div
from jaxaccel.formats.spec import PANEL, Format, Scales, panel_count, stored_columns


def take_outputs(qw: QuantizedArray, columns: ArrayLike) -> QuantizedArray:
    """Chooses output columns of a packed weight.

    Args:
      qw: the weight. Of leaves that are mapped from a file, only the chosen columns are read.
      columns: the number of each column, in any order and with repeats. -1 stands for a column of zeros.

    Returns:
      A weight with `len(columns)` outputs, and NumPy leaves.
    """
    columns = _checked("take_outputs", "columns", columns, math.prod(qw.out_shape))
    layer_shape = _resized("take_outputs", qw, qw.out_axes, len(columns))
    width = stored_columns(len(columns))
    sources = np.full((panel_count(len(columns)), width), -1)
    sources.flat[: len(columns)] = columns

    def take(leaf: np.ndarray) -> np.ndarray:
        # Codes and scales without a set bit are zeros in every format.
        part = np.zeros((*qw.stack_shape, len(sources), leaf.shape[-2], width), leaf.dtype)
        for panel, wanted in enumerate(sources):
            for destination, source, count in _runs(wanted):
                first = source % PANEL
                part[..., panel, :, destination : destination + count] = leaf[
                    ..., source // PANEL, :, first : first + count
                ]
        return part

    return _with_leaves(qw, take(np.asarray(qw.codes)), take(np.asarray(qw.scales)), layer_shape)


def input_block(qw: QuantizedArray) -> int:
    """Returns the shortest run of inputs that can be moved: a group, a super-block or a Hadamard block."""
    return math.lcm(qw.spec.padded_inputs(1), hadamard.BLOCK if qw.rotated else 1)


def take_inputs(qw: QuantizedArray, blocks: ArrayLike, inputs: int | None = None) -> QuantizedArray:
    """Chooses blocks of `input_block(qw)` inputs of a packed weight.

    The weight's last block may be short. Where the part has more inputs in it, their values are finite but arbitrary.

    Args:
      qw: the weight.
      blocks: the number of each block, in any order and with repeats. -1 stands for a block of zeros.
      inputs: how many the part has, which must end in its last block. By default every block is whole, unless the
        weight's short block comes last.

    Returns:
      A weight with these inputs, and NumPy leaves.

    Raises:
      ValueError: if the weight is rotated, and the part would rotate other inputs than the weight does.
    """
    block = input_block(qw)
    total = math.prod(qw.in_shape)
    blocks = _checked("take_inputs", "blocks", blocks, ceil_div(total, block))
    lengths = np.where(blocks < 0, block, np.minimum(total - blocks * block, block))
    if inputs is None:
        inputs = block * (len(blocks) - 1) + int(lengths[-1]) if len(blocks) else 0
    if inputs < 0 or ceil_div(inputs, block) != len(blocks):
        raise ValueError(f"take_inputs: {inputs} inputs do not end in the last of {len(blocks)} blocks of {block}")
    if qw.rotated:
        _check_rotation(qw, lengths[blocks >= 0], np.minimum(inputs - np.flatnonzero(blocks >= 0) * block, block))
    spec = qw.spec

    def take(leaf: np.ndarray, rows_per_block: int, rows: int, zero: np.integer) -> np.ndarray:
        sources = (blocks[:, None] * rows_per_block + np.arange(rows_per_block)).ravel()[:rows]
        is_stored = (sources >= 0) & (sources < leaf.shape[-2])
        part = np.full((*leaf.shape[:-2], rows, leaf.shape[-1]), zero, leaf.dtype)
        part[..., is_stored, :] = leaf[..., sources[is_stored], :]
        return part

    codes = take(np.asarray(qw.codes), spec.code_rows(block), spec.code_rows(inputs), _word_of_zeros(spec))
    scales = np.asarray(qw.scales)
    if spec.scales is not Scales.COLUMN:
        scales = take(scales, spec.scale_rows(block), spec.scale_rows(inputs), np.uint16(0))
    return _with_leaves(qw, codes, scales, _resized("take_inputs", qw, qw.axes, inputs))


def _checked(caller: str, name: str, numbers: ArrayLike, count: int) -> np.ndarray:
    numbers = np.asarray(numbers)
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise ValueError(f"{caller}: {name} must be a list of integers, not {numbers.dtype}{list(numbers.shape)}")
    if (outside := numbers[(numbers < -1) | (numbers >= count)]).size:
        raise ValueError(f"{caller}: {name} must be from -1 to {count - 1}, not {outside[0]}")
    return numbers.astype(np.int64)


def _check_rotation(qw: QuantizedArray, before: np.ndarray, after: np.ndarray) -> None:
    """Raises if the part would rotate other inputs than the weight does, given each block's length in both."""
    shared = np.ceil(np.minimum(before, after) / hadamard.BLOCK)
    if (np.minimum(before // hadamard.BLOCK, shared) != np.minimum(after // hadamard.BLOCK, shared)).any():
        raise ValueError(
            f"take_inputs: {qw} is rotated in blocks of {hadamard.BLOCK} inputs, so a part must not end inside one, "
            "and the inputs after the last one can only end a part"
        )


def _runs(columns: np.ndarray) -> list[tuple[int, int, int]]:
    """Returns the destination, first column and length of each run of columns that lie side by side in a panel."""
    starts = np.flatnonzero((np.diff(columns, prepend=-3) != 1) | (columns % PANEL == 0))
    lengths = np.diff(starts, append=len(columns))
    runs = zip(starts.tolist(), columns[starts].tolist(), lengths.tolist(), strict=True)
    return [(destination, source, count) for destination, source, count in runs if source >= 0]


def _word_of_zeros(spec: Format) -> np.int32:
    """Returns a word of the codes of zero. They matter only where a block has no scales of its own to clear."""
    if spec.scales is not Scales.COLUMN:
        return np.int32(0)
    return np.uint32(sum(spec.offset << shift for shift in range(0, 32, spec.bits))).view(np.int32)


def _resized(caller: str, qw: QuantizedArray, axes: tuple[int, ...], size: int) -> tuple[int, ...]:
    if not axes:
        raise ValueError(f"{caller}: {qw} contracts the axes {qw.axes} of {qw.layer_shape}, so it has none to cut")
    sizes = dict.fromkeys(axes, 1) | {axes[0]: size}
    return tuple(sizes.get(axis, old) for axis, old in enumerate(qw.layer_shape))


def _with_leaves(
    qw: QuantizedArray, codes: np.ndarray, scales: np.ndarray, layer_shape: tuple[int, ...]
) -> QuantizedArray:
    leaves: dict[str, Any] = {"codes": codes, "scales": scales, "exponent": np.asarray(qw.exponent)}
    return dataclasses.replace(qw, **leaves, layer_shape=layer_shape, outer_shape=None)
