"""Losses with the shapes of their arguments, and the figures that plans are judged by."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxaccel as ja


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def compiled(loss, *args):
    """Returns the program of the value and the gradient, and its peak."""
    program = jax.jit(jax.value_and_grad(loss)).lower(*args).compile()
    memory = program.memory_analysis()
    return program, memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def xla_peak(loss, *args):
    return compiled(loss, *args)[1]


def smallest_budget(*args, **options):
    with pytest.raises(ValueError, match="smallest budget possible") as error:
        ja.fit_memory(*args, max_bytes=1, **options)
    return int(re.search(r"(\d+) bytes", str(error.value))[1])


def leanest(loss, *args, **options):
    """Returns the loss with as much recomputation as saves memory. Nothing is compiled."""
    return ja.fit_memory(
        loss, *args, max_bytes=smallest_budget(loss, *args, verify=False, **options), verify=False, **options
    )


def recomputed_flops(loss, plain, *args):
    return int(ja.trace_tape(loss, *args).flops()) - int(ja.trace_tape(plain, *args).flops())


def filled(shapes, seed=0):
    """Returns random arrays of these shapes. Matrices are scaled so that products keep their size."""
    rng = np.random.default_rng(seed)

    def fill(x):
        if jnp.issubdtype(x.dtype, jnp.integer):
            return rng.integers(0, 10, x.shape, x.dtype)
        return (rng.normal(size=x.shape) / np.sqrt(x.shape[-2] if x.ndim > 1 else 1)).astype(x.dtype)

    return jax.tree.map(fill, shapes)


def assert_close(found, expected):
    """Each leaf may be off by rounding, relative to its largest entry."""
    chex.assert_trees_all_equal_structs(found, expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=2e-5 * np.abs(b).max(initial=0))


def transformer(layers=12, scanned=False, wrap=lambda block: block, batch=8, tokens=128, width=128, vocabulary=1024):
    """A causal language model with 4 heads."""

    def norm(x, gain):
        x -= x.mean(-1, keepdims=True)
        return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5) * gain[None, None]

    @wrap
    def block(x, p):
        h = norm(x, p["norm1"])
        q, k, v = ((h @ p[name]).reshape(*x.shape[:2], 4, -1) for name in "qkv")
        scores = jnp.einsum("bthd,bshd->bhts", q, k) / np.sqrt(width // 4).item()
        weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool)[None, None], scores, -1e9))
        x += jnp.einsum("bhts,bshd->bthd", weights, v).reshape(x.shape) @ p["out"]
        return x + jax.nn.gelu(norm(x, p["norm2"]) @ p["up"]) @ p["down"]

    def loss(params, ids):
        x = params["embed"][ids]
        if scanned:
            x, _ = lax.scan(lambda x, p: (block(x, p), None), x, params["layers"])
        else:
            for p in params["layers"]:
                x = block(x, p)
        logits = jax.nn.log_softmax(x @ params["head"])
        return -jnp.take_along_axis(logits[:, :-1], ids[:, 1:, None], axis=-1).mean()

    sizes = dict.fromkeys(("q", "k", "v", "out"), (width, width)) | dict.fromkeys(("norm1", "norm2"), (width,))
    sizes |= {"up": (width, 4 * width), "down": (4 * width, width)}
    layer = {name: floats(*[layers] * scanned, *shape) for name, shape in sizes.items()}
    params = {"embed": floats(vocabulary, width), "head": floats(width, vocabulary)}
    params["layers"] = layer if scanned else [layer] * layers
    return loss, params, jax.ShapeDtypeStruct((batch, tokens), jnp.int32)


def resnet(blocks=(2, 2, 2), wrap=lambda block: block, batch=64, size=32):
    """ResNet-14 for CIFAR, with batch statistics."""

    def convolve(x, p, stride=1):
        x = lax.conv_general_dilated(x, p["kernel"], (stride, stride), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
        return jax.nn.standardize(x, (0, 1, 2)) * p["scale"] + p["bias"]

    @wrap
    def block(x, p):
        stride = 2 if "skip" in p else 1
        y = convolve(jax.nn.relu(convolve(x, p["first"], stride)), p["second"])
        return jax.nn.relu(y + (convolve(x, p["skip"], stride) if "skip" in p else x))

    def loss(params, images):
        x = jax.nn.relu(convolve(images, params["stem"]))
        for p in params["blocks"]:
            x = block(x, p)
        return -jax.nn.log_softmax(x.mean((1, 2)) @ params["head"])[:, 0].mean()

    def layer(window, inputs, outputs):
        per_channel = floats(1, 1, 1, outputs)
        return {"kernel": floats(window, window, inputs, outputs), "scale": per_channel, "bias": per_channel}

    params = {"stem": layer(3, 3, 16), "blocks": [], "head": floats(8 << len(blocks), 10)}
    for stage, count in enumerate(blocks):
        width = 16 << stage
        for number in range(count):
            inputs = width // 2 if stage and not number else width
            skip = {"skip": layer(1, inputs, width)} if inputs != width else {}
            params["blocks"].append({"first": layer(3, inputs, width), "second": layer(3, width, width), **skip})
    return loss, params, floats(batch, size, size, 3)
