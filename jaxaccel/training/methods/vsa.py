"""A vector-symbolic sketch: bind chunks with random signs, bundle them by summing, and unbind after the all-reduce."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.training.compressor import (
    Arrays,
    Compressor,
    Round,
    Shape,
    flatten_padded,
    random_sign_bits,
    total_size,
    unflatten,
)
from jaxaccel.training.workers import Workers

_CHUNK = 32
"""One random word holds the signs of a chunk."""


@dataclasses.dataclass(frozen=True)
class Sketch(Compressor):
    """A bundle sums neighbouring chunks, so a layer with large gradients does not drown one with small ones.

    Unbinding leaks some of its neighbours' gradient into each value. So the workers also count who has any gradient
    in each row and column, and what is frozen or unused everywhere gets zeros.

    Attributes:
      bundles: the number of bundles in a message.
      chunks: the number of chunks that one bundle sums.
      width: the number of values in a chunk, and so in a bundle.
      by_slice: whether the budget has room to count for each slice along each axis, and not only for each leaf.
    """

    bundles: int
    chunks: int
    width: int
    by_slice: bool

    @classmethod
    def default_feedback(cls, ratio: float) -> float:
        """Returns 0, because the sketch is unbiased."""
        return 0.0

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "Sketch | None":
        """Sets words aside for the counters, and spends the rest on bundles."""
        slices = sum(max(sum(shape), 1) for shape in shapes)
        by_slice = ceil_div(slices, _counters_per_word(workers)) <= words // 4
        words -= ceil_div(slices if by_slice else len(shapes), _counters_per_word(workers))
        if words < 1:
            return None
        bundles = ceil_div(words, _CHUNK)
        width = words // bundles if bundles < _CHUNK else _CHUNK
        chunks = ceil_div(total_size(shapes), words // width * width)
        return cls(ceil_div(total_size(shapes), chunks * width), chunks, width, by_slice)

    def mean(self, values: Arrays, state: Any, round: Round) -> tuple[Arrays, Arrays, Any]:
        """Binds and bundles the values, all-reduces the bundles, and unbinds their mean."""
        x = flatten_padded(values, (self.bundles, self.chunks, self.width))
        is_negative = random_sign_bits(round.key, (self.bundles, self.chunks), self.width)

        def bind(y: jax.Array) -> jax.Array:
            return jnp.where(is_negative, -y, y)

        bundled = bind(x).mean(axis=1, keepdims=True)
        mean = bind(round.workers.mean(bundled) * round.gain(self.chunks))
        masks = self._in_use(values, round.workers)

        def masked(flat: jax.Array) -> Arrays:
            return [jnp.where(mask, leaf, 0) for mask, leaf in zip(masks, unflatten(flat, values), strict=True)]

        return masked(mean), masked(x - bind(bundled)), state

    def _in_use(self, values: Arrays, workers: Workers) -> Arrays:
        """Returns for each leaf the mask of the values whose slices all hold a gradient on some worker."""
        leaf_of_flag = []
        flags = []
        for index, x in enumerate(values):
            kept_axes = range(x.ndim) if self.by_slice and x.ndim else [None]
            for kept in kept_axes:
                leaf_of_flag.append(index)
                flags.append((x != 0).any([axis for axis in range(x.ndim) if axis != kept], keepdims=True))
        masks = [jnp.ones((), bool)] * len(values)
        for index, flag in zip(leaf_of_flag, _any_worker(flags, workers), strict=True):
            masks[index] &= flag
        return masks


def _counters_per_word(workers: int) -> int:
    return 32 // workers.bit_length()


def _any_worker(flags: Arrays, workers: Workers) -> Arrays:
    """Returns which flags are set on any worker. They travel as counters that are packed into words and summed."""
    per_word = _counters_per_word(workers.count)
    bits = workers.count.bit_length()
    shifts = jnp.arange(per_word, dtype=jnp.uint32)[None] * bits
    counters = flatten_padded(flags, (ceil_div(sum(flag.size for flag in flags), per_word), per_word)).astype(
        jnp.uint32
    )
    words = workers.sum((counters << shifts).sum(axis=1, keepdims=True, dtype=jnp.uint32))
    return unflatten((words >> shifts) & (2**bits - 1) != 0, flags)


COMPRESSOR = Sketch
