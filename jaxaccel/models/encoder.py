"""One encoder for BERT, DistilBERT and RoBERTa, which ends in a classifier or in pooling."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaccel.kernels.attention import attention
from jaxaccel.models.config import EncoderConfig
from jaxaccel.models.layers import ACTIVATIONS, Kernels, Linear, Norm
from jaxaccel.tracing.fusion.replace import with_fusions


class Layer(nnx.Module):
    """Attention and a feed-forward layer, each with a norm after its residual sum."""

    def __init__(self, config: EncoderConfig) -> None:
        self.config = config
        self.qkv = Linear(config.width, 3 * config.width, bias=True)
        self.out = Linear(config.width, config.width, bias=True)
        self.attention_norm = Norm(config.width, config.norm_epsilon, centred=True)
        self.up = Linear(config.width, config.hidden, bias=True)
        self.down = Linear(config.hidden, config.width, bias=True)
        self.mlp_norm = Norm(config.width, config.norm_epsilon, centred=True)

    def __call__(self, x: jax.Array, lengths: jax.Array, kernels: Kernels, kept: int) -> jax.Array:
        """Returns the new states of the first `kept` tokens."""
        q, k, v = jnp.unstack(self.qkv(x, kernels).reshape(*x.shape[:2], 3, self.config.heads, -1), axis=2)
        attended = attention(q[:, :kept], k, v, lengths=lengths, implementation=kernels.implementation)
        x = x[:, :kept]
        x = self.attention_norm(x + self.out(attended.reshape(x.shape), kernels), kernels)
        hidden = ACTIVATIONS[self.config.activation](self.up(x, kernels))
        return self.mlp_norm(x + self.down(hidden, kernels), kernels)


_run_layer = jax.jit(with_fusions(Layer.__call__), static_argnums=(3, 4))


class Encoder(nnx.Module):
    """A pass is `embed`, each layer, and `outputs`."""

    def __init__(self, config: EncoderConfig) -> None:
        self.config = config
        self.kernels = Kernels()
        self.embedding = Linear(config.width, config.vocabulary)
        self.positions = Linear(config.width, config.positions)
        self.token_types = Linear(config.width, config.token_types) if config.token_types else None
        self.norm = Norm(config.width, config.norm_epsilon, centred=True)
        self.layers = nnx.List([Layer(config) for _ in range(config.layers)])
        if not config.sentence_embedding:
            self.pooler = Linear(config.width, config.width, bias=True)
            self.head = Linear(config.width, len(config.labels), bias=True)

    @with_fusions
    def embed(self, ids: jax.Array, token_types: jax.Array | None = None) -> jax.Array:
        """Returns the states of `[batch, count]` ids that the first layer takes."""
        config = self.config
        positions = jnp.arange(ids.shape[1])[None]
        if config.padding is not None:
            is_token = ids != config.padding
            positions = config.padding + jnp.where(is_token, jnp.cumsum(is_token, axis=1), 0)
        x = self.embedding.rows(ids) + self.positions.rows(jnp.minimum(positions, config.positions - 1))
        if self.token_types:
            x += self.token_types.rows(jnp.zeros((1, 1), jnp.int32) if token_types is None else token_types)
        return self.norm(x, self.kernels)

    def outputs(self, hidden: jax.Array, lengths: jax.Array) -> jax.Array:
        """Returns each text's logits or its embedding, from the last layer's states."""
        if self.config.sentence_embedding:
            return self.config.sentence_embedding.pool(hidden, lengths)
        pooled = ACTIVATIONS[self.config.pooling](self.pooler(hidden[:, :1], self.kernels))
        return self.head(pooled, self.kernels)[:, 0]

    def __call__(
        self, ids: jax.Array, lengths: jax.Array | None = None, token_types: jax.Array | None = None
    ) -> jax.Array:
        """Returns `outputs` for `[batch, count]` ids, of which each row has `lengths` before its padding."""
        batch, count = ids.shape
        lengths = jnp.full(batch, count) if lengths is None else lengths
        embedding = self.config.sentence_embedding
        reads_first_token = embedding is None or embedding.modes == ("cls",)
        x = self.embed(ids, token_types)
        for number, layer in enumerate(self.layers, 1):
            is_last = number == self.config.layers
            x = _run_layer(layer, x, lengths, self.kernels, 1 if is_last and reads_first_token else count)
        return self.outputs(x, lengths)
