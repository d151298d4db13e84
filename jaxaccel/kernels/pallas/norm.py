"""`rms_norm` in Pallas. It runs only on request, because XLA fuses a norm with its neighbours."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.kernels.pallas.chips import MIB, Chip, UnsupportedKernel
from jaxaccel.kernels.pallas.hints import KernelHints
from jaxaccel.kernels.pallas.limits import require, require_memory
from jaxaccel.kernels.pallas.results import varying_as
from jaxaccel.kernels.pallas.schedule import THREADS

MAX_FEATURES = 16384
"""The limit on the width of a row, which a GPU block keeps in registers."""


def rms_norm(
    x: jax.Array, weight: jax.Array, *, epsilon: float, chip: Chip, hints: KernelHints | None, interpret: Any
) -> jax.Array:
    """Runs the kernel for this chip, and raises `UnsupportedKernel` if there is none or the rows are too wide."""
    features = x.shape[-1]
    if x.size == 0:
        return x
    if chip.family == "triton":
        raise UnsupportedKernel("the GPU kernel needs jax 0.11.2 or later, and its chip at hand")
    if features > MAX_FEATURES or x.size >= 1 << 31:
        raise UnsupportedKernel(f"the kernel takes up to {MAX_FEATURES} features, and arrays of under 2**31 elements")

    def inverse(squares: jax.Array) -> jax.Array:
        return lax.rsqrt(squares / features + epsilon)

    run = _on_tpu if chip.family == "tpu" else _on_gpu
    return run(x.reshape(-1, features), weight, inverse, chip, hints or KernelHints(), interpret).reshape(x.shape)


def _on_tpu(
    x: jax.Array, weight: jax.Array, inverse: Callable[..., Any], chip: Chip, hints: KernelHints, interpret: Any
) -> jax.Array:
    from jax.experimental import pallas as pl

    from jaxaccel.kernels.pallas import tpu

    loadable = x.astype(jnp.float32) if x.dtype == jnp.float16 else x
    rows, features = x.shape
    height = hints.tile_rows or 16 * min(ceil_div(rows, 16), ceil_div(MIB, 64 * max(features, 128)))
    memory = 16 * height * max(features, 128)
    require(chip.name, "tile_rows", height, multiple=16)
    require_memory(chip.name, {"tile_rows": height}, memory, chip.memory)

    def kernel(x_ref: Any, weight_ref: Any, out_ref: Any) -> None:
        wide = x_ref[...].astype(jnp.float32)
        out_ref[...] = (wide * inverse((wide * wide).sum(1, keepdims=True)) * weight_ref[...]).astype(out_ref.dtype)

    tile = pl.BlockSpec((height, features), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        out_shape=varying_as(x, x.shape, loadable.dtype),
        grid=(ceil_div(rows, height),),
        in_specs=[tile, pl.BlockSpec((1, features), lambda i: (0, 0))],
        out_specs=tile,
        compiler_params=tpu.compiler_params(chip, memory, parallel=1),
        interpret=interpret,
        name="rms_norm",
    )(loadable, weight[None]).astype(x.dtype)


def _on_gpu(
    x: jax.Array, weight: jax.Array, inverse: Callable[..., Any], chip: Chip, hints: KernelHints, interpret: Any
) -> jax.Array:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxaccel.kernels.pallas import mosaic

    rows, features = x.shape
    length = (hints.load_width or 16) // x.dtype.itemsize
    padding = -features % (THREADS * length)
    layout = plgpu.Layout.WG_STRIDED((features + padding,), vec_size=length)

    def body(x_ref: Any, weight_ref: Any, out_ref: Any) -> None:
        row = lax.axis_index("block")
        wide = plgpu.load(x_ref.at[row], layout=layout, optimized=False).astype(jnp.float32)
        gain = plgpu.load(weight_ref, layout=layout, optimized=False)
        out_ref[row] = (wide * inverse((wide * wide).sum()) * gain).astype(x.dtype)

    out = varying_as(x, (rows, features + padding), x.dtype)
    run = mosaic.kernel(body, "rms_norm", out, interpret, rows, reduces_across_warps=True)
    return run(jnp.pad(x, ((0, 0), (0, padding))), jnp.pad(weight, (0, padding)))[:, :features]
