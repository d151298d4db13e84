"""One decoder for Llama, Mistral, Qwen, Gemma 3, Phi, GPT-2 and BitNet."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaccel.kernels import cached_attention
from jaxaccel.kernels.kv_cache import KVCache
from jaxaccel.models.config import DecoderConfig
from jaxaccel.models.division import Division
from jaxaccel.models.layers import ACTIVATIONS, Kernels, Linear, Norm
from jaxaccel.tracing.fusion.replace import with_fusions

RotaryTables = tuple[jax.Array, ...]
"""The cosines and sines for each of a configuration's `rotaries`."""


class Layer(nnx.Module):
    """Projections that read the same input are one weight, so that they are one kernel call."""

    def __init__(self, config: DecoderConfig, division: Division, number: int) -> None:
        self.config = config
        self.division = division
        self.window = config.sliding_window if number in config.sliding_layers else None
        norm = functools.partial(Norm, epsilon=config.norm_epsilon, centred=config.layer_norm)
        linear = functools.partial(Linear, rounds=config.rounded_inputs)
        width = config.width
        attended = config.heads * config.head_size
        self.attention_norm = norm(width)
        self.qkv = linear(width, attended + 2 * config.kv_heads * config.head_size, "qkv" in config.biases)
        self.q_norm = norm(config.head_size, stands_alone=True) if config.head_norms else None
        self.k_norm = norm(config.head_size, stands_alone=True) if config.head_norms else None
        self.out_norm = norm(attended) if config.inner_norms else None
        self.out = linear(attended, width, "out" in config.biases)
        self.post_attention_norm = norm(width, stands_alone=True) if config.post_norms else None

        experts = config.experts if config.has_experts(number) else None
        hidden = experts.hidden if experts else config.hidden
        stack = (experts.count,) if experts else ()
        self.mlp_norm = None if config.parallel else norm(width)
        self.router = linear(width, experts.count) if experts else None
        if self.router:
            self.router.kernel.set_metadata(is_router=True)
        self.up = linear(width, hidden * (1 + config.gated), "up" in config.biases, stack=stack)
        self.down_norm = norm(hidden) if config.inner_norms else None
        self.down = linear(hidden, width, "down" in config.biases, stack=stack)
        self.post_mlp_norm = norm(width, stands_alone=True) if config.post_norms else None

    def __call__(
        self, x: jax.Array, cache: KVCache | None, start: jax.Array, rotary: RotaryTables, kernels: Kernels
    ) -> tuple[jax.Array, KVCache | None]:
        """Returns the new states and cache, for `[batch, count, width]` states that follow `start` positions."""

        def normed(norm: Norm | None, x: jax.Array) -> jax.Array:
            return norm(x, kernels) if norm else x

        inputs = self.attention_norm(x, kernels)
        heads, cache = self._attend(self.qkv(inputs, kernels), cache, start, rotary[-1 if self.window else 0], kernels)
        update = self.out(normed(self.out_norm, self.division.gather_heads(heads)), kernels)
        x += normed(self.post_attention_norm, self.division.gather(update, self.config.width))
        if self.mlp_norm:
            inputs = self.mlp_norm(x, kernels)
        if self.router:
            update = self._mix_experts(inputs, self.router(inputs, kernels), kernels)
        else:
            update = self.down(normed(self.down_norm, self._activate(self.up(inputs, kernels), kernels)), kernels)
        return x + normed(self.post_mlp_norm, self.division.gather(update, self.config.width)), cache

    def _mix_experts(self, x: jax.Array, router_logits: jax.Array, kernels: Kernels) -> jax.Array:
        experts = self.config.experts
        assert experts is not None
        logits, chosen = kernels.route(router_logits, experts.chosen)
        peak = router_logits.max(axis=-1, keepdims=True)
        weights = jnp.exp(logits - peak)
        total = _sum_in_order(weights if experts.normalized else jnp.exp(router_logits - peak), axis=2)
        copies = jnp.broadcast_to(x[:, :, None], (*chosen.shape, x.shape[-1]))
        gates, values = jnp.split(self.up(copies, kernels, chosen), 2, axis=-1)
        outputs = self.down(ACTIVATIONS[self.config.activation](gates) * values, kernels, chosen)
        return _sum_in_order(outputs * (weights / total[..., None])[..., None], axis=2)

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

    def empty_cache(self, batch: int, slots: int, longest_chunk: int, kernels: Kernels) -> KVCache:
        """Returns a cache for `slots` positions, of which a pass adds up to `longest_chunk`.

        Float activations come with a float32 cache, so that one step of backing off removes both roundings.
        """
        if self.window:
            slots = min(slots, cached_attention.ring_slots(self.window, longest_chunk))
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
        if self.config.query_scale != 1:
            q *= self.config.query_scale
        if self.config.head_norms or self.config.query_scale != 1:
            qkv = jnp.concatenate([q, k, v], axis=2)
        if cache is None:
            attended = cached_attention.attend_without_cache(q, k, v, rotary, kernels.implementation, self.window)
        elif kernels.caches_by_head and self.qkv.rounds_activations:
            attended, cache = cached_attention.attend_by_head(qkv, rotary, cache, start, self.window)
        else:
            attended, cache = cached_attention.attend(qkv, rotary, cache, start, kernels.implementation, self.window)
        return attended.reshape(batch, count, -1), cache


def _sum_in_order(x: jax.Array, axis: int) -> jax.Array:
    """Sums term by term. The order of XLA's own sum, and so its last bit, depends on the size of a chunk."""
    return functools.reduce(jnp.add, jnp.unstack(x, axis=axis))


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
        self.layers = nnx.List([Layer(config, self.division, number) for number in range(config.layers)])
        self.norm = Norm(config.width, config.norm_epsilon, config.layer_norm)
        self.head = None if config.tied else Linear(config.width, config.vocabulary, "head" in config.biases)

    def empty_cache(self, batch: int, slots: int, longest_chunk: int) -> list[KVCache]:
        """Returns `Layer.empty_cache` for each layer."""
        return [layer.empty_cache(batch, slots, longest_chunk, self.kernels) for layer in self.layers]

    def embed(self, ids: jax.Array, start: jax.Array, lengths: jax.Array) -> tuple[jax.Array, RotaryTables]:
        """Returns the states that the first layer takes, and the rotation of their positions.

        Args:
          ids: `[batch, count]`.
          start: `[batch]`, the position of each row's first id.
          lengths: `[batch]`, of the whole sequences, which may go on after these ids.
        """
        x = self.division.rows(self.embedding, ids, self.config.vocabulary)
        if self.config.embedding_scale != 1:
            x *= self.config.embedding_scale
        positions = start[:, None] + jnp.arange(ids.shape[1], dtype=jnp.int32)[None]
        if self.positions:  # Only the padding of a prompt can lie past the table.
            count = self.config.positions
            x += self.division.rows(self.positions, jnp.minimum(positions, count - 1), count)
        tables = tuple(rotary.tables(positions, lengths) for rotary in self.config.rotaries)
        # The barrier keeps XLA from computing the sines again inside each layer's fusion.
        return x, jax.lax.optimization_barrier(tables)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Returns the score of each token of the vocabulary, from the last layer's states."""
        logits = (self.head or self.embedding)(self.norm(hidden, self.kernels), self.kernels)
        if cap := self.config.logit_cap:
            logits = cap * jnp.tanh(logits / cap)
        return self.division.gather(logits, self.config.vocabulary)

    def __call__(self, ids: jax.Array) -> jax.Array:
        """Returns the logits of whole sequences."""
        start = jnp.zeros(len(ids), jnp.int32)
        x, rotary = self.embed(ids, start, start + ids.shape[1])
        for layer in self.layers:
            x, _ = run_layer(layer, x, None, start, rotary, self.kernels)
        return self.logits(x)


# Layers that are alike are then traced once.
run_layer = jax.jit(with_fusions(Layer.__call__), static_argnums=5)
