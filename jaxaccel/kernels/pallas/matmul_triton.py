"""The packed matmul in Triton, for the versions of JAX whose Mosaic GPU cannot run it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from jaxaccel.formats.spec import GROUP, PANEL
from jaxaccel.kernels.pallas import planes, unpack
from jaxaccel.kernels.pallas.chips import UnsupportedKernel
from jaxaccel.kernels.pallas.results import varying_as
from jaxaccel.kernels.pallas.schedule import DEPTH, SPAN, MatmulCall


def product(call: MatmulCall) -> jax.Array:
    """Returns the call's product as `[batch, rows, columns]`, perhaps with more rows and columns."""
    schedule = call.schedule
    spec = schedule.problem.spec
    groups, layers, weight = _by_group(call)
    x = planes.in_plane_order(schedule, _with_overlap(call.x, groups * GROUP))
    terms, batch, rows, _ = x.shape
    width = schedule.tile_columns
    height = schedule.tile_rows
    splits = schedule.splits
    panels = call.codes.shape[1]
    per_span = SPAN // schedule.tile_inputs
    tiles_per_panel = PANEL // width
    words = spec.bits // per_span
    if max(batch * splits, schedule.column_tiles) > 65535:
        raise UnsupportedKernel("the grid would be too large for the Triton kernel")

    def kernel(layers_ref: Any, x_ref: Any, codes_ref: Any, *refs: Any) -> None:
        *scales_refs, out_ref = refs
        tile_rows = pl.ds(pl.program_id(0) * height, height)
        column_tile = pl.program_id(1)
        item = pl.program_id(2) // splits
        split = pl.program_id(2) % splits
        first_group = (layers_ref[item] * panels + column_tile // tiles_per_panel) * groups
        column = column_tile % tiles_per_panel * width

        def step(k: jax.Array, total: jax.Array) -> jax.Array:
            k += split * schedule.steps
            span = pl.ds(first_group + jnp.minimum(k // per_span * DEPTH, groups - DEPTH), DEPTH)
            factors: unpack.Factors = ()
            for scales_ref in scales_refs:
                scales = scales_ref[span, pl.ds(column, width)].astype(jnp.int32)
                group = lax.broadcasted_iota(jnp.int32, scales.shape, 0)
                factors = unpack.factors(spec, scales, group, 0, unpack.native_half)
            loaded = (codes_ref[span, pl.ds((k % per_span * words + w) * PANEL + column, width)] for w in range(words))
            for number, plane in enumerate(plane for word in loaded for plane in unpack.planes(spec, word, factors)):
                inputs = pl.ds(pl.multiple_of(k * schedule.tile_inputs + number * DEPTH, DEPTH), DEPTH)
                xs = [x_ref[term, item, tile_rows, inputs] for term in range(terms)]
                for x, weights in unpack.pairs(xs, unpack.split(plane, call.weight_terms)):
                    total += lax.dot(x, weights, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)
            return total

        total = lax.fori_loop(jnp.int32(0), jnp.int32(schedule.steps), step, jnp.zeros((height, width), jnp.float32))
        out_ref[item, split, tile_rows, pl.ds(column_tile * width, width)] = total

    sums = pl.pallas_call(
        kernel,
        out_shape=varying_as(call.x, (batch, splits, rows, panels * PANEL), jnp.float32),
        grid=(schedule.row_tiles, schedule.column_tiles, batch * splits),
        compiler_params=None if call.interpret else pltriton.CompilerParams(num_warps=4, num_stages=schedule.stages),
        interpret=call.interpret,
        name="packed_matmul",
    )(layers, x, *weight)
    return planes.scaled(call, sums.sum(axis=1))


def _by_group(call: MatmulCall) -> tuple[int, jax.Array, list[jax.Array]]:
    """Returns the groups in a panel, each item's layer, and the codes and any scales with one row for each group.

    The kernel reads 16 groups at a time, from a multiple of 8. A weight of another size needs a padded, packed copy.
    """
    groups = call.schedule.problem.groups
    layers = planes.layers_inside(call)
    leaves = [leaf.reshape(*leaf.shape[:2], groups, -1) for leaf in (call.codes, *planes.group_scales(call))]
    missing = max(DEPTH - groups, -groups % 8)
    if missing and layers.size < len(call.codes):
        leaves = [leaf[layers] for leaf in leaves]
        layers = jnp.arange(layers.size, dtype=jnp.int32)
    leaves = [jnp.pad(leaf, ((0, 0), (0, 0), (0, missing), (0, 0))) for leaf in leaves]
    return groups + missing, layers, [leaf.reshape(-1, leaf.shape[-1]) for leaf in leaves]


def _with_overlap(x: jax.Array, stored: int) -> jax.Array:
    """Returns `x` with zeros where the last span, which ends with the weight, meets some inputs a second time."""
    whole = stored - stored % SPAN
    zeros = jnp.zeros_like(x, shape=(*x.shape[:2], -stored % SPAN))
    return jnp.concatenate([x[..., :whole], zeros, x[..., whole:]], axis=2)
