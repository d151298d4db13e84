"""Published architectures, as shapes."""

import jax
import jax.numpy as jnp
from flax import linen, nnx
from jax.extend.core import Primitive

from tests.models import LinenBlock


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


_ELSEWHERE = Primitive("elsewhere")
_ELSEWHERE.def_abstract_eval(lambda x: x)
elsewhere = _ELSEWHERE.bind
"""An identity that cannot be lowered, like a kernel for another platform."""


def gpt2(scanned):
    layer = {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}
    one = {name: floats(*[12] * scanned, *shape) for name, shape in layer.items()}
    params = {"tokens": floats(50257, 768), "positions": floats(1024, 768), "layers": one if scanned else [one] * 12}

    def block(x, p):
        q, k, v = (jax.nn.standardize(x) @ p["qkv"]).reshape(1024, 3, 12, 64).swapaxes(0, 1)
        x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["out"]
        return x + jax.nn.gelu(jax.nn.standardize(x) @ p["up"]) @ p["down"], None

    def loss(params, ids):
        x = params["tokens"][ids] + params["positions"]
        if scanned:
            x = jax.lax.scan(block, x, params["layers"])[0]
        else:
            for p in params["layers"]:
                x = block(x, p)[0]
        return -jax.nn.log_softmax(x @ params["tokens"].T)[jnp.arange(1024), ids].mean()

    return loss, params, ints(1024)


class ResNet50(linen.Module):
    @linen.compact
    def __call__(self, x):
        def conv(x, features, size, stride=1):
            x = linen.Conv(features, (size, size), stride, size // 2, use_bias=False)(x)
            return linen.BatchNorm(use_running_average=True)(x)

        x = linen.max_pool(linen.relu(conv(x, 64, 7, 2)), (3, 3), (2, 2), [(1, 1)] * 2)
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                width = 64 << stage
                stride = 1 + (stage > 0 and block == 0)
                y = conv(linen.relu(conv(linen.relu(conv(x, width, 1)), width, 3, stride)), 4 * width, 1)
                x = linen.relu(y + (x if block else conv(x, 4 * width, 1, stride)))
        return linen.Dense(1000)(x.mean((1, 2)))


class ViTB16(linen.Module):
    @linen.compact
    def __call__(self, images):
        x = linen.Conv(768, (16, 16), 16)(images).reshape(1, 196, 768)
        x = jnp.concatenate([self.param("token", linen.initializers.zeros, (1, 1, 768)), x], axis=1)
        for _ in range(12):
            x, _ = LinenBlock(12)(x)
        return linen.Dense(1000)(linen.LayerNorm()(x[:, 0]))


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(width, 4 * width, rngs=rngs), nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm(x))
        return x + self.down(nnx.gelu(self.up(x)))


class Transformer(nnx.Module):
    def __init__(self, layers=3, width=32, remat=False):
        rngs, self.remat = nnx.Rngs(0), remat
        self.embed = nnx.Embed(100, width, rngs=rngs)
        self.blocks = nnx.List(Block(width, rngs) for _ in range(layers))
        self.head = nnx.Linear(width, 100, rngs=rngs)

    def __call__(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = nnx.remat(Block.__call__)(block, x) if self.remat else block(x)
        return self.head(x)


def mean_square(model, x):
    return jnp.mean(model(x) ** 2)
