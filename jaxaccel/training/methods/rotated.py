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
from jaxaccel.training.compressor import Arrays, Compressor, Round, Shape, random_sign_bits, slice_scales, total_size
from jaxaccel.training.methods.codes import Code, as_bits, as_floats, per_shard
from jaxaccel.training.methods.ternary import Ternary

_SIDE = 16
_BLOCK = _SIDE * _SIDE
_LEVELS = (16, 11, 9, 6, 5, 4, 3, 2)
"""For each number of digits in a word, the most levels that fit."""


@dataclasses.dataclass(frozen=True)
class Levels(Code):
    """Rotates each block at random, which makes its values nearly normal, and rounds them to evenly spaced levels.

    A block's message is its scale, and then its words of digits.
    """

    levels: int

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "Levels | None":
        """Chooses the most levels that fit the budget."""
        size, words = per_shard(shapes, words, workers)
        codes = (cls(ceil_div(size, _BLOCK), _BLOCK, levels) for levels in _LEVELS)
        return next((code for code in codes if code.blocks * (1 + code._words_per_block) <= words), None)

    @property
    def _powers(self) -> np.ndarray:
        """The place value of each digit in a word."""
        return np.array([self.levels**i for i in range(int(32 / math.log2(self.levels)))], np.uint32)[None, :, None]

    @property
    def _words_per_block(self) -> int:
        return ceil_div(self.length, self._powers.size)

    def encode_shards(self, shards: jax.Array, values: Arrays, round: Round, stage: int) -> jax.Array:
        """Flips signs at random, applies a Hadamard transform, and rounds."""
        rotated = _hadamard(shards * self._signs(round, stage))
        return jax.vmap(functools.partial(self.encode, unbiased=not round.feedback))(rotated)

    def decode_shards(self, messages: jax.Array, round: Round, stage: int) -> jax.Array:
        """Decodes the messages, and undoes the rotation."""
        return _hadamard(jax.vmap(self.decode)(messages)) * self._signs(round, stage)

    def _signs(self, round: Round, stage: int) -> jax.Array:
        """Returns the rotation's signs. If both stages had the same, the second would round with a bias."""
        is_negative = random_sign_bits(jax.random.fold_in(round.key, stage), (self.blocks, self.length // 32))
        return (1 - 2 * is_negative.astype(jnp.float32)).reshape(1, self.blocks, self.length)

    def encode(self, x: jax.Array, unbiased: bool = False) -> jax.Array:
        """Rounds a rotated shard to levels.

        By default a block's scale minimizes the squared error, as error feedback needs. With `unbiased`, it keeps the
        block's inner product with the original instead.
        """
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
        padded = jnp.pad(
            digits.astype(jnp.uint32), ((0, 0), (0, self._words_per_block * self._powers.size - self.length))
        )
        words = (padded.reshape(self.blocks, -1, self._words_per_block) * self._powers).sum(axis=1, dtype=jnp.uint32)
        return jnp.concatenate([as_bits(scale), words], axis=1)

    def decode(self, words: jax.Array) -> jax.Array:
        """Unpacks the digits, and returns the levels times their block's scale."""
        digits = (words[:, None, 1:] // self._powers % np.uint32(self.levels)).reshape(self.blocks, -1)
        centered = digits[:, : self.length].astype(jnp.float32) - (self.levels - 1) / 2
        return centered * as_floats(words[:, :1])


@dataclasses.dataclass(frozen=True)
class Rotated(Compressor):
    """Sends arrays as rotated `Levels`, and falls back to `Ternary` where those do not pay.

    An array gets ternary codes if its row and column scales would take over a third of its words. All arrays do if
    the budget is under one bit a value.

    Attributes:
      chosen: the indices of the arrays that are rotated.
      code: the code for those arrays.
      rest: the code for the other arrays, if there are any.
    """

    chosen: tuple[int, ...]
    code: Levels
    rest: Ternary | None

    saturation = 1 / 4

    @classmethod
    def default_feedback(cls, ratio: float) -> float:
        """Returns 0, because the codes are nearly unbiased."""
        return 0.0

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> Compressor | None:
        """Divides the budget between the rotated arrays, their scales and the other arrays."""
        words_per_value = words / total_size(shapes)
        chosen = tuple(
            n for n, shape in enumerate(shapes) if shape and 3 * sum(shape) <= words_per_value * math.prod(shape)
        )
        others = [shape for index, shape in enumerate(shapes) if index not in chosen]
        for_others = math.ceil(words_per_value * total_size(others))
        for_code = words - for_others - sum(sum(shapes[index]) for index in chosen)
        code = Levels.fit([shapes[index] for index in chosen], for_code, workers) if chosen else None
        rest = Ternary.fit(others, for_others, workers) if others else None
        if code and (rest or not others):
            return cls(chosen, code, rest)
        return Ternary.fit(shapes, words, workers)

    def mean(self, values: Arrays, state: Any, round: Round) -> tuple[Arrays, Arrays, Any]:
        """Averages both sets of arrays, and returns the results in the order of `values`."""
        others = [index for index in range(len(values)) if index not in self.chosen]
        means, errors = self._rotated_mean([values[index] for index in self.chosen], round)
        if self.rest:
            rest_means, rest_errors, _ = self.rest.mean([values[index] for index in others], (), round)
            means += rest_means
            errors += rest_errors
        order = np.argsort([*self.chosen, *others])
        return [means[position] for position in order], [errors[position] for position in order], state

    def _rotated_mean(self, values: Arrays, round: Round) -> tuple[Arrays, Arrays]:
        scales = [slice_scales(x, round.workers.mean) for x in values]
        scaled = [x / jnp.where(scale == 0, 1, scale) for x, scale in zip(values, scales, strict=True)]
        means, errors, _ = self.code.mean(scaled, (), round)
        return list(map(jnp.multiply, means, scales)), list(map(jnp.multiply, errors, scales))


def _hadamard(blocks: jax.Array) -> jax.Array:
    """Rotates each block, as a square along both its axes, and transposes it. It is its own inverse."""
    matrix = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 4) / 4
    rotate_rows = functools.partial(jnp.dot, b=matrix, precision=lax.Precision.HIGHEST)
    return rotate_rows(rotate_rows(blocks.reshape(-1, _SIDE, _SIDE)).mT).reshape(blocks.shape)


COMPRESSOR = Rotated
