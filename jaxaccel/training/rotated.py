"""Unbiased codes of one to four bits, after a random rotation (EDEN: Vargaftik et al., 2022).

A rotation spreads the rounding's error evenly, and Adam needs it to be small beside each value's own size. So the
values are first divided by a scale for each row and column, on which the workers agree.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.training.codes import Code, Ternary, per_shard
from jaxaccel.training.compressor import Arrays, Compressor, Round, Shape, slice_scales, total

_SIDE = 16
_BLOCK = _SIDE * _SIDE
_LEVELS = (16, 11, 9, 6, 5, 4, 3, 2)
"""For each number of digits in a word, the most levels that fit."""


@dataclasses.dataclass(frozen=True)
class Levels(Code):
    """Rounds to evenly spaced levels, for the normally distributed values that a rotation makes of any block.

    A block is its scale, then its words of digits.
    """

    levels: int

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "Levels | None":
        size, words = per_shard(shapes, words, workers)
        codes = (cls(ceil_div(size, _BLOCK), _BLOCK, levels) for levels in _LEVELS)
        return next((code for code in codes if code.blocks * (1 + code._words) <= words), None)

    @property
    def _powers(self) -> np.ndarray:
        return np.array([self.levels**i for i in range(int(32 / math.log2(self.levels)))], np.uint32)[None, :, None]

    @property
    def _words(self) -> int:
        return ceil_div(self.length, self._powers.size)

    def encode_shards(self, shards: jax.Array, values: Arrays, round: Round, stage: int) -> jax.Array:
        rotated = _hadamard(shards * self._signs(round, stage))
        return jax.vmap(functools.partial(self.encode, unbiased=not round.feedback))(rotated)

    def decode_shards(self, messages: jax.Array, round: Round, stage: int) -> jax.Array:
        return _hadamard(jax.vmap(self.decode)(messages)) * self._signs(round, stage)

    def _signs(self, round: Round, stage: int) -> jax.Array:
        """Each stage has its own, or the second would round a mean of the first one's levels, with a bias."""
        bits = jax.random.bits(jax.random.fold_in(round.key, stage), (self.blocks, self.length // 32, 1), jnp.uint32)
        is_negative = (bits >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
        return (1 - 2 * is_negative.astype(jnp.float32)).reshape(1, self.blocks, self.length)

    def encode(self, x: jax.Array, unbiased: bool = False) -> jax.Array:
        """The scale gives the least error, which feedback needs, or else keeps the length along the block itself."""
        # This step is within 7% of the one with the least squared error (Max, 1960).
        step = 2.7 * self.levels**-0.73
        energy = jnp.square(x).sum(axis=1, keepdims=True)
        standardized = x * lax.rsqrt(jnp.maximum(energy / self.length, 1e-30))
        digits = jnp.clip(jnp.floor(standardized / step + self.levels / 2), 0, self.levels - 1)
        centered = digits - (self.levels - 1) / 2
        overlap = (x * centered).sum(axis=1, keepdims=True)
        if unbiased:
            scale = energy / jnp.maximum(overlap, 1e-30)
        else:
            scale = overlap / jnp.maximum(jnp.square(centered).sum(axis=1, keepdims=True), 1e-30)
        padded = jnp.pad(digits.astype(jnp.uint32), ((0, 0), (0, self._words * self._powers.size - self.length)))
        words = (padded.reshape(self.blocks, -1, self._words) * self._powers).sum(axis=1, dtype=jnp.uint32)
        return jnp.concatenate([lax.bitcast_convert_type(scale, jnp.uint32), words], axis=1)

    def decode(self, words: jax.Array) -> jax.Array:
        digits = (words[:, None, 1:] // self._powers % np.uint32(self.levels)).reshape(self.blocks, -1)
        centered = digits[:, : self.length].astype(jnp.float32) - (self.levels - 1) / 2
        return centered * lax.bitcast_convert_type(words[:, :1], jnp.float32)


@dataclasses.dataclass(frozen=True)
class Rotated(Compressor):
    """Arrays whose scales would take over a third of their words, and all under one bit a value, get ternary codes.

    Attributes:
      chosen: the numbers of the arrays that are rotated.
      code: for those.
      rest: for the others, if there are any.
    """

    chosen: tuple[int, ...]
    code: Levels
    rest: Ternary | None

    saturation = 1 / 4

    @classmethod
    def default_feedback(cls, ratio: float) -> float:
        return 0.0

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> Compressor | None:
        share = words / total(shapes)
        chosen = tuple(n for n, shape in enumerate(shapes) if shape and 3 * sum(shape) <= share * math.prod(shape))
        others = [shape for number, shape in enumerate(shapes) if number not in chosen]
        for_others = math.ceil(share * total(others))
        for_code = words - for_others - sum(sum(shapes[number]) for number in chosen)
        code = Levels.fit([shapes[number] for number in chosen], for_code, workers) if chosen else None
        rest = Ternary.fit(others, for_others, workers) if others else None
        return cls(chosen, code, rest) if code and (rest or not others) else Ternary.fit(shapes, words, workers)

    def mean(self, values: Arrays, state: Any, round: Round) -> tuple[Arrays, Arrays, Any]:
        others = [number for number in range(len(values)) if number not in self.chosen]
        means, lost = self._rotated_mean([values[number] for number in self.chosen], round)
        if self.rest:
            rest_means, rest_lost, _ = self.rest.mean([values[number] for number in others], (), round)
            means += rest_means
            lost += rest_lost
        order = np.argsort([*self.chosen, *others])
        return [means[place] for place in order], [lost[place] for place in order], state

    def _rotated_mean(self, values: Arrays, round: Round) -> tuple[Arrays, Arrays]:
        scales = [slice_scales(x, round.workers.mean) for x in values]
        scaled = [x / jnp.where(scale == 0, 1, scale) for x, scale in zip(values, scales, strict=True)]
        means, lost, _ = self.code.mean(scaled, (), round)
        return list(map(jnp.multiply, means, scales)), list(map(jnp.multiply, lost, scales))


def _hadamard(blocks: jax.Array) -> jax.Array:
    """Rotates each block, as a square along both its axes, and transposes it. Doing so twice gives the block back."""
    matrix = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 4) / 4
    rotate_rows = functools.partial(jnp.dot, b=matrix, precision=lax.Precision.HIGHEST)
    return rotate_rows(rotate_rows(blocks.reshape(-1, _SIDE, _SIDE)).mT).reshape(blocks.shape)
