"""Top-k sparsification: the largest values of each block, each with its index in its lowest bits."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.training.compressor import Arrays, Round, Shape, flatten_padded, slice_scales
from jaxaccel.training.methods.codes import Code, as_bits, as_floats, per_shard, shards_for


@dataclasses.dataclass(frozen=True)
class TopK(Code):
    """Sends the `kept` largest values of each block. A word is a float32 whose lowest 16 or fewer bits are its index.

    A value is ranked relative to its row and column. Otherwise rows with small gradients, which Adam moves as fast as
    the others, would never be sent.
    """

    kept: int

    @classmethod
    def default_feedback(cls, ratio: float) -> float:
        """Returns a feedback that keeps a value for most of the `1 / ratio` rounds that it waits to be sent."""
        return max(0.8, 1 - 4 * ratio)

    @classmethod
    def fit(cls, shapes: Sequence[Shape], words: int, workers: int) -> "TopK | None":
        """Chooses the blocks, and keeps as many values in each as the budget allows."""
        size, words = per_shard(shapes, words, workers)
        # Short blocks are quicker to search, but each should keep enough values for rounding to waste few words.
        blocks = max(min(ceil_div(size, 4096), words // 32), ceil_div(size, 65536))
        length = ceil_div(size, blocks)
        return cls(blocks, length, min(words // blocks, length)) if words >= blocks else None

    @property
    def _mask(self) -> np.uint32:
        """The low bits of a word, which hold an index into the block."""
        return np.uint32((1 << (self.length - 1).bit_length()) - 1)

    def encode_shards(self, shards: jax.Array, values: Arrays, round: Round, stage: int) -> jax.Array:
        """Encodes the shards, with each value ranked relative to the scale of its row and column."""
        shape = shards_for(round.workers.count), self.blocks, self.length
        scales = flatten_padded([jnp.broadcast_to(_scales(x), x.shape) for x in values], shape)
        return jax.vmap(self.encode)(shards, scales[round.workers.index][None] if stage else scales)

    def encode(self, x: jax.Array, scales: jax.Array | float = 1.0) -> jax.Array:
        """Keeps the values of each block that are largest after dividing by `scales`."""
        # Where only other workers have a gradient, this one's scale is 0. Such rare values come first.
        indices = lax.top_k(jnp.where(x == 0, 0, jnp.abs(x) / scales), self.kept)[1]
        rounded = as_bits(jnp.take_along_axis(x, indices, axis=1)) + self._mask // 2
        return rounded & ~self._mask | indices.astype(jnp.uint32)

    def decode(self, words: jax.Array) -> jax.Array:
        """Scatters the kept values into blocks of zeros."""
        indices = jnp.arange(self.blocks)[:, None], (words & self._mask).astype(jnp.int32)
        return jnp.zeros((self.blocks, self.length), jnp.float32).at[indices].set(as_floats(words & ~self._mask))


def _scales(x: jax.Array) -> jax.Array:
    """Returns the typical magnitude of each value. The values of a vector share one."""
    slices = jnp.squeeze(x)
    return slice_scales(slices).reshape(x.shape) if slices.ndim > 1 else jnp.abs(x).mean()


COMPRESSOR = TopK
