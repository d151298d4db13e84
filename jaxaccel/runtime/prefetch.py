"""`prefetch`: moving the next batches to a device while this one computes."""

import collections
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxaccel.kernels.checks import check_count
from jaxaccel.runtime import devices


def prefetch(batches: Iterable[Any], device: Any = "auto", depth: int = 2) -> Generator[Any, None, None]:
    """Yields each batch with its arrays on the device, and meanwhile reads and moves up to `depth` more.

    An error from `batches` is raised in its batch's turn. No thread outlives the batch that it reads.

    Args:
      batches: pytrees. Leaves that are not arrays of numbers pass as they are.
      device: a name as for `Runtime`, a `jax.Device` or a sharding.

    >>> [float(x.sum()) for x in prefetch((np.ones(n) for n in (1, 2)), "cpu")]
    [1.0, 2.0]
    """
    check_count("depth", depth, least=1)
    if not isinstance(device, jax.Device | jax.sharding.Sharding):
        device = devices.find(device)
    return _prefetched(iter(batches), device, depth)


class _Fetch(threading.Thread):
    """Reads one batch, after the fetch before it has read its own."""

    def __init__(self, source: Iterator[Any], device: Any, before: "_Fetch | None", stopped: threading.Event) -> None:
        super().__init__(name="jaxaccel-prefetch", daemon=True)
        self._source, self._device, self._before, self._stopped = source, device, before, stopped
        self.batches: list[Any] = []
        self.error: BaseException | None = None
        self._x64 = jax.config.jax_enable_x64  # which may be set for the caller's thread alone
        self.start()

    def run(self) -> None:
        if self._before:
            self._before.join()
            self._before = None
        try:
            if not self._stopped.is_set():
                with jax.enable_x64(self._x64):
                    self.batches.append(jax.block_until_ready(jax.tree.map(self._move, next(self._source))))
        except BaseException as error:
            self.error = None if isinstance(error, StopIteration) else error
            self._stopped.set()

    def _move(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMmT":
            # A CPU would use the array where it lies, and the source may fill it again.
            return jax.device_put(np.array(leaf), self._device)
        return jax.device_put(leaf, self._device) if isinstance(leaf, jax.Array) else leaf


def _prefetched(source: Iterator[Any], device: Any, depth: int) -> Generator[Any, None, None]:
    pending: collections.deque[_Fetch] = collections.deque()
    stopped, is_finalizing = threading.Event(), sys.is_finalizing
    try:
        while True:
            while len(pending) <= depth and not (pending and stopped.is_set()):
                pending.append(_Fetch(source, device, pending[-1] if pending else None, stopped))
            pending[0].join()
            fetch = pending.popleft()
            if fetch.error:
                raise fetch.error
            if not fetch.batches:
                return
            yield fetch.batches.pop()
    finally:
        stopped.set()
        for fetch in () if is_finalizing() else pending:  # when threads no longer run
            fetch.join()
