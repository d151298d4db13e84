"""Keeping arrays off the device, in host memory or in a temporary file."""

import contextlib
import dataclasses
import tempfile
import threading
import weakref
from typing import IO, Any

import chex
import jax
import numpy as np

from jaxaccel.formats.cache import VARIABLE, cache_folder, make_cache_folder
from jaxaccel.runtime.arena import Arena

_CACHE = "layers"


@dataclasses.dataclass(frozen=True)
class _OnDisk:
    """Stands for an array that is in the temporary file."""

    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # Closing tries again to write what a full disk refused.
        file.close()


class OffloadStore:
    """Keeps pytrees off the device until they are needed.

    Args:
      on_disk: whether to keep them in a temporary file, and not in the host's memory.
      device: the device that `fetch` moves them to.
    """

    def __init__(self, on_disk: bool, device: Any) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._file = None
        if on_disk:  # The usual temporary folder is often in memory.
            folder = make_cache_folder(_CACHE)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as this object)
            weakref.finalize(self, _discard, self._file)

    def store(self, tree: chex.ArrayTree) -> Any:
        """Stores a tree's arrays. Returns a tree of the same structure, whose leaves only `fetch` understands."""
        return jax.tree.map(self._store, tree)

    def fetch(self, tree: Any) -> chex.ArrayTree:
        """Returns the arrays of a tree from `store`, on the device."""
        arena = Arena()  # Its memory goes back to the system with the tree, which that of `malloc` would not.
        return jax.device_put(jax.tree.map(lambda leaf: self._fetch(leaf, arena), tree), self._device)

    def _store(self, leaf: Any) -> Any:
        array = np.asarray(leaf, order="C")
        if self._file is None:
            return array
        try:
            with self._lock:
                offset = self._file.seek(0, 2)
                self._file.write(array.reshape(-1).view(np.uint8).data)
                self._file.flush()
        except OSError as error:
            folder = cache_folder(_CACHE)
            raise OSError(f"cannot write to {folder}: {error.strerror}; set {VARIABLE} to another place") from error
        return _OnDisk(offset, array.shape, array.dtype)

    def _fetch(self, leaf: Any, arena: Arena) -> np.ndarray:
        if self._file is None:
            return leaf
        array = arena.zeros(leaf.shape, leaf.dtype)
        with self._lock:
            self._file.seek(leaf.offset)
            self._file.readinto(array.reshape(-1).view(np.uint8).data)
        return array
