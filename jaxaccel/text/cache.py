"""A decoder's keys and values, with what is needed to reuse them for a prompt that starts like the last one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxaccel.kernels.cached_attention import ring_slots
from jaxaccel.models.config import DecoderConfig

LONGEST_CHUNK = 256
"""The most positions that one pass adds to a cache."""


class Cache:
    """The cache of one call. It knows its tokens only if it has one row.

    Attributes:
      layers: a `KVCache` for each layer, or None for a decoder that keeps none. A pass donates and replaces them.
      rows: the sequences that it has room for.
    """

    def __init__(self, config: DecoderConfig, layers: Any, rows: int) -> None:
        self.layers = layers
        self.rows = rows
        self._config = config
        self._tokens: list[int] = []
        self._regime = 0
        self._least_prefix = 0
        """A shorter prefix has lost a part of its sliding window."""

    def reuse(self, prompt: np.ndarray, most: int) -> int:
        """Forgets all but the tokens that `prompt` starts with, up to `most`, and returns how many those are."""
        count = min(len(self._tokens), most)
        differences = np.flatnonzero(prompt[:count] != self._tokens[:count])
        count = int(differences[0]) if differences.size else count
        regime = self._config.rotary.regime(len(prompt))
        if count < self._least_prefix or regime != self._regime or self.layers is None:
            count = 0
            self._least_prefix = 0
        self._regime = regime
        del self._tokens[count:]
        return count

    def extend(self, tokens: list[int]) -> None:
        """Records tokens whose keys and values have been written after the others."""
        self._tokens += tokens

    def append_generated(self, token: int) -> None:
        """Records one more token, unless it was rotated with other frequencies than the prompt."""
        if self._config.rotary.regime(len(self._tokens) + 1) == self._regime:
            self._tokens.append(token)

    def mark_written(self, end: int) -> None:
        """Records that a pass wrote the positions before `end`, which may be padding or tokens that nobody took."""
        window = self._config.sliding_window
        if window and end > (slots := ring_slots(window, LONGEST_CHUNK)):
            self._least_prefix = max(self._least_prefix, end - slots + window - 1)


class CachePool:
    """Keeps the last cache of one row and the last of several. Calls may overlap, since each takes one for itself.

    Args:
      config: of the decoder.
      new_layers: returns empty `Cache.layers` for so many rows.
    """

    def __init__(self, config: DecoderConfig, new_layers: Callable[[int], Any]) -> None:
        self._config = config
        self._new_layers = new_layers
        self._idle: dict[bool, Cache] = {}

    @contextlib.contextmanager
    def borrow(self, rows: int) -> Iterator[Cache]:
        """Lends a cache. One that met an error is dropped."""
        cache = self._idle.pop(rows > 1, None)
        if cache is None or cache.rows != rows:
            del cache  # so that the two are never in memory together
            cache = Cache(self._config, self._new_layers(rows), rows)
        with contextlib.suppress(GeneratorExit):
            yield cache
        self._idle[rows > 1] = cache
