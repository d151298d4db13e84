"""Writes an exported file that makes every native call: `python -m tests.make_export FILE`.

Run it on the oldest supported JAX. Among its parameters, the file holds its input and the results that it gave, which
are checked here against plain JAX on the expanded weights.
"""

import dataclasses
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxaccel as ja
from jaxaccel.formats.array import is_packed
from jaxaccel.kernels import cached_attention
from tests import oracles
from tests.oracles import error, normal

FORMATS = [*oracles.FORMATS, "int5", "int6"]


def written_for_floats(params, x):
    """Returns what the patterns turn into products with programs, attention and convolutions."""
    results = {}
    normed = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    for name, w in params["matrices"].items():
        results[f"products {name}"] = jax.nn.gelu(normed @ w / 8 + params["bias"], approximate=False)
    y = (x / jnp.abs(x).max(-1, keepdims=True)) @ params["steps"]
    smooth = jnp.tanh(y) + jax.nn.sigmoid(-y) * jnp.log1p(y * y) - jnp.sqrt(jnp.exp(y / 8)) + jnp.expm1(y / 4)
    results["steps"] = smooth + jnp.where(params["bias"] > 0, jnp.minimum(y, 1), jnp.log(jnp.maximum(y, 0.5)))

    heads = x.reshape(4, 4, 16)
    scores = 3 * jnp.tanh(jnp.einsum("qhd,khd->hqk", heads, heads[::-1]) / 6) + x[None, :, :4]
    weights = jax.nn.softmax(jnp.where(jnp.tri(4, dtype=bool), scores, -1e9))
    results["strided attention"] = jnp.einsum("hqk,khd->qhd", weights, heads * 2)

    images = x.reshape(1, 8, 4, 8)
    for name, filter in params["filters"].items():
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 8 // filter.shape[2]}
        y = jax.lax.conv_general_dilated(images, filter, (2, 1), ((1, 2), (1, 0)), rhs_dilation=(1, 2), **options)
        results[f"convolution {name}"] = jax.nn.relu(y + params["bias"][None, None])
    return results


def with_kernels(params, x, implementation=None):
    results = {}
    for name, w in params["matrices"].items():
        for mode in ("int8", "float"):
            results[f"matmul {name} {mode}"] = ja.matmul(x, w, activations=mode, implementation=implementation)
    product = jax.vjp(lambda x: ja.matmul(x, params["steps"], implementation=implementation), x)[1]
    results["matmul transposed"] = product(x[:, :8])[0]
    results["rms_norm"] = ja.rms_norm(x, x[0], implementation=implementation)
    q = x.reshape(1, 4, 4, 16)
    results["attention"] = ja.attention(q[:, :2], q[:, :, :2], q[:, :, 2:], causal=True, implementation=implementation)

    angles = x[:, :4].reshape(1, 4, 1, 4)
    rotary = jnp.stack([jnp.cos(angles), jnp.sin(angles)])
    cache = ja.KVCache(*[x[:2].reshape(1, 1, 8, 16).astype(jnp.float16)] * 2)
    if implementation:
        by_slot = ja.KVCache(cache.keys.swapaxes(1, 2), cache.values.swapaxes(1, 2))
        mixed, cache = cached_attention.attend(q, rotary, by_slot, jnp.array([2]), implementation)
    else:
        mixed, cache = cached_attention.attend_by_head(q, rotary, cache, jnp.array([2]))
    return results | {"cached attention": mixed, "keys": cache.keys.ravel(), "values": cache.values.ravel()}


def main(path):
    matrices = {format: ja.quantize(normal(64, 8, seed=1), format) for format in FORMATS}
    matrices["rotated"] = dataclasses.replace(matrices["int4"], rotated=True)
    filters = {
        "packed": ja.quantize(normal(3, 2, 8, 8), "int8_channel", axes=(0, 1, 2)),
        "float": normal(3, 2, 8, 8),
        "depthwise": normal(3, 2, 1, 8),
    }
    params = {
        "matrices": matrices,
        "filters": filters,
        "bias": normal(1, 8),
        "steps": ja.quantize(normal(64, 8), "int8"),
    }
    x = normal(4, 64, seed=2)

    def fn(params, x):
        return ja.with_packed_weights(written_for_floats)(params, x) | with_kernels(params, x)

    results = jax.jit(fn)(params, x)
    floats = jax.tree.map(lambda w: ja.dequantize(w) if is_packed(w) else w, params, is_leaf=is_packed)
    for name, expected in (written_for_floats(floats, x) | with_kernels(params, jnp.asarray(x), "xla")).items():
        assert error(results[name], expected) < 0.02, name
    ja.export(path, fn, params | {"input": x, "results": jax.tree.map(np.asarray, results)}, x)


if __name__ == "__main__":
    main(sys.argv[1])
