"""Host memory in huge pages, in which streaming through a model's weights causes far fewer TLB misses."""

import contextlib
import math
import mmap
import threading
from typing import Any

import numpy as np

_CHUNK_BYTES = 64 << 20
_HUGE_PAGE_BYTES = 2 << 20
_CACHE_LINE_BYTES = 64


class Arena:
    """A bump allocator for NumPy arrays. Each chunk of its memory is freed together with the last array in it."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)
        self._lock = threading.Lock()

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Returns an array of zeros, aligned so that a CPU device can use it without a copy."""
        size = math.prod(shape) * dtype.itemsize
        with self._lock:
            if size > len(self._free):
                self._free = _new_chunk(max(size, _CHUNK_BYTES))
            buffer = self._free[:size]
            self._free = self._free[size + -size % _CACHE_LINE_BYTES :]
        return buffer.view(dtype).reshape(shape)

    def copy(self, x: Any) -> np.ndarray:
        """Returns a copy of `x` in this arena, or `x` itself if it is in some arena already."""
        if isinstance(x, np.ndarray) and x.flags.c_contiguous and _is_in_chunk(x):
            return x
        array = self.zeros(x.shape, x.dtype)
        array[...] = x
        return array


class _Chunk(mmap.mmap):
    """An arena's memory. It has a class of its own so that it can be told from a mapped file."""


def _is_in_chunk(x: np.ndarray) -> bool:
    buffer = getattr(x.base, "base", None)
    return isinstance(buffer, memoryview) and isinstance(buffer.obj, _Chunk)


def _new_chunk(size: int) -> np.ndarray:
    memory = _Chunk(-1, size + _HUGE_PAGE_BYTES, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # Only Linux takes the advice.
        memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    return whole[-whole.ctypes.data % _HUGE_PAGE_BYTES :]
