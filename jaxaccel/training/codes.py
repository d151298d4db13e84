"""Top-k and ternary codes: messages of packed words, which cannot be summed on the way."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.training.compressor import Arrays, Compressor, Round, Shape, join, part, slice_scales, total


def shards_for(workers: int) -> int:
    return workers if workers > 2 else 1


def per_shard(shapes: Sequence[Shape], words: int, workers: int) -> tuple[int, int]:
    """The values and the words of one shard. A worker encodes each shard, and then the mean of its own."""
    shards = shards_for(workers)
    return ceil_div(total(shapes), shards), words // (shards + 1) if shards > 1 else words


@dataclasses.dataclass(frozen=True)
class Code(Compressor):
    """Encodes blocks of `length` neighbouring values, `blocks` of them to a shard.

    Two workers swap their messages. If more did, each would receive more the more they are. So each averages one
    shard for all, encodes that again, and takes what this loses into its own error (Tang et al., 2019).
    """

    blocks: int
    length: int

    def encode(self, x: jax.Array) -> jax.Array:
        """From `float32[blocks, length]` to `uint32[blocks, words]`."""
        raise NotImplementedError

    def decode(self, words: jax.Array) -> jax.Array:
        raise NotImplementedError

    def encode_shards(self, shards: jax.Array, values: Arrays, round: Round, stage: int) -> jax.Array:
        """Encodes all the shards of a worker's `values`, at stage 0, or the mean of its own one, at stage 1."""
        return jax.vmap(self.encode)(shards)

    def decode_shards(self, messages: jax.Array, round: Round, stage: int) -> jax.Array:
        return jax.vmap(self.decode)(messages)

    def mean(self, values: Arrays, state: Any, round: Round) -> tuple[Arrays, Arrays, Any]:
        workers = round.workers
        x = join(values, (shards_for(workers.count), self.blocks, self.length))
        message = self.encode_shards(x, values, round, 0)
        lost = x - self.decode_shards(message, round, 0)
        if len(x) == 1:
            mean = self.decode_shards(workers.gather(message[0]), round, 0).mean(axis=0)
        else:
            shard = self.decode_shards(lax.all_to_all(message, workers.axis, 0, 0), round, 0).mean(axis=0)
            reply = self.encode_shards(shard[None], values, round, 1)
            mean = self.decode_shards(workers.gather(reply[0]), round, 1)
            lost = lost.at[workers.index].add((shard - self.decode_shards(reply, round, 1)[0]) * workers.count)
        return part(mean, values), part(lost, values), state


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def _floats(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


@dataclasses.dataclass(frozen=True)
class TopK(Code):
    """The `kept` largest values of each block. A word is a float32 whose lowest 16 or fewer bits hold its place.

    A value is measured against its row and column. Else those with small gradients, which Adam moves as fast as the
    others, would never be sent.
    """

    kept: int

    @classmethod
    def default_feedback(cls, ratio: float) -> float:
        """A value waits about `1 / ratio` rounds for its turn, and must not be forgotten long before."""
        return max(0.8, 1 - 4 * ratio)

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "TopK | None":
        size, words = per_shard(shapes, words, workers)
        # Short blocks are quicker to search, but each should keep enough values for rounding to waste few words.
        blocks = max(min(ceil_div(size, 4096), words // 32), ceil_div(size, 65536))
        length = ceil_div(size, blocks)
        return cls(blocks, length, min(words // blocks, length)) if words >= blocks else None

    @property
    def _mask(self) -> np.uint32:
        return np.uint32((1 << (self.length - 1).bit_length()) - 1)

    def encode_shards(self, shards: jax.Array, values: Arrays, round: Round, stage: int) -> jax.Array:
        shape = shards_for(round.workers.count), self.blocks, self.length
        scales = join([jnp.broadcast_to(_scales(x), x.shape) for x in values], shape)
        return jax.vmap(self.encode)(shards, scales[round.workers.index][None] if stage else scales)

    def encode(self, x: jax.Array, scales: jax.Array | float = 1.0) -> jax.Array:
        # Where only other workers have a gradient, this one's scale is 0. Such rare values come first.
        places = lax.top_k(jnp.where(x == 0, 0, jnp.abs(x) / scales), self.kept)[1]
        rounded = _bits(jnp.take_along_axis(x, places, axis=1)) + self._mask // 2
        return rounded & ~self._mask | places.astype(jnp.uint32)

    def decode(self, words: jax.Array) -> jax.Array:
        places = jnp.arange(self.blocks)[:, None], (words & self._mask).astype(jnp.int32)
        return jnp.zeros((self.blocks, self.length), jnp.float32).at[places].set(_floats(words & ~self._mask))


def _scales(x: jax.Array) -> jax.Array:
    """Returns the usual size of each value. Those of a vector share one."""
    slices = jnp.squeeze(x)
    return slice_scales(slices).reshape(x.shape) if slices.ndim > 1 else jnp.abs(x).mean()


def _digits(group: int) -> int:
    return int(32 / math.log2(2 * group + 1))


@dataclasses.dataclass(frozen=True)
class Ternary(Code):
    """Each value is 0 or plus or minus its block's scale, and at most one in each `group` is not 0.

    A group's code is a digit of base `2 * group + 1`. Groups of one take 1.6 bits a value: 20 digits to a word. A
    block is its scale, then its words of digits.

    With error feedback, a code is the nearest one. Without, it is drawn so that its expectation is the value.
    """

    group: int

    saturation = 1 / 8

    @classmethod
    def default_feedback(cls, ratio: float) -> float:
        return 0.0

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "Ternary | None":
        size, words = per_shard(shapes, words, workers)
        for group in np.unique(np.geomspace(1, 32767, 256).round().astype(int)).tolist():
            per_word = _digits(group) * group
            for width in range(1, 65):
                if (blocks := ceil_div(size, width * per_word)) * (width + 1) <= words:
                    return cls(blocks, width * per_word, group)
        return None

    @property
    def _powers(self) -> np.ndarray:
        return np.array([(2 * self.group + 1) ** i for i in range(_digits(self.group))], np.uint32)[None, :, None]

    def encode_shards(self, shards: jax.Array, values: Arrays, round: Round, stage: int) -> jax.Array:
        if round.feedback:
            return jax.vmap(self.encode)(shards)
        draws = jax.random.uniform(jax.random.fold_in(round.key, stage), (self.blocks, 1, self.length // self.group))
        # The workers' draws are evenly spaced, so that their errors cancel where their gradients are alike.
        spaced = (draws + round.workers.index / round.workers.count) % 1
        return jax.vmap(self.encode_unbiased, (0, None))(shards, spaced.astype(jnp.float32))

    def encode_unbiased(self, x: jax.Array, draws: jax.Array) -> jax.Array:
        """Keeps each value with the chance `|value| / scale`, given a draw from [0, 1) for each group."""
        groups = x.reshape(self.blocks, self.group, -1)
        # The magnitudes of a group are laid end to end, and the one that the draw falls on is kept.
        ends = jnp.cumsum(jnp.abs(groups), axis=1)
        scale = ends[:, -1].max(axis=1)
        is_past = (ends > draws * scale[:, None, None]) & (groups != 0)
        nothing = np.uint32(2 * self.group + 1)
        first = jnp.where(is_past, self._codes(_bits(groups)), nothing).min(axis=1)
        return self._words(scale, first % nothing)

    def encode(self, x: jax.Array) -> jax.Array:
        # With the code in the low bits of each magnitude, one maximum finds a group's peak, its place and its sign.
        mask = np.uint32((1 << (2 * self.group).bit_length()) - 1)
        bits = _bits(x).reshape(self.blocks, self.group, -1)
        best = (bits & (np.uint32(0x7FFFFFFF) & ~mask) | self._codes(bits)).max(axis=1)
        peaks = _floats(best & ~mask)
        kept = peaks > 0.7 * peaks.mean(axis=1, keepdims=True)
        scale = jnp.where(kept, peaks, 0).sum(axis=1) / jnp.maximum(kept.sum(axis=1), 1).astype(jnp.float32)
        return self._words(scale, jnp.where(kept, best & mask, 0))

    def _codes(self, bits: jax.Array) -> jax.Array:
        """Returns the digit that stands for each value: its place in its group, and its sign."""
        return (bits >> 31) + np.arange(1, 2 * self.group, 2, dtype=np.uint32)[None, :, None]

    def _words(self, scale: jax.Array, digits: jax.Array) -> jax.Array:
        digits = digits.reshape(self.blocks, _digits(self.group), -1)
        return jnp.concatenate([_bits(scale)[:, None], (digits * self._powers).sum(axis=1, dtype=jnp.uint32)], axis=1)

    def decode(self, words: jax.Array) -> jax.Array:
        digits = (words[:, None, 1:] // self._powers % np.uint32(2 * self.group + 1)).reshape(self.blocks, 1, -1)
        positive, scale = np.arange(1, 2 * self.group, 2, dtype=np.uint32)[None, :, None], _floats(words[:, :1, None])
        values = jnp.where(digits == positive, scale, jnp.where(digits == positive + 1, -scale, 0))
        return values.reshape(self.blocks, self.length)
