"""Flash attention in Mosaic GPU, which reads only the tiles of a cache that some query sees.

A block takes 64 rows of one key head. Where that makes too few blocks, several share the live slots.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.kernels.pallas import mosaic, unpack
from jaxaccel.kernels.pallas.chips import KIB, Chip, UnsupportedKernel
from jaxaccel.kernels.pallas.hints import KernelHints
from jaxaccel.kernels.pallas.limits import require, require_memory
from jaxaccel.kernels.pallas.mosaic import RIGHT, SUMS, divide
from jaxaccel.kernels.pallas.results import varying_as

HEIGHT = 64
"""The rows of one block."""
LARGEST_HEAD = 128
LOWEST = float(np.finfo(np.float32).min)
BY_ROW = SUMS.reduce(1)


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    seen: jax.Array,
    scale: float,
    chip: Chip,
    hints: KernelHints,
    interpret: Any,
) -> jax.Array:
    """Returns float32 attention like `q[batch, kv_heads, rows, size]`, whose rows see `seen[batch, rows]` slots."""
    batch, kv_heads, rows, head = q.shape
    warps = mosaic.Warpgroup(chip, bool(interpret))
    if head > LARGEST_HEAD or max(k.size, 3 * q.size) >= 1 << 31:
        raise UnsupportedKernel(
            f"the GPU kernel takes heads of up to {LARGEST_HEAD}, and arrays of under 2**31 elements"
        )
    q_terms = unpack.terms_of(q.dtype)
    kv_terms = unpack.terms_of(k.dtype)
    itemsize = k.dtype.itemsize
    to_terms = unpack.split
    if q.dtype == k.dtype == jnp.float16:  # which the tensor cores take as it is
        q_terms = 1
        kv_terms = 1
        to_terms = _as_float16
    size = ceil_div(head, 16) * 16
    tiles = ceil_div(rows, HEIGHT)
    step_slots = 64 // itemsize  # More would spill registers.
    depth = hints.tile_inputs or step_slots
    stages = hints.stages or 2
    require(chip.name, "tile_inputs", depth, multiple=step_slots, most=128)
    require(chip.name, "stages", stages, most=16)
    require(chip.name, "occupancy", hints.occupancy or 1, most=16)
    memory = 2 * stages * depth * size * itemsize
    require_memory(chip.name, {"tile_inputs": depth, "stages": stages}, memory, chip.memory - KIB)
    swizzle = mosaic.swizzle_for(chip, depth, size, k.dtype, hints.swizzle or 128)
    slots = max(ceil_div(k.shape[1], 8) * 8, depth)
    splits = min(max((hints.occupancy or 2) * chip.cores // (batch * kv_heads * tiles), 1), ceil_div(slots, 2 * depth))

    padding = ((0, 0), (0, slots - k.shape[1]), (0, 0), (0, size - head))
    k, v = (jnp.pad(x, padding).reshape(batch * slots, kv_heads * size) for x in (k, v))
    q = jnp.pad(q, ((0, 0), (0, 0), (0, tiles * HEIGHT - rows), (0, size - head)))
    q = jnp.stack(to_terms(q, q_terms)).reshape(q_terms, batch, kv_heads, tiles, HEIGHT, size)
    seen = jnp.pad(seen, ((0, 0), (0, tiles * HEIGHT - rows))).reshape(batch, tiles, HEIGHT)

    def body(q_ref: Any, seen_ref: Any, reach_ref: Any, k_ref: Any, v_ref: Any, *out_refs: Any) -> None:
        block, tile = divide(lax.axis_index("block"), tiles)
        block, kv_head = divide(block, kv_heads)
        item, split = divide(block, splits)
        end = reach_ref[item, tile]
        needed = divide(end + depth - 1, depth)[0]
        first_step = divide(needed * split, splits)[0]
        last_step = divide(needed * (split + 1), splits)[0]
        limit = plgpu.load(seen_ref.at[item, tile], layout=BY_ROW, optimized=False)

        def start_of(step: jax.Array) -> jax.Array:
            """Returns a step's first slot. The last tile ends with the cache, so it may repeat some slots."""
            return lax.min((first_step + step) * depth, jnp.int32(slots - depth))

        def queries() -> list[jax.Array]:
            refs = (q_ref.at[term, item, kv_head, tile] for term in range(q_terms))
            return [plgpu.load(ref, layout=SUMS, optimized=False) for ref in refs]

        cached_queries = queries() if q_terms == 1 else None  # More terms would not fit in the registers.

        def step(index: tuple[jax.Array], k_tile: Any, v_tile: Any, carry: tuple[jax.Array, ...]) -> Any:
            out, old_peak, total = carry
            start = start_of(index[0])
            scores = mosaic.filled((HEIGHT, depth), 0)
            keys = plgpu.load(k_tile.transpose((1, 0)), layout=RIGHT, optimized=False)
            for left, right in unpack.pairs(cached_queries or queries(), to_terms(keys, kv_terms)):
                scores = warps.mma(scores, left, right)
            slot = start + plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=SUMS)
            visible = (slot >= (first_step + index[0]) * depth) & (slot < _spread(limit, depth))
            scores = jnp.where(visible, scores * scale, -jnp.inf)
            peak = jnp.maximum(old_peak, scores.max(axis=1))
            weights = jnp.exp(scores - _spread(peak, depth))
            decay = jnp.exp(old_peak - peak)
            # A weight of zero would not cancel a NaN in a dead slot.
            values = warps.load_across(v_tile, RIGHT, rows=end - start)
            out *= _spread(decay, size)
            for left, right in unpack.pairs(to_terms(weights, q_terms), to_terms(values, kv_terms)):
                out = warps.mma(out, left, right)
            warps.release()
            return out, peak, total * decay + weights.sum(axis=1)

        cache = mosaic.block(depth, size, k.dtype, swizzle, lambda step: (item * slots + start_of(step), kv_head))
        empty = mosaic.filled((HEIGHT, size), 0), *(mosaic.filled((HEIGHT,), x, BY_ROW) for x in (LOWEST, 0))
        pipeline = plgpu.emit_pipeline(
            step, grid=(last_step - first_step,), in_specs=[cache, cache], max_concurrent_steps=stages, init_carry=empty
        )
        for ref, value in zip(out_refs, pipeline(k_ref, v_ref), strict=True):
            ref[split, item, kv_head, tile] = value

    blocks = (splits, batch, kv_heads, tiles)
    shapes = [varying_as(q, (*blocks, HEIGHT, *last), jnp.float32) for last in ((size,), (), ())]
    run = mosaic.kernel(body, "attention", shapes, interpret, int(np.prod(blocks)))
    results = run(q, seen, seen.max(axis=2), k, v)
    out, peak, total = (x.reshape(splits, batch, kv_heads, tiles * HEIGHT, -1)[:, :, :, :rows] for x in results)
    share = jnp.exp(peak - peak.max(axis=0, keepdims=True))
    total = (total * share).sum(axis=0)
    return (out * share).sum(axis=0)[..., :head] / jnp.where(total == 0, 1.0, total)


def _as_float16(x: jax.Array, terms: int) -> list[jax.Array]:
    """Stands in for `unpack.split` where float16 needs no splitting."""
    return [x.astype(jnp.float16)]


def _spread(by_row: jax.Array, columns: int) -> jax.Array:
    return lax.broadcast_in_dim(by_row, (HEIGHT, columns), (0,))
