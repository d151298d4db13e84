"""The packed matmul in Mosaic GPU.

It computes the transposed product, because only the left operand of `wgmma` may come from registers, and because the
right one may be as narrow as 8. A block is one warpgroup. Blocks that split the inputs each write their own sums.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaccel.formats.spec import PANEL
from jaxaccel.kernels.pallas import mosaic, unpack
from jaxaccel.kernels.pallas.matmul import Call, by_group
from jaxaccel.kernels.pallas.mosaic import RIGHT, SUMS, divide
from jaxaccel.kernels.pallas.results import varying_as
from jaxaccel.kernels.pallas.schedule import DEPTH, SPAN


def product(call: Call) -> jax.Array:
    schedule, warps = call.schedule, mosaic.Warpgroup(call.schedule.chip, bool(call.interpret))
    spec, (terms, batch, rows, inputs) = schedule.problem.spec, call.x.shape
    width, height, swizzle = schedule.tile_columns, schedule.tile_rows, schedule.swizzle
    assert swizzle is not None
    (groups, weight), panels = by_group(call), call.codes.shape[1]
    per_span, parts = SPAN // schedule.tile_inputs, PANEL // width
    words = spec.bits // per_span
    # One product takes as many planes as one swizzled row of activations holds.
    x_swizzle = mosaic.swizzle_for(schedule.chip, height, schedule.tile_inputs, jnp.bfloat16, swizzle)
    depth = x_swizzle // 2

    def operands(*refs: Any) -> Iterator[tuple[jax.Array, Any]]:
        """A step's pairs of weights in registers and activations in shared memory."""
        x_refs, codes_refs = refs[:terms], refs[terms : terms + words]
        factors: unpack.Factors = ()
        for scales_ref in refs[terms + words :]:
            scales = warps.load_across(scales_ref.transpose((1, 0)), SUMS).astype(jnp.int32)
            group = plgpu.broadcasted_iota(jnp.int32, scales.shape, 1, layout=SUMS)
            factors = unpack.factors(spec, scales, group, 1, unpack.native_half)
        loaded = (warps.load_across(ref.transpose((1, 0)), SUMS) for ref in codes_refs)
        planes = (plane for word in loaded for plane in unpack.planes(spec, word, factors))
        for first in range(0, schedule.tile_inputs, depth):
            values = jnp.concatenate(list(itertools.islice(planes, depth // DEPTH)), axis=1)
            xs = [ref.at[:, pl.ds(first, depth)].transpose((1, 0)) for ref in x_refs]
            yield from unpack.pairs(unpack.split(values, call.weight_terms), xs)

    def with_wgmma(pipeline: Callable[..., Any]) -> jax.Array:
        def scope(total: Any) -> jax.Array:
            def step(_: Any, *refs: Any) -> None:
                for weights, x_ref in operands(*refs):
                    plgpu.wgmma_wait(0)  # after the unpacking, which so overlaps the product before
                    plgpu.wgmma(total, weights, x_ref)
                plgpu.wgmma_wait(0)
                warps.release()

            pipeline(step)
            return total[...]

        return pl.run_scoped(scope, plgpu.ACC((width, height), jnp.float32))

    def with_mma(pipeline: Callable[..., Any]) -> jax.Array:
        def step(_: Any, *refs: Any) -> jax.Array:
            *refs, total = refs  # type: ignore[assignment]
            for weights, x_ref in operands(*refs):
                total = warps.mma(total, weights, plgpu.load(x_ref, layout=RIGHT, optimized=False))
            warps.release()
            return total

        return pipeline(step, init_carry=mosaic.filled((width, height), 0))

    def body(layers_ref: Any, x_ref: Any, codes_ref: Any, *refs: Any) -> None:
        # The tiles of rows are neighbours in the grid, so that they find each other's weights in the cache.
        place, row_tile = divide(lax.axis_index("block"), schedule.row_tiles)
        place, column_tile = divide(place, schedule.column_tiles)
        item, split = divide(place, schedule.splits)
        panel, part = divide(column_tile, parts)
        first_group, first_step = (layers_ref[item] * panels + panel) * groups, split * schedule.steps

        def of_x(term: int) -> Any:
            row = (term * batch + item) * rows + row_tile * height
            return mosaic.block(height, schedule.tile_inputs, jnp.bfloat16, x_swizzle, lambda k: (row, first_step + k))

        def of_weight(dtype: Any, word: int | None) -> Any:
            def place(k: jax.Array) -> tuple[jax.Array, jax.Array]:
                span, step = divide(first_step + k, per_span)
                column = part if word is None else (step * words + word) * parts + part
                return first_group + lax.min(span * DEPTH, jnp.int32(groups - DEPTH)), column

            return mosaic.block(
                DEPTH, width, dtype, mosaic.swizzle_for(schedule.chip, DEPTH, width, dtype, swizzle), place
            )

        *scales_refs, out_ref = refs
        specs = [*map(of_x, range(terms)), *(of_weight(jnp.int32, word) for word in range(words))]
        specs += [of_weight(jnp.uint16, None) for _ in scales_refs]

        def pipeline(step: Callable[..., Any], **carry: Any) -> Any:
            run = plgpu.emit_pipeline(
                step, grid=(schedule.steps,), in_specs=specs, max_concurrent_steps=schedule.stages, **carry
            )
            return run(*[x_ref] * terms, *[codes_ref] * words, *scales_refs)

        total = (with_wgmma if schedule.chip.family == "wgmma" else with_mma)(pipeline)
        out_ref[item, split, row_tile, column_tile] = total

    tiles = (batch, schedule.splits, schedule.row_tiles, schedule.column_tiles)
    out = varying_as(call.x, (*tiles, width, height), jnp.float32)
    run = mosaic.kernel(body, "packed_matmul", out, call.interpret, block=out.size // (width * height))
    sums = run(call.layers, call.x.reshape(-1, inputs), *weight).sum(axis=1)
    return sums.transpose(0, 1, 4, 2, 3).reshape(batch, rows, -1)
