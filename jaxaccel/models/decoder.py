"""One decoder for Llama, Mistral, Qwen, Phi-2, GPT-2 and BitNet."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxaccel.kernels import cached_attention
from jaxaccel.kernels.attention import attention
from jaxaccel.kernels.kv_cache import KVCache
from jaxaccel.models.config import DecoderConfig
from jaxaccel.models.division import Division
from jaxaccel.models.layers import ACTIVATIONS, Kernels, Linear, Norm
from jaxaccel.tracing.fusion.replace import with_fusions


class Layer(nnx.Module):
    """Projections that read the same input are one weight, so that they are one kernel call."""

    def __init__(self, config: DecoderConfig, division: Division) -> None:
        self.config = c = config
        self.division = division
        norm = functools.partial(Norm, epsilon=c.norm_epsilon, centred=c.layer_norm)
        linear, mixed = functools.partial(Linear, rounds=c.rounded_inputs), c.heads * c.head_size
        self.attention_norm = norm(c.width)
        self.qkv = linear(c.width, mixed + 2 * c.kv_heads * c.head_size, "qkv" in c.biases)
        self.q_norm, self.k_norm = (norm(c.head_size) if c.head_norms else None for _ in "qk")
        self.out_norm = norm(mixed) if c.inner_norms else None
        self.out = linear(mixed, c.width, "out" in c.biases)
        self.mlp_norm = None if c.parallel else norm(c.width)
        self.up = linear(c.width, c.hidden * (1 + c.gated), "up" in c.biases)
        self.down_norm = norm(c.hidden) if c.inner_norms else None
        self.down = linear(c.hidden, c.width, "down" in c.biases)

    def __call__(
        self, x: jax.Array, cache: KVCache | None, start: jax.Array, rotary: jax.Array, kernels: Kernels
    ) -> tuple[jax.Array, KVCache | None]:
        normed = self.attention_norm(x, kernels)
        mixed, cache = self._attend(self.qkv(normed, kernels), cache, start, rotary, kernels)
        mixed = self.division.gather_heads(mixed)
        attended = self.out(self.out_norm(mixed, kernels) if self.out_norm else mixed, kernels)
        x += self.division.gather(attended, self.config.width)
        hidden = self._activate(self.up(self.mlp_norm(x, kernels) if self.mlp_norm else normed, kernels), kernels)
        update = self.down(self.down_norm(hidden, kernels) if self.down_norm else hidden, kernels)
        return x + self.division.gather(update, self.config.width), cache

    def _activate(self, x: jax.Array, kernels: Kernels) -> jax.Array:
        """Returns all hidden features, from this device's outputs of `up`."""
        activation = ACTIVATIONS[self.config.activation]
        gather = functools.partial(self.division.gather, size=self.config.hidden)
        if not self.config.gated:
            return gather(activation(x))
        gates, values = jnp.split(x, 2, axis=-1)
        if self.division.axis and kernels.caches_by_head and self.down.rounds_activations:
            # The native call for `down` must apply the gates, as on one device. XLA's activation differs in its last
            # bit, which changes how some inputs round to int8.
            gates, values = gather(jnp.stack([gates, values]))
            return activation(gates) * values
        return gather(activation(gates) * values)

    def empty_cache(self, batch: int, slots: int, kernels: Kernels) -> KVCache:
        """Float activations come with a float32 cache, so that one step of backing off removes both roundings."""
        shape = batch, slots, self.division.kv_heads, self.config.head_size
        if not self.qkv.rounds_activations:
            return KVCache.empty(*shape)
        if kernels.caches_by_head:
            return cached_attention.empty_cache_by_head(*shape)
        return KVCache.empty(*shape, dtype=kernels.cache)

    def _attend(
        self, qkv: jax.Array, cache: KVCache | None, start: jax.Array, rotary: jax.Array, kernels: Kernels
    ) -> tuple[jax.Array, KVCache | None]:
        heads = self.division.heads
        batch, count, _ = qkv.shape
        qkv = qkv.reshape(batch, count, -1, self.config.head_size)
        q, k, v = jnp.split(qkv, [heads, heads + self.division.kv_heads], axis=2)
        if self.q_norm and self.k_norm:
            q = self.q_norm(q, kernels)
            k = self.k_norm(k, kernels)
            qkv = jnp.concatenate([q, k, v], axis=2)
        if cache is None:
            q, k = (cached_attention.rotate(x, rotary) for x in (q, k))
            mixed = attention(q, k, v, causal=True, implementation=kernels.implementation)
        elif kernels.caches_by_head and self.qkv.rounds_activations:
            mixed, cache = cached_attention.attend_by_head(qkv, rotary, cache, start)
        else:
            mixed, cache = cached_attention.attend(qkv, rotary, cache, start, kernels.implementation)
        return mixed.reshape(batch, count, -1), cache


class Decoder(nnx.Module):
    """A pass is `embed`, each layer, and `logits`. They are apart so that layers can be kept off the device.

    With a `division`, it runs inside a `shard_map`, and its parameters are to be replaced by one device's parts.
    """

    def __init__(self, config: DecoderConfig, division: Division | None = None) -> None:
        self.config = config
        self.division = division or Division(config)
        self.kernels = Kernels()
        self.embedding = Linear(config.width, config.vocabulary)
        self.positions = Linear(config.width, config.positions) if config.positions else None
        self.layers = nnx.List([Layer(config, self.division) for _ in range(config.layers)])
        self.norm = Norm(config.width, config.norm_epsilon, config.layer_norm)
        self.head = None if config.tied else Linear(config.width, config.vocabulary, "head" in config.biases)

    def empty_cache(self, batch: int, slots: int) -> list[KVCache]:
        return [layer.empty_cache(batch, slots, self.kernels) for layer in self.layers]

    def embed(self, ids: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The states of `[batch, count]` ids that follow `[batch]` cached positions, and their rotation."""
        x = self.division.rows(self.embedding, ids, self.config.vocabulary)
        positions = start[:, None] + jnp.arange(ids.shape[1], dtype=jnp.int32)[None]
        if self.positions:  # Only the padding of a prompt can lie past the table.
            count = self.config.positions
            x += self.division.rows(self.positions, jnp.minimum(positions, count - 1), count)
        frequencies = np.array([[[self.config.rotary_frequencies]]], np.float32)
        angles = positions.astype(jnp.float32)[:, :, None, None] * frequencies
        # The barrier keeps XLA from computing the sines again inside each layer's fusion.
        return x, jax.lax.optimization_barrier(jnp.stack([jnp.cos(angles), jnp.sin(angles)]))

    def logits(self, hidden: jax.Array) -> jax.Array:
        logits = (self.head or self.embedding)(self.norm(hidden, self.kernels), self.kernels)
        return self.division.gather(logits, self.config.vocabulary)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """The logits of whole sequences."""
        start = jnp.zeros(len(ids), jnp.int32)
        x, rotary = self.embed(ids, start)
        for layer in self.layers:
            x, _ = run_layer(layer, x, None, start, rotary, self.kernels)
        return self.logits(x)


# Layers that are alike are then traced once.
run_layer = jax.jit(with_fusions(Layer.__call__), static_argnums=5)
