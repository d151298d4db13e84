"""A Llama-style decoder whose weights may be packed or float.

Its constructor gives each parameter only a shape. That is enough to trace it and plan its formats, so each weight
can be packed as it is read.
"""

import dataclasses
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


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The arguments of the same names for every kernel call."""

    implementation: str | None = None
    activations: str = "int8"


def _param(*shape: int) -> nnx.Param[Any]:
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32))


class Linear(nnx.Module):
    """The kernel is `[out, in]`, as checkpoints and embedding tables have it."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        self.kernel = _param(outputs, inputs)
        self.bias = _param(outputs) if bias else None

    def __call__(self, x: jax.Array, kernels: Kernels) -> jax.Array:
        w = self.kernel.get_value()
        if isinstance(w, QuantizedArray):
            y = matmul(x, w, activations=kernels.activations, implementation=kernels.implementation)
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
        self, x: jax.Array, cache: KVCache | None, start: jax.Array, turn: jax.Array, kernels: Kernels
    ) -> tuple[jax.Array, KVCache | None]:
        c, (batch, count, _) = self.config, x.shape
        normed = rms_norm(
            x, self.attention_norm.get_value(), epsilon=c.norm_epsilon, implementation=kernels.implementation
        )
        heads = self.qkv(normed, kernels).reshape(batch, count, -1, c.head_size)
        q, k, v = jnp.split(heads, [c.heads, c.heads + c.kv_heads], axis=2)
        q, k, lengths = _rotate(q, turn), _rotate(k, turn), None
        if cache is not None:
            cache = cache.write(k, v, start)
            k, v, lengths = cache.keys, cache.values, start + count
        mixed = attention(q, k, v, causal=True, lengths=lengths, implementation=kernels.implementation)
        x += self.out(mixed.reshape(batch, count, -1), kernels)
        normed = rms_norm(x, self.mlp_norm.get_value(), epsilon=c.norm_epsilon, implementation=kernels.implementation)
        gate, up = jnp.split(self.gate_up(normed, kernels), 2, axis=-1)
        return x + self.down(jax.nn.silu(gate) * up, kernels), cache


# Layers that are alike are then traced once.
_run_layer = jax.jit(Layer.__call__, static_argnums=5)


def _rotate(heads: jax.Array, turn: jax.Array) -> jax.Array:
    """Rotary embedding, which pairs each feature of a head's first half with the same one of its second."""
    (first, second), (cos, sin) = jnp.split(heads, 2, axis=-1), turn
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.config, self.kernels = config, Kernels()
        self.embedding = Linear(config.width, config.vocabulary)
        self.layers = nnx.List([Layer(config) for _ in range(config.layers)])
        self.norm = _param(config.width)
        self.head = None if config.tied else Linear(config.width, config.vocabulary)

    def empty_cache(self, batch: int, slots: int) -> list[KVCache]:
        return [KVCache.empty(batch, slots, self.config.kv_heads, self.config.head_size) for _ in self.layers]

    def __call__(self, ids: jax.Array, cache: list[KVCache] | None, start: jax.Array) -> tuple[jax.Array, list[Any]]:
        """The hidden states of `[batch, count]` ids that follow `[batch]` cached positions, and the new cache."""
        positions = (start[:, None] + jnp.arange(ids.shape[1])[None]).astype(jnp.float32)
        angles = positions[:, :, None, None] * np.array([[[self.config.rotary_frequencies]]], np.float32)
        # The barrier keeps XLA from computing the sines again inside each layer's fusion.
        turn = jax.lax.optimization_barrier(jnp.stack([jnp.cos(angles), jnp.sin(angles)]))
        x, written = self.embedding.rows(ids), []
        for index, layer in enumerate(self.layers):
            x, layer_cache = _run_layer(layer, x, cache and cache[index], start, turn, self.kernels)
            written.append(layer_cache)
        return x, written

    def logits(self, hidden: jax.Array) -> jax.Array:
        normed = rms_norm(
            hidden, self.norm.get_value(), epsilon=self.config.norm_epsilon, implementation=self.kernels.implementation
        )
        return (self.head or self.embedding)(normed, self.kernels)
