"""Attention on accelerators: what happens before and after the kernel of any family."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.kernels.pallas.chips import Chip, UnsupportedKernel
from jaxaccel.kernels.pallas.hints import KernelHints


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    lengths: jax.Array,
    *,
    causal: bool,
    scale: float,
    chip: Chip,
    hints: KernelHints | None,
    interpret: Any,
) -> jax.Array:
    """Runs the chip's kernel, whose `attend` gets each key head's queries as rows, and how many slots each sees."""
    batch, queries, heads, size = q.shape
    _, slots, kv_heads, _ = k.shape
    if q.size == 0 or slots == 0:
        return jnp.zeros_like(q)
    if chip.family == "triton":
        raise UnsupportedKernel("the GPU kernel needs jax 0.11.2 or later, and its chip at hand")
    group_size = heads // kv_heads
    live = jnp.clip(lengths, 0, slots)
    hidden = jnp.arange(queries - 1, -1, -1, dtype=jnp.int32) if causal else jnp.zeros(queries, jnp.int32)
    seen = jnp.repeat(jnp.maximum(live[:, None] - hidden[None], 0), group_size, axis=1)
    rows = q.reshape(batch, queries, kv_heads, group_size, size).swapaxes(1, 2).reshape(batch, kv_heads, -1, size)
    family = importlib.import_module(f"{__name__}_{'tpu' if chip.family == 'tpu' else 'mosaic'}")
    out = family.attend(rows, k, v, seen, scale, chip, hints or KernelHints(), interpret)
    out = out.reshape(batch, kv_heads, queries, group_size, size).swapaxes(1, 2).reshape(q.shape)
    return jnp.where((live == lengths)[:, None, None, None], out, jnp.nan).astype(q.dtype)
