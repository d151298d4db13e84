"""A vector-symbolic sketch: bind chunks with random signs, bundle them by summing, and unbind after the all-reduce."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.training.compressor import Arrays, Compressor, Round, Shape, join, part, total

_CHUNK = 32
"""One random word holds the signs of a chunk."""


@dataclasses.dataclass(frozen=True)
class Sketch(Compressor):
    """A bundle sums neighbouring chunks, so a layer with large gradients does not drown one with small ones."""

    bundles: int
    chunks: int
    width: int

    feedback = 0.0

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "Sketch | None":
        if words < 1:
            return None
        bundles = ceil_div(words, _CHUNK)
        width = words // bundles if bundles < _CHUNK else _CHUNK
        chunks = ceil_div(total(shapes), words // width * width)
        return cls(ceil_div(total(shapes), chunks * width), chunks, width)

    def mean(self, values: Arrays, state: Any, round: Round) -> tuple[Arrays, Arrays, Any]:
        x = join(values, (self.bundles, self.chunks, self.width))
        bits = jax.random.bits(round.key, (self.bundles, self.chunks, 1), jnp.uint32)
        is_negative = (bits >> jnp.arange(self.width, dtype=jnp.uint32)[None, None]) & 1 == 1

        def bind(y: jax.Array) -> jax.Array:
            return jnp.where(is_negative, -y, y)

        own = bind(x).mean(axis=1, keepdims=True)
        mean = bind(round.workers.mean(own) * round.gain(self.chunks))
        return part(mean, values), part(x - bind(own), values), state
