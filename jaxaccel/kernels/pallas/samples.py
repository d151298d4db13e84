"""Random operands for each kernel, with the right result and the error that rounding alone explains."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.formats.spec import FORMATS, Format, Scales

Function = Callable[..., jax.Array]
Types = Sequence[jax.ShapeDtypeStruct]

MAX_BYTES = 256 << 20
"""The limit on a sample's stack of weights, unless one layer is larger, and on the logits of attention's reference."""
_PROBE_ROWS = 64
_APPROXIMATION = 2.0**-17
"""The allowance for a chip's own `exp`, `rsqrt` and division."""


@dataclasses.dataclass(frozen=True)
class Samples:
    """What one call of a kernel is checked on.

    Attributes:
      title: names the call in a warning or a report.
      operands: sets of NumPy arrays of the same shapes. The first is the one to time.
      expect: from one set, returns the right result in float32, and the typical size of the terms of each element.
      noise: the root mean square of the error that rounding explains, relative to that size or to the element.
      fits_xla: whether the XLA path needs so little memory that it can be timed.
    """

    title: str
    operands: Sequence[Sequence[np.ndarray]]
    expect: Callable[..., tuple[jax.Array, Any]]
    noise: float
    fits_xla: bool = True


def _rounding_error(dtype: Any, count: int = 1) -> float:
    """Returns the relative error of `count` independent roundings, each uniform within half a unit of the dtype."""
    return float(jnp.finfo(dtype).eps) / 2 * math.sqrt(count / 3)


def _summation_error(count: int) -> float:
    """Returns the relative error of a float32 sum. Matrix units may truncate, and that part grows with the count."""
    return 2.0**-24 * (8 + math.sqrt(count) + count / 4)


def _near_one(random: np.random.Generator, shape: Sequence[int], dtype: Any, size: float = 1) -> np.ndarray:
    """Returns values of either sign from half of `size` to 1.5 times it, so that no term is too small to be missed."""
    values = random.random(shape, np.float32) * 2 - 1
    return np.asarray((values + np.copysign(np.float32(0.5), values)) * size).astype(dtype)


def _format_type(like: jax.ShapeDtypeStruct) -> str:
    return f"{like.dtype}{list(like.shape)}"


def _random_scales(random: np.random.Generator, spec: Format, shape: Sequence[int]) -> np.ndarray:
    """Returns random bits in which each float has a fixed exponent, so that all are finite and of one size."""
    bits = random.integers(0, 1 << 16, shape, np.uint16)
    if spec.scales is Scales.GROUP:
        return bits & 0x83FF | 0x3C00
    if spec.scales is Scales.COLUMN:
        bits[..., 1, :] = bits[..., 1, :] & 0x807F | 0x3F80
        return bits
    assert spec.scales is Scales.SUPER
    # These rows hold the top nibbles of the multipliers: about 2**-6 for scales, and 2**-3 for minima.
    for row, kept, fixed in ((2, 0x3FFF, 0x4000), (3, 0x0FFF, 0x2000), (6, 0x3FFF, 0), (7, 0x0FFF, 0x3000)):
        bits[..., row::8, :] = bits[..., row::8, :] & kept | fixed
    return bits


def _matmul_samples(xla: Function, types: Types, *, format: str, mode: str, width: int, rotated: bool) -> Samples:
    x, codes, scales, exponent, layer = types
    random = np.random.default_rng(0)
    spec = FORMATS[format]
    inputs = x.shape[-1]
    # The depth of a stack changes no schedule, and two layers show whether the right one is read.
    depth = min(exponent.size, 2 if 2 * 4 * math.prod(codes.shape[-3:]) <= MAX_BYTES else 1)
    shrinking = -spec.bits - inputs.bit_length() // 2  # It keeps the results near 1, in the range of float16.
    operands = (
        _near_one(random, x.shape, x.dtype),
        random.integers(0, 1 << 32, (depth, *codes.shape[-3:]), np.uint32).view(np.int32),
        _random_scales(random, spec, (depth, *scales.shape[-3:])),
        shrinking + np.arange(depth, dtype=np.int32),
        (np.arange(1, layer.size + 1, dtype=np.int32) % depth).reshape(layer.shape),
    )
    probe = _near_one(random, (depth, _PROBE_ROWS, inputs), np.float32)
    exact = functools.partial(xla, format=format, mode="float", width=width, rotated=rotated)

    def expect(x: jax.Array, *weight: jax.Array) -> tuple[jax.Array, jax.Array]:
        *stack, layer = weight
        squares = jnp.square(exact(jnp.asarray(probe), *stack, jnp.arange(depth))).mean(axis=1)
        sizes = jnp.sqrt(jnp.maximum(squares, squares.mean(axis=1, keepdims=True)))[layer]
        return exact(x.astype(jnp.float32), *weight), jnp.expand_dims(sizes, range(layer.ndim, x.ndim - 1))

    # By default x, a scale, a minimum and the weight are each rounded to bfloat16.
    operand_noise = _rounding_error(jnp.bfloat16, 4) if mode == "int8" else 0
    title = f"matmul {_format_type(x)} @ {format}{[inputs, width]}{', float activations' if mode == 'float' else ''}"
    return Samples(
        title, [operands], expect, math.hypot(operand_noise, _rounding_error(x.dtype), _summation_error(inputs))
    )


def _attention_samples(xla: Function, types: Types, *, causal: bool, scale: float) -> Samples:
    q, k, _, _ = types
    batch, queries, heads, size = q.shape
    slots = k.shape[1]
    random = np.random.default_rng(0)
    # Logits near 1 give every key a weight that matters, and each another one.
    gain = abs(scale) * math.sqrt(size)
    query_size = 1 / min(max(gain, 2.0**-8), 2.0**8)
    full = (
        _near_one(random, q.shape, q.dtype, query_size),
        _near_one(random, k.shape, k.dtype),
        _near_one(random, k.shape, k.dtype),
        np.full(batch, slots, np.int32),
    )
    lengths = np.int32([slots // 3 + 1, *random.integers(0, slots + 1, batch - 1)])
    is_dead = (np.arange(slots) >= lengths[:, None])[:, :, None, None]
    partly_filled = full[0], *(np.where(is_dead, np.array(np.nan, k.dtype), cache) for cache in full[1:3]), lengths
    chunks = min(ceil_div(4 * batch * heads * queries * slots, MAX_BYTES), queries)
    chunk_queries = ceil_div(queries, chunks)

    def expect(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
        def seen_by(later_queries: jax.Array) -> jax.Array:
            return jnp.maximum(lengths - later_queries * causal, 0)

        padded = jnp.pad(q.astype(jnp.float32), ((0, 0), (chunks * chunk_queries - queries, 0), (0, 0), (0, 0)))

        def attend(chunk: jax.Array) -> jax.Array:
            rows = lax.dynamic_slice_in_dim(padded, chunk * chunk_queries, chunk_queries, axis=1)
            return xla(rows, k, v, seen_by((chunks - 1 - chunk) * chunk_queries), causal=causal, scale=scale)

        out = lax.collapse(lax.map(attend, jnp.arange(chunks)).swapaxes(0, 1), 1, 3)[:, -queries:]
        seen = jax.vmap(seen_by, out_axes=1)(jnp.arange(queries)[::-1])[:, :, None, None]
        # A mean of n values near 1 has terms of at least 1 / sqrt(n) together.
        squares = jnp.maximum(jnp.square(out).mean(axis=3, keepdims=True), 1 / jnp.maximum(seen, 1.0))
        return out, jnp.sqrt(squares)

    # The scaled queries, the softmax's weights and the result are each rounded to the dtype of q.
    noise = math.hypot(_rounding_error(q.dtype, 3), _summation_error(size + slots), _APPROXIMATION) * max(
        gain * query_size, 1
    )
    title = f"{'causal ' if causal else ''}attention {_format_type(q)} on {_format_type(k)}"
    return Samples(title, [full, partly_filled], expect, noise, fits_xla=chunks == 1)


def _norm_samples(xla: Function, types: Types, *, epsilon: float) -> Samples:
    x, weight = types
    random = np.random.default_rng(0)
    row_sizes = random.uniform(1, 8, (*x.shape[:-1], 1))
    rows = (_near_one(random, x.shape, np.float32) * row_sizes).astype(x.dtype)

    def expect(x: jax.Array, weight: jax.Array) -> tuple[jax.Array, float]:
        return xla(x.astype(jnp.float32), weight, epsilon=epsilon), 0.0

    noise = math.hypot(_rounding_error(x.dtype), _summation_error(weight.size), _APPROXIMATION)
    return Samples(f"rms_norm {_format_type(x)}", [(rows, _near_one(random, weight.shape, np.float32))], expect, noise)


MAKERS: dict[str, Callable[..., Samples]] = {
    "packed_matmul": _matmul_samples,
    "attention": _attention_samples,
    "rms_norm": _norm_samples,
}
"""What makes a kernel's samples from its XLA reference, operand types and parameters, by its primitive's name."""
