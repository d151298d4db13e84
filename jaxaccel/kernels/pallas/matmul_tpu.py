"""The packed matmul on a TPU. The grid's last axis walks along the inputs, and sums into the output block."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaccel.formats.spec import GROUP, PANEL
from jaxaccel.kernels.pallas import planes, tpu, unpack
from jaxaccel.kernels.pallas.results import varying_as
from jaxaccel.kernels.pallas.schedule import DEPTH, SPAN, MatmulCall


def product(call: MatmulCall) -> jax.Array:
    """Returns the call's product as `[batch, rows, columns]`, perhaps with more rows and columns."""
    schedule = call.schedule
    spec = schedule.problem.spec
    x = planes.in_plane_order(schedule, call.x)
    terms, batch, rows, _ = x.shape
    panels = schedule.tile_columns // PANEL
    spans = schedule.tile_inputs // SPAN
    groups = call.codes.shape[2] // spec.bits

    def kernel(_: Any, x_ref: Any, codes_ref: Any, *refs: Any) -> None:
        *scales_refs, out_ref = refs
        step = pl.program_id(3)

        @pl.when(step == 0)
        def start() -> None:
            out_ref[...] = jnp.zeros(out_ref.shape, jnp.float32)

        def weight(panel: jax.Array, span: int) -> jax.Array:
            factors: unpack.Factors = ()
            for scales_ref in scales_refs:
                group = lax.broadcasted_iota(jnp.int32, (DEPTH, PANEL), 0)
                scales = scales_ref[panel, pl.ds(span * DEPTH, DEPTH), :].astype(jnp.int32)
                if groups % (spans * DEPTH):  # What lies past the weight's end may be NaN.
                    scales = jnp.where((step * spans + span) * DEPTH + group < groups, scales, 0)
                factors = unpack.factors(spec, scales, group, 0)
            first = span * DEPTH * spec.bits
            words = (codes_ref[panel, pl.ds(first + word, DEPTH, stride=spec.bits), :] for word in range(spec.bits))
            return jnp.concatenate([plane for word in words for plane in unpack.planes(spec, word, factors)])

        @pl.loop(0, panels)
        def each_panel(panel: jax.Array) -> None:
            columns = pl.ds(pl.multiple_of(panel * PANEL, PANEL), PANEL)
            total = out_ref[:, columns]
            for span in range(spans):
                xs = [x_ref[term, :, pl.ds(span * SPAN, SPAN)] for term in range(terms)]
                total += tpu.dot(xs, unpack.split(weight(panel, span), call.weight_terms))
            out_ref[:, columns] = total

    buffers = pl.Buffered(schedule.stages)

    def weight_block(per_group: int) -> pl.BlockSpec:
        shape = (None, panels, schedule.tile_inputs // GROUP * per_group, PANEL)
        return pl.BlockSpec(shape, lambda b, i, j, k, layers: (layers[b], j, k, 0), pipeline_mode=buffers)

    x_block = (terms, None, schedule.tile_rows, schedule.tile_inputs)
    scales = planes.group_scales(call)
    out = pl.pallas_call(
        kernel,
        out_shape=varying_as(call.x, (batch, rows, schedule.column_tiles * schedule.tile_columns), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(batch, schedule.row_tiles, schedule.column_tiles, schedule.steps),
            in_specs=[
                pl.BlockSpec(x_block, lambda b, i, j, k, _: (0, b, i, k), pipeline_mode=buffers),
                weight_block(spec.bits),
                *(weight_block(1) for _ in scales),
            ],
            out_specs=pl.BlockSpec((None, schedule.tile_rows, schedule.tile_columns), lambda b, i, j, k, _: (b, i, j)),
        ),
        compiler_params=tpu.compiler_params(schedule.chip, schedule.shared_bytes, parallel=3, sequential=1),
        interpret=call.interpret,
        name="packed_matmul",
    )(planes.layers_inside(call), x, call.codes, *scales)
    return planes.scaled(call, out)
