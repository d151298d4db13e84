"""Flash attention on a TPU, which reads only the tiles of a cache that some query sees."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.kernels.pallas import tpu, unpack
from jaxaccel.kernels.pallas.chips import Chip
from jaxaccel.kernels.pallas.hints import KernelHints
from jaxaccel.kernels.pallas.limits import require, require_memory
from jaxaccel.kernels.pallas.results import varying_as

LANES = 128
LOWEST = float(np.finfo(np.float32).min)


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
    batch, kv_heads, rows, size = q.shape
    slots = k.shape[1]
    q_terms = unpack.terms_of(q.dtype)
    kv_terms = unpack.terms_of(k.dtype)
    if k.dtype == jnp.float16:  # which a TPU cannot load
        k = k.astype(jnp.float32)
        v = v.astype(jnp.float32)
    # Few rows cannot pay for a copy of the cache by head. They meet every head's keys where those lie, and a mask
    # keeps their own: the matrix unit takes no longer for 128 rows than for one.
    mixes_heads = kv_heads * rows <= LANES and 32 * kv_heads * LANES * max(size, LANES) <= chip.memory / 2
    heads_per_item = kv_heads if mixes_heads else 1
    k, v = ((x if heads_per_item > 1 else x.swapaxes(1, 2)).reshape(-1, slots * heads_per_item, size) for x in (k, v))
    items = len(k)
    rows = rows * heads_per_item
    seen = jnp.broadcast_to(seen[:, None], q.shape[:3]).reshape(items, rows)

    height = hints.tile_rows or min(ceil_div(rows, 16) * 16, 256)
    depth = hints.tile_inputs or LANES * min(max(16 // heads_per_item, 1), 4, ceil_div(slots, LANES))
    stages = hints.stages or 2
    width = depth * heads_per_item
    require(chip.name, "tile_rows", height, multiple=16)
    require(chip.name, "tile_inputs", depth, multiple=LANES)
    require(chip.name, "stages", stages, most=2)
    lanes = ceil_div(size, LANES) * LANES
    memory = (2 * stages * k.dtype.itemsize + 8) * width * lanes + 4 * height * (6 * lanes + 6 * LANES + 2 * width)
    require_memory(chip.name, {"tile_rows": height, "tile_inputs": depth, "stages": stages}, memory, chip.memory)

    tiles = ceil_div(rows, height)
    padding = ((0, 0), (0, tiles * height - rows))
    seen = jnp.pad(seen, padding)
    q_parts = unpack.split(jnp.pad(q.reshape(items, rows, size), (*padding, (0, 0))), q_terms)
    reach = seen.reshape(items * tiles, height).max(axis=1) * heads_per_item
    row_heads = jnp.arange(tiles * height, dtype=np.int32)[:, None] // (rows // heads_per_item)
    column_heads = jnp.arange(width, dtype=np.int32)[None] % heads_per_item

    def kernel(reach_ref: Any, q_ref: Any, seen_ref: Any, *refs: Any) -> None:
        row_heads_ref, column_heads_ref, k_ref, v_ref, out_ref, peak_ref, sum_ref = refs
        step = pl.program_id(2)
        first = step * width
        end = reach_ref[pl.program_id(0) * tiles + pl.program_id(1)]

        @pl.when(step == 0)
        def start() -> None:
            for ref, value in ((out_ref, 0.0), (sum_ref, 0.0), (peak_ref, LOWEST)):
                ref[...] = jnp.full(ref.shape, value, jnp.float32)

        @pl.when(first < end)
        def add() -> None:
            scores = tpu.dot([q_ref[term] for term in range(q_terms)], unpack.split(k_ref[...], kv_terms), 1) * scale
            visible = first + lax.broadcasted_iota(jnp.int32, scores.shape, 1) < seen_ref[...] * heads_per_item
            if heads_per_item > 1:
                visible &= row_heads_ref[...] == column_heads_ref[...]
            scores = jnp.where(visible, scores, -jnp.inf)
            peak = jnp.maximum(peak_ref[...], scores.max(axis=1, keepdims=True))
            weights = jnp.exp(scores - peak)
            decay = jnp.exp(peak_ref[...] - peak)
            # A weight of zero would not cancel a NaN in a dead slot.
            live = first + lax.broadcasted_iota(jnp.int32, v_ref.shape, 0) < end
            values = jnp.where(live, v_ref[...].astype(jnp.float32), 0.0)
            out_ref[...] = out_ref[...] * decay + tpu.dot(
                unpack.split(weights, q_terms), unpack.split(values, kv_terms)
            )
            peak_ref[...] = peak
            sum_ref[...] = sum_ref[...] * decay + weights.sum(axis=1, keepdims=True)

        @pl.when(step == pl.num_programs(2) - 1)
        def finish() -> None:
            out_ref[...] = out_ref[...] / jnp.where(seen_ref[...] > 0, sum_ref[...], 1.0)

    def cache_tile(item: Any, tile: Any, step: Any, reach: Any) -> tuple[Any, ...]:
        # A block that is asked for again is not copied again.
        return item, jnp.minimum(step, lax.div(jnp.maximum(reach[item * tiles + tile] - 1, 0), width)), 0

    cache = pl.BlockSpec((None, width, size), cache_tile, pipeline_mode=pl.Buffered(stages))
    out = pl.pallas_call(
        kernel,
        out_shape=varying_as(q, (items, tiles * height, size), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(items, tiles, ceil_div(slots, depth)),
            in_specs=[
                pl.BlockSpec((q_terms, None, height, size), lambda item, tile, *_: (0, item, tile, 0)),
                pl.BlockSpec((None, height, 1), lambda item, tile, *_: (item, tile, 0)),
                pl.BlockSpec((height, 1), lambda item, tile, *_: (tile, 0)),
                pl.BlockSpec((1, width), lambda *_: (0, 0)),
                cache,
                cache,
            ],
            out_specs=pl.BlockSpec((None, height, size), lambda item, tile, *_: (item, tile, 0)),
            scratch_shapes=[pltpu.VMEM((height, 1), jnp.float32)] * 2,
        ),
        compiler_params=tpu.compiler_params(chip, memory, parallel=2, sequential=1),
        interpret=interpret,
        name="attention",
    )(reach, jnp.stack(q_parts), seen[..., None], row_heads, column_heads, k, v)
    return out[:, :rows].reshape(batch, kv_heads, -1, size)
