"""Packed weights that are written bit by bit."""

import dataclasses

import gguf
import jax
import jax.numpy as jnp
import numpy as np

import jaxaccel as ja
from jaxaccel.formats import ggml


def random_bits(format, inputs, outputs, seed):
    """A weight of arbitrary codes and finite scales, which `quantize` would never all produce."""
    random = np.random.default_rng(seed)
    like = jax.eval_shape(lambda: ja.quantize(jnp.zeros((inputs, outputs)), format))
    codes = random.integers(0, 1 << 32, like.codes.shape, np.uint32).view(np.int32)
    scales = random.integers(0, 1 << 16, like.scales.shape, np.uint16)
    scales = scales & 0x80FF | 0x3F00 if format == "ternary" else scales & 0xBFFF
    return dataclasses.replace(like, codes=codes, scales=scales, exponent=np.int32(-3))


def largest_codes(format, rows, word):
    """Activations of 127 and -127, 16,384 codes whose bits are all those of `word` at a scale of 1, and the product."""
    like = jax.eval_shape(lambda: ja.quantize(jnp.zeros((16384, 3)), format))
    one = {"ternary": [0, 0x3F80], "q4_k": [1, 1, 0xC001, 0x3001, 1, 1, 1, 1] * 64}.get(format, [0x3C00] * 512)
    scales = np.broadcast_to(np.array(one, np.uint16)[None, :, None], like.scales.shape)
    qw = dataclasses.replace(like, codes=np.full(like.codes.shape, word, np.int32), scales=scales, exponent=np.int32(0))
    value = {"ternary": (-1, 2), "int4": (-8, 7), "q4_k": (0, 15), "int8": (-128, 127)}[format][word]
    x = np.resize(np.float32([127, -127]), (rows, 1))
    return np.repeat(x, 16384, axis=1), qw, np.repeat(np.float64(x) * 16384 * value, 3, axis=1)


def ggml_weight(number, outputs, seed=0):
    """A `[outputs, inputs]` weight of a GGML type, of arbitrary bits, and its values by the `gguf` package."""
    kind, their_kind, random = ggml.TYPES[number], gguf.GGMLQuantizationType(number), np.random.default_rng(seed)
    blocks = random.integers(0, 256, (outputs * (1200 if kind.block == 1 else 40), kind.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        size = np.abs(gguf.dequantize(blocks, their_kind)).max(axis=1)
    count = {1: 75, 32: 5, 256: 3}[kind.block]
    rows = blocks[(size > 1e-6) & (size < 100)][: outputs * count].reshape(outputs, -1)
    return ggml.repack(rows, kind), np.float64(gguf.dequantize(rows, their_kind))
