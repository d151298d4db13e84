"""An untuned Pallas matmul that reads the packed layout as it is stored, to show that accelerators can."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxaccel.formats import layout
from jaxaccel.formats.spec import PANEL, Scales

# 512 inputs have 16 rows of scales, which is one TPU tile of 16-bit values.
TILE = 512


def trial_matmul(x, qw, **options):
    spec = qw.spec
    (rows, inputs), panels = x.shape, qw.codes.shape[0]

    def kernel(x_ref, codes_ref, scales_ref, out_ref):
        def add_tile(tile, total):
            def span(size):
                return pl.ds(pl.multiple_of(tile * size, size), size)

            whole = spec.scales is Scales.COLUMN
            scales = scales_ref[...] if whole else scales_ref[span(spec.scale_rows(TILE)), :]
            w = layout.unpack(spec, codes_ref[span(spec.code_rows(TILE)), :], scales)
            return total + jnp.dot(x_ref[:, span(TILE)], w, preferred_element_type=jnp.float32)

        out_ref[...] = jax.lax.fori_loop(0, inputs // TILE, add_tile, jnp.zeros((rows, PANEL), jnp.float32))

    def panel_of(leaf):
        return pl.BlockSpec((None, *leaf.shape[1:]), lambda panel: (panel, 0, 0))

    out = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((rows, panels * PANEL), jnp.float32),
        grid=(panels,),
        in_specs=[pl.BlockSpec(x.shape, lambda panel: (0, 0)), panel_of(qw.codes), panel_of(qw.scales)],
        out_specs=pl.BlockSpec((rows, PANEL), lambda panel: (0, panel)),
        **options,
    )(x, qw.codes, qw.scales)
    return out * layout.power_of_two(qw.exponent)
