"""Host memory in huge pages, where streaming a model's weights misses far fewer address translations."""

import contextlib
import math
import mmap
import threading
from typing import Any

import numpy as np

_CHUNK = 64 << 20
_HUGE_PAGE = 2 << 20
_LINE = 64


class Arena:
    """Its memory is freed chunk by chunk, with the last array in each."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Returns an array that is aligned so that a CPU device takes it where it lies."""
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if size > len(self._free):
                self._free = _new_chunk(max(size, _CHUNK))
            own = self._free[:size]
            self._free = self._free[size + -size % _LINE :]
        return own.view(dtype).reshape(shape)

    def copy(self, x: Any) -> np.ndarray:
        """Returns `x` in an arena. If it lies in one already, it stays there."""
        if isinstance(x, np.ndarray) and x.flags.c_contiguous and _is_in_chunk(x):
            return x
        own = self.zeros(x.shape, x.dtype)
        own[...] = x
        return own


class _Chunk(mmap.mmap):
    """Memory of an arena, as apart from a mapped file."""


def _is_in_chunk(x: np.ndarray) -> bool:
    buffer = getattr(x.base, "base", None)
    return isinstance(buffer, memoryview) and isinstance(buffer.obj, _Chunk)


def _new_chunk(size: int) -> np.ndarray:
    memory = _Chunk(-1, size + _HUGE_PAGE, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux takes the advice.
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    return whole[-whole.ctypes.data % _HUGE_PAGE :]
