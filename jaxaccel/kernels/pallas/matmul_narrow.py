"""The packed matmul for a few rows on a GPU, where reading the weight is all the work.

A block takes a narrow strip of columns and all of the inputs. So there are enough blocks without any sum between them,
and the whole product is one launch. Its warps take turns along the inputs, and add their sums in shared memory.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaccel.formats.spec import GROUP
from jaxaccel.kernels.pallas import mosaic, pairs, registers, unpack
from jaxaccel.kernels.pallas.mosaic import divide
from jaxaccel.kernels.pallas.registers import Registers, tiled
from jaxaccel.kernels.pallas.results import varying_as
from jaxaccel.kernels.pallas.schedule import DEPTH, MatmulCall, NarrowSchedule

Loaded = tuple[pairs.Packed, list[list[list[jax.Array]]]]
"""A step's weights, and its activations by tile of 8 rows, by term and by quarter of a group."""


def product(call: MatmulCall) -> jax.Array:
    """Returns the call's product as `[batch, rows, columns]`, perhaps with more rows and columns."""
    schedule = call.schedule
    assert isinstance(schedule, NarrowSchedule)
    problem = schedule.problem
    warps = mosaic.Warpgroup(schedule.chip, bool(call.interpret))
    width = schedule.tile_columns
    warpgroups = schedule.warpgroups
    height = min(problem.rows, schedule.tile_rows)
    rows = schedule.row_tiles * height
    first_rows = range(0, height, 8)
    inputs = problem.groups * GROUP

    weights = Registers((DEPTH, width), tiled([(DEPTH, width), (4, width // 8)], [-4], [-3, -2]), warps.interpreted)
    activations = Registers((8, DEPTH, 8), tiled([(8, DEPTH, 8), (4, 8)], [-4], [-5, -2]), warps.interpreted)
    sums = Registers((4, 8, width), tiled([(4, 8, width), (2, width // 8)], [-5], [-3, -4]), warps.interpreted)
    spare_lanes = [plgpu.Replicated(32 // width)] if width < 32 else []
    one_row = tiled([(width,), (1,)], [plgpu.Replicated(4)], [*spare_lanes, -2])

    def body(x_ref: Any, *refs: Any) -> None:
        *weight_refs, out_ref, sums_ref, barrier = refs
        block, row_tile = divide(lax.axis_index("block"), schedule.row_tiles)
        item, column_tile = divide(block, schedule.column_tiles)
        warpgroup = lax.axis_index("warpgroup") if warpgroups > 1 else jnp.int32(0)

        def first_group(step: Any) -> jax.Array:
            return (step * warpgroups + warpgroup) * DEPTH

        reader = pairs.Reader.open(problem, weights, weight_refs, item, column_tile * width)

        def load(step: Any) -> Loaded:
            group = jnp.minimum(first_group(step) + activations.iota(1), problem.groups - 1)
            terms = [(term * problem.batch + item) * rows + row_tile * height for term in range(problem.terms)]
            x = []
            for first_row in first_rows:
                row = jnp.minimum(first_row + activations.iota(0), height - 1)
                index = row * inputs + group * GROUP + activations.iota(2)
                x.append([activations.gather(x_ref, term * inputs + index, range(0, GROUP, 8)) for term in terms])
            return reader.load(first_group(step)), x

        def multiply(step: Any, totals: list[jax.Array], loaded: Loaded) -> list[jax.Array]:
            packed, x = loaded
            values = reader.pairs(packed, first_group(step), call.weight_terms)
            totals = list(totals)
            for quarter in range(4):
                by_term = list(zip(*itertools.islice(values, 4), strict=True))
                for tile, terms in enumerate(x):
                    for left, right in unpack.pairs(by_term, [term[quarter] for term in terms]):
                        totals[tile] = registers.warp_products(sums, totals[tile], weights, left, activations, right)
            return totals

        def step(number: jax.Array, carry: tuple[list[jax.Array], Loaded]) -> tuple[list[jax.Array], Loaded]:
            following = load(number + 1)
            return multiply(number, *carry), following

        last = schedule.steps - 1
        carry = [sums.full(0, jnp.float32) for _ in first_rows], load(0)
        for later in range(1, min(schedule.stages, schedule.steps)):
            reader.prefetch(first_group(later))
        gain = reader.gain(one_row)
        totals, (packed, x) = lax.fori_loop(0, last, step, carry) if last else carry
        if inputs % schedule.tile_inputs:
            inside = first_group(last) + activations.iota(1) < problem.groups
            x = jax.tree.map(lambda part: jnp.where(inside, part, jnp.zeros((), part.dtype)), x)
        for first_row, total in zip(first_rows, multiply(last, totals, (packed, x)), strict=True):
            sums_ref[warpgroup, :, pl.ds(first_row, 8), :width] = total
        for block_barrier in barrier:
            plgpu.barrier_arrive(block_barrier)
            plgpu.barrier_wait(block_barrier)

        @pl.loop(0, divide(height - warpgroup + warpgroups - 1, warpgroups)[0])
        def add_up(iteration: jax.Array) -> None:
            row = iteration * warpgroups + warpgroup
            partial_sums = (sums_ref.at[other, warp, row, :width] for other in range(warpgroups) for warp in range(4))
            total = sum(plgpu.load(part, layout=one_row, optimized=False) for part in partial_sums)
            columns = pl.ds(column_tile * width, width)
            mosaic.store(out_ref.at[item, row_tile * height + row, columns], (total * gain).astype(out_ref.dtype))

    x = jnp.pad(call.x, ((0, 0), (0, rows - problem.rows), (0, inputs - problem.inputs)))
    out = varying_as(x, (problem.batch, rows, problem.columns), x.dtype)
    scratch = [
        plgpu.SMEM((warpgroups, 4, schedule.tile_rows, schedule.row_pitch), jnp.float32),
        [plgpu.Barrier(num_arrivals=warpgroups)] if warpgroups > 1 else [],
    ]
    run = mosaic.kernel(body, "packed_matmul", out, call.interpret, schedule.tiles, warpgroups, scratch)
    return run(jnp.stack(unpack.split(x, problem.terms)).reshape(-1), *pairs.operands(call))
