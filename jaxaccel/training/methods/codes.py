"""The base of the methods whose messages are packed words, which an all-reduce cannot sum."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.training.compressor import Arrays, Compressor, Round, Shape, flatten_padded, total_size, unflatten


def shards_for(workers: int) -> int:
    """Returns how many shards the values are cut into. With more than two workers, each averages one shard."""
    return workers if workers > 2 else 1


def per_shard(shapes: Sequence[Shape], words: int, workers: int) -> tuple[int, int]:
    """Returns the number of values in one shard, and its budget in words.

    A worker encodes every shard, and then the mean of the shard that it averages, so the budget is for one more.
    """
    shards = shards_for(workers)
    return ceil_div(total_size(shapes), shards), words // (shards + 1) if shards > 1 else words


@dataclasses.dataclass(frozen=True)
class Code(Compressor):
    """Encodes each shard as `blocks` blocks of `length` consecutive values.

    Two workers simply swap their messages. With more, an all-gather would grow with their number. So each worker
    averages one shard for all, encodes that mean again, and adds the second error to its own (Tang et al., 2019).
    """

    blocks: int
    length: int

    def encode(self, x: jax.Array) -> jax.Array:
        """Encodes one shard, from `float32[blocks, length]` to `uint32[blocks, words]`."""
        raise NotImplementedError

    def decode(self, words: jax.Array) -> jax.Array:
        """Decodes one shard, from `uint32[blocks, words]` to `float32[blocks, length]`."""
        raise NotImplementedError

    def encode_shards(self, shards: jax.Array, values: Arrays, round: Round, stage: int) -> jax.Array:
        """Encodes all the shards of a worker's `values` at stage 0, or the mean of its own shard at stage 1."""
        return jax.vmap(self.encode)(shards)

    def decode_shards(self, messages: jax.Array, round: Round, stage: int) -> jax.Array:
        """Decodes a stack of messages that were encoded at this stage."""
        return jax.vmap(self.decode)(messages)

    def mean(self, values: Arrays, state: Any, round: Round) -> tuple[Arrays, Arrays, Any]:
        """Averages by an all-gather, or with more than two workers by an all-to-all and then an all-gather."""
        workers = round.workers
        x = flatten_padded(values, (shards_for(workers.count), self.blocks, self.length))
        message = self.encode_shards(x, values, round, 0)
        error = x - self.decode_shards(message, round, 0)
        if len(x) == 1:
            mean = self.decode_shards(workers.gather(message[0]), round, 0).mean(axis=0)
        else:
            shard = self.decode_shards(lax.all_to_all(message, workers.axis, 0, 0), round, 0).mean(axis=0)
            reply = self.encode_shards(shard[None], values, round, 1)
            mean = self.decode_shards(workers.gather(reply[0]), round, 1)
            error = error.at[workers.index].add((shard - self.decode_shards(reply, round, 1)[0]) * workers.count)
        return unflatten(mean, values), unflatten(error, values), state


def as_bits(x: jax.Array) -> jax.Array:
    """Reinterprets float32 values as uint32."""
    return lax.bitcast_convert_type(x, jnp.uint32)


def as_floats(bits: jax.Array) -> jax.Array:
    """Reinterprets uint32 values as float32."""
    return lax.bitcast_convert_type(bits, jnp.float32)
