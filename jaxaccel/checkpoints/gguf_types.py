"""The tensor types of GGUF files. One that has no format of its own is read by the `gguf` package, into int8."""

import functools

import numpy as np

from jaxaccel.checkpoints.source import require
from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.ggml import TYPES, Allocator, Rows, TensorType, repack
from jaxaccel.formats.spec import GROUP, PANEL

_Q8_0 = TYPES[8]
_Q8_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "i1", GROUP)])
_LARGEST_CODE = 127
_LARGEST_VALUE = _LARGEST_CODE * float(np.finfo(np.float16).max)
# Files have these types, and the `gguf` package has no name for them. I2_S is that of bitnet.cpp.
_UNLISTED_NAMES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 36: "I2_S", 42: "Q2_0", 43: "F8_E4M3"}


def tensor_type(number: int) -> TensorType:
    """Returns the type that has this number in a GGUF file.

    Raises:
      ValueError: if neither we nor the `gguf` package can read that type.
    """
    if number in TYPES:
        return TYPES[number]
    return _rounded_type(number)


@functools.cache
def _rounded_type(number: int) -> TensorType:
    gguf = require("gguf")
    try:
        theirs = gguf.GGMLQuantizationType(number)
    except ValueError:
        raise _unsupported(_UNLISTED_NAMES.get(number, str(number))) from None
    block, block_bytes = gguf.GGML_QUANT_SIZES[theirs]
    if block % GROUP:
        raise _unsupported(theirs.name)
    try:
        gguf.dequantize(np.zeros((1, block_bytes), np.uint8), theirs)
    except NotImplementedError:
        raise _unsupported(theirs.name) from None
    return TensorType(name=theirs.name, format=_Q8_0.format, block=block, block_bytes=block_bytes, is_exact=False)


def _unsupported(name: str) -> ValueError:
    exact = ", ".join(kind.name for kind in TYPES.values())
    return ValueError(
        f"the type {name} is not supported; {exact} are, and the quantized types that the gguf package can dequantize"
    )


def read_matrix(rows: Rows, kind: TensorType, zeros: Allocator = np.zeros) -> QuantizedArray:
    """Packs a tensor of a GGUF file.

    Args:
      rows: its `uint8[outputs, bytes]`.
      kind: its type.
      zeros: allocates the leaves.

    Returns:
      The `[outputs, inputs]` weight, with NumPy leaves. Unless `kind.is_exact`, its values are rounded to int8.

    Raises:
      ValueError: if a value that is to be rounded is not finite, or is too large for a float16 scale.
    """
    if kind.is_exact:
        return repack(rows, kind, zeros)
    gguf = require("gguf")
    theirs = gguf.GGMLQuantizationType[kind.name]
    inputs = rows.shape[1] // kind.block_bytes * kind.block
    blocks = np.empty((rows.shape[0], inputs // GROUP), _Q8_0_BLOCK)
    for first in range(0, rows.shape[0], PANEL):
        with np.errstate(invalid="ignore", over="ignore"):  # `_round_to_q8_0` raises for these.
            values = gguf.dequantize(rows[first : first + PANEL], theirs)
        _round_to_q8_0(values, blocks[first : first + PANEL], kind)
    return repack(blocks.view(np.uint8), _Q8_0, zeros)


def _round_to_q8_0(values: np.ndarray, blocks: np.ndarray, kind: TensorType) -> None:
    """Writes the float32 `values` of a tensor of this type into `blocks`."""
    groups = values.reshape(*blocks.shape, GROUP)
    peaks = np.abs(groups).max(axis=-1)
    largest = peaks.max()
    if not np.isfinite(largest):
        raise ValueError(f"a {kind.name} tensor holds non-finite values (NaN or Inf)")
    if largest > _LARGEST_VALUE:
        raise ValueError(f"a {kind.name} tensor holds {largest:.3g}, and int8 reaches only {_LARGEST_VALUE:.3g}")
    # Scales are rounded up, since a subnormal one that was rounded down would put codes far out of range.
    wanted = peaks / _LARGEST_CODE
    scales = wanted.astype(np.float16)
    np.nextafter(scales, np.float16(np.inf), out=scales, where=scales < wanted)
    divisors = np.where(scales == 0, 1, scales).astype(np.float32)
    blocks["scale"] = scales
    blocks["codes"] = np.rint(groups / divisors[..., None])
