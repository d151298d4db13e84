"""What the TPU and Triton matmuls share: activations in the order of the planes, and the scales that come last."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats import layout
from jaxaccel.formats.spec import GROUP, Scales
from jaxaccel.kernels.pallas import unpack
from jaxaccel.kernels.pallas.schedule import DEPTH, MatmulCall, Schedule


def in_plane_order(schedule: Schedule, x: jax.Array) -> jax.Array:
    """Returns the activations in the order of the planes, as `bfloat16[terms, batch, padded rows, padded inputs]`."""
    x = schedule.padded(x)
    x = x.reshape(*x.shape[:2], -1, DEPTH, GROUP).swapaxes(3, 4).reshape(x.shape)
    return jnp.stack(unpack.split(x, schedule.problem.terms))


def group_scales(call: MatmulCall) -> list[jax.Array]:
    """Returns the scales if the kernel applies them, and else nothing."""
    return [] if call.schedule.problem.spec.scales is Scales.COLUMN else [call.scales]


def layers_inside(call: MatmulCall) -> jax.Array:
    """Returns the call's layer indices, clipped to the stack."""
    return jnp.clip(call.layers, 0, len(call.codes) - 1)


def scaled(call: MatmulCall, out: jax.Array) -> jax.Array:
    """Applies any scales per column, and each layer's exponent."""
    problem = call.schedule.problem
    layers = layers_inside(call)
    out = out[..., : problem.columns]
    if problem.spec.scales is Scales.COLUMN:
        halves = call.scales[layers].astype(jnp.int32)
        column = lax.bitcast_convert_type(halves[:, :, 0] | (halves[:, :, 1] << 16), jnp.float32)
        out *= column.reshape(problem.batch, 1, -1)
    gain = jnp.where(layers == call.layers, layout.power_of_two(call.exponent[layers]), jnp.nan)
    return out * gain[:, None, None]
