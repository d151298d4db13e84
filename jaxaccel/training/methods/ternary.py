"""Ternary quantization: each value becomes 0, or plus or minus the scale of its block."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.training.compressor import Arrays, Round, Shape
from jaxaccel.training.methods.codes import Code, as_bits, as_floats, per_shard


def _digits_per_word(group: int) -> int:
    return int(32 / math.log2(2 * group + 1))


@dataclasses.dataclass(frozen=True)
class Ternary(Code):
    """Each value is 0 or plus or minus its block's scale, and at most one value in each `group` is not 0.

    A group's code is a digit of base `2 * group + 1`. Groups of one take 1.6 bits a value, at 20 digits to a word. A
    block's message is its scale, and then its words of digits.

    With error feedback, values are rounded to the nearest code. Without it, rounding is stochastic and unbiased.
    """

    group: int

    saturation = 1 / 8

    @classmethod
    def default_feedback(cls, ratio: float) -> float:
        """Returns 0, because stochastic rounding is unbiased."""
        return 0.0

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "Ternary | None":
        """Chooses the smallest groups that fit the budget, and then the shortest blocks."""
        size, words = per_shard(shapes, words, workers)
        for group in np.unique(np.geomspace(1, 32767, 256).round().astype(int)).tolist():
            per_word = _digits_per_word(group) * group
            for width in range(1, 65):
                blocks = ceil_div(size, width * per_word)
                if blocks * (width + 1) <= words:
                    return cls(blocks, width * per_word, group)
        return None

    @property
    def _powers(self) -> np.ndarray:
        """The place value of each digit in a word."""
        return np.array([(2 * self.group + 1) ** i for i in range(_digits_per_word(self.group))], np.uint32)[
            None, :, None
        ]

    def encode_shards(self, shards: jax.Array, values: Arrays, round: Round, stage: int) -> jax.Array:
        """Rounds to the nearest code if there is error feedback, and else stochastically."""
        if round.feedback:
            return jax.vmap(self.encode)(shards)
        draws = jax.random.uniform(jax.random.fold_in(round.key, stage), (self.blocks, 1, self.length // self.group))
        # The workers' draws are evenly spaced, so that their errors cancel where their gradients are alike.
        spaced = (draws + round.workers.index / round.workers.count) % 1
        return jax.vmap(self.encode_unbiased, (0, None))(shards, spaced.astype(jnp.float32))

    def encode_unbiased(self, x: jax.Array, draws: jax.Array) -> jax.Array:
        """Keeps each value with the probability `|value| / scale`, given a uniform draw for each group."""
        groups = x.reshape(self.blocks, self.group, -1)
        # The magnitudes of a group are laid end to end, and the one that the draw falls on is kept.
        ends = jnp.cumsum(jnp.abs(groups), axis=1)
        scale = ends[:, -1].max(axis=1)
        is_past = (ends > draws * scale[:, None, None]) & (groups != 0)
        base = np.uint32(2 * self.group + 1)
        first = jnp.where(is_past, self._codes(as_bits(groups)), base).min(axis=1)
        return self._pack(scale, first % base)

    def encode(self, x: jax.Array) -> jax.Array:
        """Keeps the largest value of each group, unless it is small beside those of the block's other groups."""
        # With the code in the low bits of each magnitude, one maximum finds a group's peak, its place and its sign.
        mask = np.uint32((1 << (2 * self.group).bit_length()) - 1)
        bits = as_bits(x).reshape(self.blocks, self.group, -1)
        best = (bits & (np.uint32(0x7FFFFFFF) & ~mask) | self._codes(bits)).max(axis=1)
        peaks = as_floats(best & ~mask)
        kept = peaks > 0.7 * peaks.mean(axis=1, keepdims=True)
        scale = jnp.where(kept, peaks, 0).sum(axis=1) / jnp.maximum(kept.sum(axis=1), 1).astype(jnp.float32)
        return self._pack(scale, jnp.where(kept, best & mask, 0))

    def _codes(self, bits: jax.Array) -> jax.Array:
        """Returns the digit that stands for each value: its index in its group, and its sign."""
        return (bits >> 31) + np.arange(1, 2 * self.group, 2, dtype=np.uint32)[None, :, None]

    def _pack(self, scale: jax.Array, digits: jax.Array) -> jax.Array:
        """Returns the message of each block: its scale, and then its digits packed into words."""
        digits = digits.reshape(self.blocks, _digits_per_word(self.group), -1)
        return jnp.concatenate([as_bits(scale)[:, None], (digits * self._powers).sum(axis=1, dtype=jnp.uint32)], axis=1)

    def decode(self, words: jax.Array) -> jax.Array:
        """Unpacks the digits, and returns plus or minus the block's scale where they say."""
        digits = (words[:, None, 1:] // self._powers % np.uint32(2 * self.group + 1)).reshape(self.blocks, 1, -1)
        positive = np.arange(1, 2 * self.group, 2, dtype=np.uint32)[None, :, None]
        scale = as_floats(words[:, :1, None])
        values = jnp.where(digits == positive, scale, jnp.where(digits == positive + 1, -scale, 0))
        return values.reshape(self.blocks, self.length)


COMPRESSOR = Ternary
