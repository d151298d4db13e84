"""How a decoder is divided among devices: each computes some of the outputs of every linear layer.

The outputs are then gathered, so each product reads its whole input. Unlike a sum of partial products, that keeps the
order of every sum and the scales of rounded activations, and it cuts no group of a packed weight.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.models.config import DecoderConfig
from jaxaccel.models.layers import Linear


@dataclasses.dataclass(frozen=True)
class Division:
    """Every device has the same sizes, with zeros where the model's own do not divide.

    Attributes:
      config: of the whole model.
      devices: how many share it.
      axis: the axis of the `shard_map` in which the model runs. Without one, there is one device and no collective.
    """

    config: DecoderConfig
    devices: int = 1
    axis: str | None = None

    @property
    def kv_heads(self) -> int:
        """The key-value heads on each device."""
        return ceil_div(self.config.kv_heads, self.devices)

    @property
    def heads(self) -> int:
        """The query heads on each device."""
        return self.kv_heads * ceil_div(self._group, self._copies)

    @property
    def _group(self) -> int:
        """The query heads of one key-value head."""
        return self.config.heads // self.config.kv_heads

    @property
    def _copies(self) -> int:
        """How many devices hold each key-value head, and share its queries."""
        return max(self.devices // self.config.kv_heads, 1)

    def outputs(self, linear: str) -> list[np.ndarray]:
        """Returns which outputs of a linear layer each device computes, or nothing for another module.

        Args:
          linear: the layer's name in the model, such as `"qkv"`.

        Returns:
          For each projection that the layer joins, the `[devices, count]` numbers of outputs, with -1 for padding.
        """
        config = self.config
        if linear == "qkv":
            return self._qkv_outputs()
        sizes = {
            "embedding": [config.vocabulary],
            "positions": [config.positions],
            "out": [config.width],
            "up": [config.hidden] * (1 + config.gated),
            "down": [config.width],
            "head": [config.vocabulary],
        }.get(linear, [])
        return [self._dealt(number * size + np.arange(size)) for number, size in enumerate(sizes)]

    def gather(self, x: jax.Array, size: int) -> jax.Array:
        """Returns all `size` features of a layer's output, from each device's own."""
        if self.axis is None:
            return x
        return lax.all_gather(x, self.axis, axis=x.ndim - 1, tiled=True)[..., :size]

    def gather_heads(self, x: jax.Array) -> jax.Array:
        """Returns `[..., heads * head_size]` for all heads, from each device's own."""
        if self.axis is None:
            return x
        config = self.config
        padded_group = self._copies * x.shape[-1] // self.kv_heads
        groups = self.gather(x, config.kv_heads * padded_group).reshape(*x.shape[:-1], config.kv_heads, padded_group)
        return groups[..., : self._group * config.head_size].reshape(*x.shape[:-1], -1)

    def rows(self, table: Linear, ids: jax.Array, size: int) -> jax.Array:
        """Returns rows of a table that has `size` of them on all devices together."""
        if self.axis is None:
            return table.rows(ids)
        count = ceil_div(size, self.devices)
        is_here = ids // count == lax.axis_index(self.axis)
        return lax.psum(jnp.where(is_here[..., None], table.rows(ids % count), 0), self.axis)

    def _qkv_outputs(self) -> list[np.ndarray]:
        config = self.config
        mixed = config.heads * config.head_size
        cached = config.kv_heads * config.head_size
        queries = np.arange(mixed).reshape(config.kv_heads, -1)
        padded_group = self._copies * ceil_div(self._group, self._copies) * config.head_size
        queries = np.pad(queries, ((0, 0), (0, padded_group - queries.shape[1])), constant_values=-1)
        keys = mixed + np.arange(cached).reshape(config.kv_heads, -1).repeat(self._copies, axis=0)
        return [
            self._dealt(queries, self.heads * config.head_size),
            self._dealt(keys, self.kv_heads * config.head_size),
            self._dealt(keys + cached, self.kv_heads * config.head_size),
        ]

    def _dealt(self, outputs: np.ndarray, count: int | None = None) -> np.ndarray:
        """Returns `[devices, count]`: the outputs in their order, and then -1."""
        count = count or ceil_div(outputs.size, self.devices)
        padding = self.devices * count - outputs.size
        return np.pad(outputs.ravel(), (0, padding), constant_values=-1).reshape(self.devices, count)
