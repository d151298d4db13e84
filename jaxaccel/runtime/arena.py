"""Host memory in huge pages, where streaming a model's weights misses far fewer address translations."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np

_CHUNK, _HUGE_PAGE, _LINE = 64 << 20, 2 << 20, 64


class Arena:
    """Its memory is freed chunk by chunk, with the last array in each."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Aligned so that a CPU device takes it where it lies."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            memory = mmap.mmap(-1, max(size, _CHUNK) + _HUGE_PAGE, access=mmap.ACCESS_COPY)
            with contextlib.suppress(AttributeError, OSError):  # Only Linux takes the advice.
                memory.madvise(mmap.MADV_HUGEPAGE)
            whole = np.frombuffer(memory, np.uint8)
            self._free = whole[-whole.ctypes.data % _HUGE_PAGE :]
        own, self._free = self._free[:size], self._free[size + -size % _LINE :]
        return own.view(dtype).reshape(shape)

    def copy(self, x: Any) -> np.ndarray:
        own = self.empty(x.shape, x.dtype)
        own[...] = x
        return own
