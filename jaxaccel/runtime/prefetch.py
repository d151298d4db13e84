"""`prefetch`: moving the next batches to a device while this one computes."""

import collections
import sys
import threading
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import chex
import jax
import numpy as np

from jaxaccel.kernels.checks import check_count
from jaxaccel.runtime import devices


def prefetch(
    batches: Iterable[chex.ArrayTree], device: str | chex.Device | jax.sharding.Sharding = "auto", depth: int = 2
) -> Generator[chex.ArrayTree, None, None]:
    """Moves batches to a device on other threads, ahead of the loop that uses them.

    An error from `batches` is raised when the loop reaches that batch. Each thread ends with the batch that it reads,
    so stopping early leaves none running.

    Args:
      batches: an iterable of pytrees. Leaves that are not arrays of numbers pass through unchanged.
      device: where the arrays go: a name as for `Runtime`, a `jax.Device` or a sharding.
      depth: how many batches to read and move ahead of the one in use.

    Returns:
      A generator of the batches in their order, with their arrays on the device.

    Raises:
      ValueError: if `depth` is below 1, or there is no such device.

    Examples:
      >>> [float(x.sum()) for x in prefetch((np.ones(n) for n in (1, 2)), "cpu")]
      [1.0, 2.0]
    """
    check_count("depth", depth, least=1)
    if not isinstance(device, jax.Device | jax.sharding.Sharding):
        device = devices.find(device)
    return _prefetched(iter(batches), device, depth)


class _Fetch(threading.Thread):
    """A thread that reads and moves one batch, once the previous fetch has finished.

    Attributes:
      batches: holds the batch once it has arrived. It stays empty if the source is exhausted or fails.
      error: what the source raised, if anything.
    """

    def __init__(self, source: Iterator[Any], device: Any, previous: "_Fetch | None", stopped: threading.Event) -> None:
        super().__init__(name="jaxaccel-prefetch", daemon=True)
        self._source = source
        self._device = device
        self._previous = previous
        self._stopped = stopped
        self.batches: list[Any] = []
        self.error: BaseException | None = None
        self._x64 = jax.config.jax_enable_x64  # which may be set for the caller's thread alone
        self.start()

    def run(self) -> None:
        if self._previous:
            self._previous.join()
            self._previous = None
        try:
            if not self._stopped.is_set():
                with jax.enable_x64(self._x64):
                    self.batches.append(jax.block_until_ready(jax.tree.map(self._move, next(self._source))))
        except BaseException as error:
            self.error = None if isinstance(error, StopIteration) else error
            self._stopped.set()

    def _move(self, leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OSUMmT":
            # A CPU would use the array without a copy, and the source may fill it again.
            return jax.device_put(np.array(leaf), self._device)
        return jax.device_put(leaf, self._device) if isinstance(leaf, jax.Array) else leaf


def _prefetched(source: Iterator[Any], device: Any, depth: int) -> Generator[Any, None, None]:
    pending: collections.deque[_Fetch] = collections.deque()
    stopped = threading.Event()
    is_finalizing = sys.is_finalizing  # At exit, the module's globals may be gone before this generator is closed.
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
        if not is_finalizing():  # Threads no longer run once the interpreter shuts down.
            for fetch in pending:
                fetch.join()
