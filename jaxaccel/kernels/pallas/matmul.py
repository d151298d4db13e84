"""The packed matmul on accelerators: which calls a kernel serves, and which kernel."""

import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxaccel.formats import layout
from jaxaccel.formats.spec import FORMATS, PANEL, Scales
from jaxaccel.kernels.pallas import planner, unpack
from jaxaccel.kernels.pallas.chips import Chip, UnsupportedKernel
from jaxaccel.kernels.pallas.hints import KernelHints, as_dict
from jaxaccel.kernels.pallas.schedule import SERVED, MatmulCall, Problem


def problem_of(x: Any, layer: Any, format: str, mode: str, width: int) -> Problem:
    """Returns the sizes of a product from the types of its activations and of its layer index."""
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
    """Runs the kernel that suits this chip and these shapes, and raises `UnsupportedKernel` if there is none."""
    shape = (*x.shape[:-1], width)
    if x.size == 0 or codes.size == 0:
        return jnp.zeros_like(x, shape=shape)
    if mode == "transposed":
        raise UnsupportedKernel("there is no kernel for a weight that is used transposed, as in a gradient")
    if format not in SERVED:
        raise UnsupportedKernel(f"there is no kernel for the format {format}")
    problem = problem_of(x, layer, format, mode, width)
    schedule = planner.choose(chip, problem, as_dict(hints))
    if chip.family != "tpu" and max(codes.size // codes.shape[-1] * PANEL, schedule.largest_array) >= 1 << 31:
        raise UnsupportedKernel("the GPU kernel cannot index an array of 2**31 elements")

    # A code is exact in bfloat16, but not once it is multiplied by its group's scale.
    splits_weights = mode == "float" and problem.spec.scales is not Scales.COLUMN
    call = MatmulCall(
        schedule,
        x=x.reshape(problem.batch, problem.rows, problem.inputs),
        codes=layout.widened(codes.reshape(exponent.size, *codes.shape[-3:])),
        scales=layout.widened(scales.reshape(exponent.size, *scales.shape[-3:])),
        exponent=exponent.reshape(-1),
        layers=layer.reshape(-1),
        weight_terms=min(problem.terms + 1, 3) if splits_weights else 1,
        interpret=interpret,
    )
    # Each kernel imports its own back end of Pallas, which not every version of JAX has.
    out = importlib.import_module(f"{__package__}.matmul_{schedule.kernel}").product(call)
    return out[:, : problem.rows, :width].reshape(shape).astype(x.dtype)
