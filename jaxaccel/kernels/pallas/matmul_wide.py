"""The packed matmul for many rows on a GPU, where the tensor cores are the limit.

It computes the transposed product, because only the left operand of `wgmma` may come from registers. Activations pass
through shared memory, and the weight does not.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaccel.formats.spec import GROUP
from jaxaccel.kernels.pallas import mosaic, pairs, registers, unpack
from jaxaccel.kernels.pallas.mosaic import RIGHT, divide
from jaxaccel.kernels.pallas.registers import Registers, tiled
from jaxaccel.kernels.pallas.results import varying_as
from jaxaccel.kernels.pallas.schedule import QUAD_INPUTS, MatmulCall


def product(call: MatmulCall) -> jax.Array:
    """Returns the call's product as `[batch, rows, columns]`, perhaps with more rows and columns."""
    schedule = call.schedule
    problem = schedule.problem
    warps = mosaic.Warpgroup(schedule.chip, bool(call.interpret))
    warpgroups = schedule.warpgroups
    width = schedule.tile_columns // warpgroups
    height = schedule.tile_rows
    asynchronous = schedule.chip.family == "wgmma"
    # `wgmma` may still be reading one stage when the next step begins.
    held_stages = int(asynchronous and min(schedule.stages, schedule.steps) > 1)
    assert schedule.swizzle is not None
    swizzle = mosaic.swizzle_for(schedule.chip, height, schedule.tile_inputs, jnp.bfloat16, schedule.swizzle)
    # One product takes as many inputs as one swizzled row of activations holds.
    depth = swizzle // 2

    by_warp = width // 4
    by_lane = width // 32
    weights = Registers((4, width), tiled([(4, width), (4, by_warp), (4, by_lane)], [-5], [-3, -2]), warps.interpreted)
    outputs = Registers(
        (height, width), tiled([(8, width), (8, by_warp), (2, by_lane)], [-5], [-3, -4]), warps.interpreted
    )
    x = _in_fragment_order(schedule.padded(call.x))
    rows, inputs = x.shape[1:]

    def body(x_ref: Any, *refs: Any) -> None:
        *weight_refs, out_ref = refs
        # The tiles of rows are neighbours in the grid, so that they find each other's weights in the cache.
        block, row_tile = divide(lax.axis_index("block"), schedule.row_tiles)
        block, column_tile = divide(block, schedule.column_tiles)
        item, split = divide(block, schedule.splits)
        # The warpgroup after the last is the one that copies.
        warpgroup = lax.min(lax.axis_index("warpgroup"), warpgroups - 1) if warpgroups > 1 else 0
        column = (column_tile * warpgroups + warpgroup) * width
        first_step = split * schedule.steps
        reader = pairs.Reader.open(problem, weights, weight_refs, item, lax.min(column, problem.columns - width))

        def first_groups(step: Any) -> list[jax.Array]:
            start = (first_step + step) * (schedule.tile_inputs // GROUP)
            return [start + group for group in range(0, schedule.tile_inputs // GROUP, 4)]

        def load(step: Any) -> list[pairs.Packed]:
            return [reader.load(first) for first in first_groups(step)]

        def operands(step: jax.Array, x_tiles: Sequence[Any], loaded: list[pairs.Packed]) -> Iterator[tuple[Any, Any]]:
            """Yields a step's pairs of weights in registers and activations in shared memory."""
            tiles = zip(loaded, first_groups(step), strict=True)
            values = (pair for packed, first in tiles for pair in reader.pairs(packed, first, call.weight_terms))
            for start in range(0, schedule.tile_inputs, depth):
                by_term = zip(*itertools.islice(values, depth // 8), strict=True)
                lefts = [registers.left_operand(weights, term) for term in by_term]
                yield from unpack.pairs(lefts, [tile.at[:, pl.ds(start, depth)].transpose((1, 0)) for tile in x_tiles])

        accumulators: list[Any] = []

        def step_with_wgmma(index: tuple[jax.Array], *refs: Any) -> list[pairs.Packed]:
            *x_tiles, loaded = refs
            following = load(index[0] + 1)
            for left, x_tile in operands(index[0], x_tiles, loaded):
                plgpu.wgmma(accumulators[-1], left, x_tile)
                plgpu.wgmma_wait(1)  # The next weights are unpacked beside this product.
            if not held_stages:
                plgpu.wgmma_wait(0)
            return following

        def step_with_mma(index: tuple[jax.Array], *refs: Any) -> tuple[jax.Array, list[pairs.Packed]]:
            *x_tiles, (total, loaded) = refs
            following = load(index[0] + 1)
            for left, x_tile in operands(index[0], x_tiles, loaded):
                total = warps.mma(total, left, plgpu.load(x_tile, layout=RIGHT, optimized=False))
            warps.release()
            return total, following

        def compute(pipeline: Callable[[Any], Any]) -> None:
            def accumulate(accumulator: Any) -> jax.Array:
                accumulators.append(accumulator)
                pipeline(load(0))
                return accumulator[...]

            gain = reader.gain(outputs.layout.reduce(0))
            if asynchronous:
                total = pl.run_scoped(accumulate, plgpu.ACC((width, height), jnp.float32))
            else:
                total, _ = pipeline((mosaic.filled((width, height), 0), load(0)))
            gain = plgpu.layout_cast(lax.broadcast_in_dim(gain, outputs.shape, (1,)), outputs.layout)
            result = (registers.in_column_order(outputs, total) * gain).astype(out_ref.dtype)
            mosaic.store(out_ref.at[item, split, pl.ds(row_tile * height, height), pl.ds(column, width)], result)

        def tiles_of(term: int) -> plgpu.BlockSpec:
            row = (term * problem.batch + item) * rows + row_tile * height
            shape = (height, schedule.tile_inputs)
            return mosaic.block(*shape, jnp.bfloat16, swizzle, lambda step: (row, first_step + step), held_stages)

        pipeline: Any = plgpu.emit_pipeline_warp_specialized if warpgroups > 1 else plgpu.emit_pipeline
        emit = functools.partial(
            pipeline,
            step_with_wgmma if asynchronous else step_with_mma,
            grid=(schedule.steps,),
            in_specs=[tiles_of(term) for term in range(problem.terms)],
            max_concurrent_steps=min(schedule.stages, schedule.steps),
        )
        x_refs = [x_ref] * problem.terms
        if warpgroups > 1:
            emit(compute_context=compute, num_compute_wgs=warpgroups, wg_axis="warpgroup", memory_registers=24)(*x_refs)
        else:
            compute(lambda carry: emit(init_carry=carry)(*x_refs))

    shape = (problem.batch, schedule.splits, rows, schedule.column_tiles * schedule.tile_columns)
    out = varying_as(x, shape, x.dtype if schedule.splits == 1 else jnp.float32)
    blocks = schedule.tiles * schedule.splits
    all_warpgroups = warpgroups + 1 if warpgroups > 1 else 1
    run = mosaic.kernel(body, "packed_matmul", out, call.interpret, blocks, all_warpgroups)
    sums = run(jnp.stack(unpack.split(x, problem.terms)).reshape(-1, inputs), *pairs.operands(call))
    return sums[:, 0] if schedule.splits == 1 else sums.sum(axis=1)


def _in_fragment_order(x: jax.Array) -> jax.Array:
    """Reorders the inputs for a tensor core, which takes two from each lane of a quad, where a lane holds a group."""
    return x.reshape(*x.shape[:2], -1, QUAD_INPUTS // GROUP, GROUP // 2, 2).swapaxes(3, 4).reshape(x.shape)
