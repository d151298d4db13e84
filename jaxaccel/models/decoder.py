"""A Llama-style decoder whose weights may be packed or float.

Its constructor gives each parameter only a shape. `fill` then puts the values in, one at a time, so that a model
never has to exist in float32 as a whole.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaccel.formats.array import QuantizedArray
from jaxaccel.kernels.attention import attention
from jaxaccel.kernels.kv_cache import KVCache
from jaxaccel.kernels.lookup import lookup
from jaxaccel.kernels.matmul import matmul
from jaxaccel.kernels.norm import rms_norm
from jaxaccel.models.config import DecoderConfig


def _param(*shape: int) -> nnx.Param[Any]:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class Linear(nnx.Module):
    """The kernel is `[out, in]`, as checkpoints and embedding tables have it."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        self.kernel = _param(outputs, inputs)
        self.bias = _param(outputs) if bias else None

    def __call__(self, x: jax.Array, implementation: str | None) -> jax.Array:
        w = self.kernel.get_value()
        if isinstance(w, QuantizedArray):
            y = matmul(x, w, implementation=implementation)
        else:
            y = jnp.einsum("bti,oi->bto", x.astype(w.dtype), w, precision="highest", preferred_element_type=x.dtype)
        return y if self.bias is None else y + self.bias.get_value()[None, None]

    def rows(self, ids: jax.Array) -> jax.Array:
        w = self.kernel.get_value()
        return lookup(w, ids) if isinstance(w, QuantizedArray) else w[ids].astype(jnp.float32)


class Layer(nnx.Module):
    """Projections that read the same input are one weight, so that they are one kernel call."""

    def __init__(self, config: DecoderConfig) -> None:
        self.config = c = config
        self.attention_norm = _param(c.width)
        self.qkv = Linear(c.width, (c.heads + 2 * c.kv_heads) * c.head_size, c.attention_bias)
        self.out = Linear(c.heads * c.head_size, c.width, c.attention_bias)
        self.mlp_norm = _param(c.width)
        self.gate_up = Linear(c.width, 2 * c.hidden, c.mlp_bias)
        self.down = Linear(c.hidden, c.width, c.mlp_bias)

    def __call__(
        self, x: jax.Array, cache: KVCache, start: jax.Array, turn: jax.Array, implementation: str | None
    ) -> tuple[jax.Array, KVCache]:
        c, (batch, count, _) = self.config, x.shape
        normed = rms_norm(x, self.attention_norm.get_value(), epsilon=c.norm_epsilon, implementation=implementation)
        heads = self.qkv(normed, implementation).reshape(batch, count, -1, c.head_size)
        q, k, v = jnp.split(heads, [c.heads, c.heads + c.kv_heads], axis=2)
        cache = cache.write(_rotate(k, turn), v, start)
        mixed = attention(
            _rotate(q, turn),
            cache.keys,
            cache.values,
            causal=True,
            lengths=start + count,
            implementation=implementation,
        )
        x += self.out(mixed.reshape(batch, count, -1), implementation)
        normed = rms_norm(x, self.mlp_norm.get_value(), epsilon=c.norm_epsilon, implementation=implementation)
        gate, up = jnp.split(self.gate_up(normed, implementation), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up, implementation), cache


def _rotate(heads: jax.Array, turn: jax.Array) -> jax.Array:
    """Rotary embedding, which pairs each feature of a head's first half with the same one of its second."""
    (first, second), (cos, sin) = jnp.split(heads, 2, axis=-1), turn
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, implementation: str | None = None) -> None:
        self.config, self.implementation = config, implementation
        self.embedding = Linear(config.width, config.vocabulary)
        self.layers = nnx.List([Layer(config) for _ in range(config.layers)])
        self.norm = _param(config.width)
        self.head = None if config.tied else Linear(config.width, config.vocabulary)

    def fill(self, value_of: Callable[[str, tuple[int, ...]], Any]) -> None:
        """Sets each parameter to `value_of(path, shape)`."""
        for path, param in nnx.to_flat_state(nnx.state(self)):
            param.set_value(value_of("/".join(map(str, path)), param.get_value().shape))

    def empty_cache(self, batch: int, slots: int) -> list[KVCache]:
        return [KVCache.empty(batch, slots, self.config.kv_heads, self.config.head_size) for _ in self.layers]

    def __call__(self, ids: jax.Array, cache: list[KVCache], start: jax.Array) -> tuple[jax.Array, list[KVCache]]:
        """The hidden states of `[batch, count]` ids that follow `[batch]` cached positions, and the new cache."""
        positions = (start[:, None] + jnp.arange(ids.shape[1])[None]).astype(jnp.float32)
        angles = positions[:, :, None, None] * np.array([[[self.config.rotary_frequencies]]], np.float32)
        # The barrier keeps XLA from computing the sines again inside each layer's fusion.
        turn = jax.lax.optimization_barrier(jnp.stack([jnp.cos(angles), jnp.sin(angles)]))
        x, written = self.embedding.rows(ids), []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, layer_cache = layer(x, layer_cache, start, turn, self.implementation)
            written.append(layer_cache)
        return x, written

    def logits(self, hidden: jax.Array) -> jax.Array:
        normed = rms_norm(
            hidden, self.norm.get_value(), epsilon=self.config.norm_epsilon, implementation=self.implementation
        )
        return (self.head or self.embedding)(normed, self.implementation)
