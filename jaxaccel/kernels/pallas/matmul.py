"""The packed matmul on accelerators: what happens before and after the kernel of any family."""

import dataclasses
import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats import layout
from jaxaccel.formats.spec import FORMATS, GROUP, PANEL, Scales
from jaxaccel.kernels.pallas import schedule as schedules
from jaxaccel.kernels.pallas import unpack
from jaxaccel.kernels.pallas.chips import Chip, Unserved
from jaxaccel.kernels.pallas.hints import KernelHints
from jaxaccel.kernels.pallas.schedule import DEPTH, SPAN, Problem, Schedule

_MODULES = {"tpu": "matmul_tpu", "wgmma": "matmul_mosaic", "mma": "matmul_mosaic", "triton": "matmul_triton"}


@dataclasses.dataclass(frozen=True)
class Call:
    """The operands of a family's `product`, which gives `float32[batch, padded rows, padded columns]`.

    Attributes:
      x: `bfloat16[terms, batch, padded rows, padded inputs]`, in the order of the planes.
      codes, scales: with one stack axis. `scales` is None where they are applied afterwards.
      layers: `int32[batch]`, all within the stack.
      weight_terms: how many bfloat16 values stand for one weight.
    """

    schedule: Schedule
    x: jax.Array
    codes: jax.Array
    scales: jax.Array | None
    layers: jax.Array
    weight_terms: int
    interpret: Any


def problem_of(x: Any, layer: Any, format: str, mode: str, width: int) -> Problem:
    terms = unpack.terms_of(x.dtype) if mode == "float" else 1
    return Problem(FORMATS[format], math.prod(x.shape[layer.ndim : -1]), x.shape[-1], width, terms, layer.size)


def matmul(
    x: jax.Array,
    codes: jax.Array,
    scales: jax.Array,
    exponent: jax.Array,
    layer: jax.Array,
    *,
    format: str,
    mode: str,
    width: int,
    chip: Chip,
    hints: KernelHints | None,
    interpret: Any,
) -> jax.Array:
    shape, depth = (*x.shape[:-1], width), exponent.size
    if x.size == 0 or codes.size == 0:
        return jnp.zeros_like(x, shape=shape)
    if mode == "transposed":
        raise Unserved("there is no kernel for a weight that is used transposed, as in a gradient")
    if format not in schedules.SERVED:
        raise Unserved(f"there is no kernel for the format {format}")
    problem = problem_of(x, layer, format, mode, width)
    schedule = schedules.choose(chip, problem, hints)
    if chip.family != "tpu" and max(codes.size, 3 * x.size, math.prod(shape)) >= 1 << 31:
        raise Unserved("the GPU kernel cannot index an array of 2**31 elements")

    codes, scales = (leaf.reshape(depth, *leaf.shape[-3:]) for leaf in (codes, scales))
    codes, scales = map(layout.widened, (codes, scales))
    layers = jnp.clip(layer.reshape(-1), 0, depth - 1)
    gain = jnp.where(layers == layer.reshape(-1), layout.power_of_two(exponent.reshape(depth)[layers]), jnp.nan)
    by_column = problem.spec.scales is Scales.COLUMN
    rows = x.reshape(problem.batch, problem.rows, problem.inputs)
    call = Call(schedule, rows, codes, None if by_column else scales, layers, 1, interpret)
    call = _in_plane_order(call if chip.family == "tpu" else _aligned(call))
    if mode == "float" and not by_column:
        call = dataclasses.replace(call, weight_terms=min(problem.terms + 1, 3))

    out = importlib.import_module(f"{__package__}.{_MODULES[chip.family]}").product(call)[:, : problem.rows, :width]
    if by_column:
        halves = scales[layers].astype(jnp.int32)
        column = lax.bitcast_convert_type(halves[:, :, 0] | (halves[:, :, 1] << 16), jnp.float32)
        out *= column.reshape(problem.batch, 1, -1)[..., :width]
    return (out * gain[:, None, None]).reshape(shape).astype(x.dtype)


def _aligned(call: Call) -> Call:
    """A GPU copies whole tiles of 8 groups, 16 at a time. A weight of another size needs a padded, packed copy."""
    bits, codes, scales, layers = call.schedule.problem.spec.bits, call.codes, call.scales, call.layers
    groups = codes.shape[2] // bits
    missing = max(DEPTH - groups, -groups % 8)
    if not missing:
        return call
    used = layers if layers.size < len(codes) else slice(None)

    def padded(leaf: jax.Array, rows: int) -> jax.Array:
        return jnp.pad(leaf[used], ((0, 0), (0, 0), (0, rows), (0, 0)))

    return dataclasses.replace(
        call,
        codes=padded(codes, missing * bits),
        scales=None if scales is None else padded(scales, missing),
        layers=jnp.arange(layers.size, dtype=jnp.int32) if used is layers else layers,
    )


def _in_plane_order(call: Call) -> Call:
    schedule, x = call.schedule, call.x
    problem, (batch, rows, inputs) = schedule.problem, x.shape
    stored = call.codes.shape[2] // problem.spec.bits * GROUP
    if schedule.chip.family != "tpu" and stored % SPAN:
        # The last span of a GPU kernel ends with the weight, so it meets some inputs a second time.
        whole = stored - stored % SPAN
        x = jnp.concatenate([x[..., :whole], jnp.zeros_like(x, shape=(batch, rows, -stored % SPAN)), x[..., whole:]], 2)
    rows, inputs = schedule.row_tiles * schedule.tile_rows, schedule.splits * schedule.steps * schedule.tile_inputs
    x = jnp.pad(x, ((0, 0), (0, rows - x.shape[1]), (0, inputs - x.shape[2])))
    x = x.reshape(batch, rows, -1, DEPTH, GROUP).swapaxes(3, 4).reshape(batch, rows, inputs)
    return dataclasses.replace(call, x=jnp.stack(unpack.split(x, problem.terms)))


def by_group(call: Call) -> tuple[int, list[jax.Array]]:
    """For a GPU: the groups in a panel, and the codes and any scales with one row for each group of the stack."""
    bits = call.schedule.problem.spec.bits
    scales = [] if call.scales is None else [call.scales.reshape(-1, PANEL)]
    return call.codes.shape[2] // bits, [call.codes.reshape(-1, bits * PANEL), *scales]
