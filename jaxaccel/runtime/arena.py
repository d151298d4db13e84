"""Host memory in huge pages, where streaming a model's weights misses far fewer address translations."""

import contextlib
import mmap
from typing import Any

import numpy as np

_CHUNK, _HUGE_PAGE, _LINE = 64 << 20, 2 << 20, 64


class Arena:
    """Its memory is freed chunk by chunk, with the last array in each."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def copy(self, x: Any) -> np.ndarray:
        """Aligned so that a CPU device takes it where it lies."""
        x = np.asarray(x)
        if x.nbytes > len(self._free):
            memory = mmap.mmap(-1, max(x.nbytes, _CHUNK) + _HUGE_PAGE, access=mmap.ACCESS_COPY)
            with contextlib.suppress(AttributeError, OSError):  # Only Linux takes the advice.
                memory.madvise(mmap.MADV_HUGEPAGE)
            whole = np.frombuffer(memory, np.uint8)
            self._free = whole[-whole.ctypes.data % _HUGE_PAGE :]
        own, self._free = (
            self._free[: x.nbytes].view(x.dtype).reshape(x.shape),
            self._free[x.nbytes + -x.nbytes % _LINE :],
        )
        own[...] = x
        return own
