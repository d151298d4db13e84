"""Ordinary models, in which nothing knows of jaxaccel."""

import equinox as eqx
import jax
import jax.numpy as jnp
from flax import linen, nnx


def mlp(params, x):
    for layer in params[:-1]:
        x = jax.nn.relu(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def mlp_params(*sizes):
    keys = jax.random.split(jax.random.key(0), len(sizes))
    return [
        {"w": jax.random.normal(key, (a, b)) / a**0.5, "b": jnp.full(b, 0.01)}
        for key, a, b in zip(keys, sizes, sizes[1:], strict=False)
    ]


class LinenBlock(linen.Module):
    heads: int

    @linen.compact
    def __call__(self, x, mask=None):
        x += linen.MultiHeadDotProductAttention(self.heads)(linen.LayerNorm()(x), mask=mask)
        hidden = linen.gelu(linen.Dense(4 * x.shape[-1])(linen.LayerNorm()(x)))
        return x + linen.Dense(x.shape[-1])(hidden), None


class LinenTransformer(linen.Module):
    vocabulary: int = 500
    width: int = 128
    heads: int = 4
    layers: int = 2
    scan_axis: int | None = None

    @linen.compact
    def __call__(self, ids):
        embed = linen.Embed(self.vocabulary, self.width)
        x = embed(ids) + self.param("positions", linen.initializers.normal(0.02), (250, self.width))[: ids.shape[1]]
        mask = linen.make_causal_mask(ids)
        if self.scan_axis is None:
            for _ in range(self.layers):
                x, _ = LinenBlock(self.heads)(x, mask)
        else:
            options = {
                "variable_axes": {"params": self.scan_axis},
                "split_rngs": {"params": True},
                "in_axes": linen.broadcast,
            }
            x, _ = linen.scan(linen.remat(LinenBlock), length=self.layers, **options)(self.heads)(x, mask)
        return embed.attend(linen.LayerNorm()(x))


class ViT(linen.Module):
    @linen.compact
    def __call__(self, images):
        x = linen.Conv(128, (8, 8), strides=8)(images).reshape(len(images), -1, 128)
        token = self.param("token", linen.initializers.normal(), (1, 1, 128))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x += self.param("positions", linen.initializers.normal(), (1, *x.shape[1:]))
        for _ in range(2):
            x, _ = LinenBlock(4)(x)
        return linen.Dense(100)(linen.LayerNorm()(x[:, 0]))


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.RMSNorm(128, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, 128, decode=False, rngs=rngs)
        self.up = nnx.Linear(128, 256, rngs=rngs)
        self.down = nnx.Einsum("btf,fd->btd", (256, 128), rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm(x))
        return x + self.down(nnx.silu(self.up(self.norm(x))))


class NnxTransformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(500, 128, rngs=rngs)
        self.layers = nnx.vmap(lambda key: NnxBlock(nnx.Rngs(key)))(jax.random.split(rngs.params(), 3))

    def __call__(self, ids):
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        @nnx.remat
        def run(x, layer):
            return layer(x)

        return self.embed.attend(run(self.embed(ids), self.layers))


class Stateful(nnx.Module):
    """With dropout, batch statistics and a layer that stands in two places."""

    def __init__(self, rngs):
        self.first = nnx.Linear(128, 128, rngs=rngs)
        self.norm = nnx.BatchNorm(128, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.second = self.first

    def __call__(self, x):
        return self.second(self.dropout(self.norm(self.first(x))))


class EquinoxModel(eqx.Module):
    embed: eqx.nn.Embedding
    attention: eqx.nn.MultiheadAttention
    mix: eqx.nn.Conv1d
    head: eqx.nn.MLP

    def __init__(self, key):
        keys = jax.random.split(key, 4)
        self.embed = eqx.nn.Embedding(500, 128, key=keys[0])
        self.attention = eqx.nn.MultiheadAttention(4, 128, key=keys[1])
        self.mix = eqx.nn.Conv1d(128, 128, 1, key=keys[2])
        self.head = eqx.nn.MLP(128, 100, 256, 1, key=keys[3])

    def __call__(self, ids):
        x = jax.vmap(self.embed)(ids)
        return jax.vmap(self.head)(self.mix((x + self.attention(x, x, x)).T).T)
