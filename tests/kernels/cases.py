"""Packed weights that are written bit by bit."""

import dataclasses

import gguf
import jax
import jax.numpy as jnp
import numpy as np

import jaxaccel as ja
from jaxaccel.formats import ggml
from jaxaccel.formats.spec import Scales


def random_bits(format, inputs, outputs, seed):
    """A weight of arbitrary codes and finite scales, which `quantize` would never all produce."""
    random = np.random.default_rng(seed)
    like = jax.eval_shape(lambda: ja.quantize(jnp.zeros((inputs, outputs)), format))
    codes = random.integers(0, 1 << 32, like.codes.shape, np.uint32).view(np.int32)
    scales = random.integers(0, 1 << 16, like.scales.shape, np.uint16)
    scales = scales & 0x80FF | 0x3F00 if like.spec.scales is Scales.COLUMN else scales & 0xBFFF
    return dataclasses.replace(like, codes=codes, scales=scales, exponent=np.int32(-3))


def largest_codes(format, rows, word, inputs=16384):
    """Activations of 127 and -127, codes whose bits are all those of `word` at a scale of 1, and the product."""
    like = jax.eval_shape(lambda: ja.quantize(jnp.zeros((inputs, 3)), format))
    one = {Scales.COLUMN: [0, 0x3F80], Scales.SUPER: [1, 1, 0xC001, 0x3001, 1, 1, 1, 1], Scales.PAIR: [0x3C00, 0]}
    column = np.resize(np.uint16(one.get(like.spec.scales, [0x3C00])), like.scales.shape[1])
    scales = np.broadcast_to(column[None, :, None], like.scales.shape)
    qw = dataclasses.replace(like, codes=np.full(like.codes.shape, word, np.int32), scales=scales, exponent=np.int32(0))
    value = word % 2**like.spec.bits - like.spec.offset
    x = np.resize(np.float32([127, -127]), (rows, 1))
    return np.repeat(x, inputs, axis=1), qw, np.repeat(np.float64(x) * inputs * value, 3, axis=1)


def rounded_by_rows(rows, inputs):
    """Activations that are near no tie, with rows of many sizes, and what is left of them in int8 by rows."""
    random = np.random.default_rng(0)
    codes = random.integers(-126, 127, (rows, inputs))
    x = codes + random.uniform(-0.45, 0.45, codes.shape)
    peaks = np.arange(rows), random.integers(0, inputs, rows)
    x[peaks] = codes[peaks] = random.choice([-127, 127], rows)
    scale = 10 ** random.uniform(-1, 1, (rows, 1))
    return np.float32(x * scale), codes * scale


def ggml_weight(number, outputs, seed=0):
    """A `[outputs, inputs]` weight of a GGML type, of arbitrary bits, and its values by the `gguf` package."""
    kind = ggml.TYPES[number]
    their_kind = gguf.GGMLQuantizationType(number)
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 256, (outputs * (1200 if kind.block == 1 else 40), kind.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        size = np.abs(gguf.dequantize(blocks, their_kind)).max(axis=1)
    count = {1: 75, 32: 5, 256: 3}[kind.block]
    rows = blocks[(size > 1e-6) & (size < 100)][: outputs * count].reshape(outputs, -1)
    return ggml.repack(rows, kind), np.float64(gguf.dequantize(rows, their_kind))
