"""`rms_norm`: root-mean-square normalization."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import batching
from jax.typing import ArrayLike

from jaxaccel.kernels import checks
from jaxaccel.kernels.checks import Implementation
from jaxaccel.kernels.cpu import library
from jaxaccel.kernels.pallas.hints import KernelHints, check_hints
from jaxaccel.kernels.pallas.norm import rms_norm as pallas_norm
from jaxaccel.kernels.primitive import Kernel


def rms_norm(
    x: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    implementation: Implementation | None = None,
    hints: KernelHints | None = None,
) -> jax.Array:
    """Computes `x / sqrt(mean(x ** 2) + epsilon) * weight` along the last axis (Zhang and Sennrich, 2019).

    Args:
      x: `[..., features]`, in float32, bfloat16 or float16.
      weight: `[features]`, or None for ones.
      epsilon: what is added to the mean square.
      implementation: `"cpu"`, `"pallas"`, `"xla"` or None, as for `matmul`. On a GPU or TPU the default is XLA, which
        fuses the norm with its neighbours.
      hints: the schedule of the Pallas kernel.

    Returns:
      An array with the shape and dtype of `x`. It is computed in float32.

    Raises:
      TypeError: if `x` or `weight` has another dtype.
      ValueError: if `weight` does not have one value per feature, or `epsilon` is negative.

    Examples:
      >>> rms_norm(jnp.array([2.0, -2.0]), epsilon=0.0)
      Array([ 1., -1.], dtype=float32)
    """
    checks.check_implementation("rms_norm", implementation)
    check_hints("rms_norm", hints)
    x = checks.as_floats("rms_norm", "x", x)
    weight = jnp.ones(x.shape[-1:]) if weight is None else checks.as_floats("rms_norm", "the weight", weight)
    if x.ndim == 0 or weight.shape != x.shape[-1:]:
        raise ValueError(
            f"rms_norm: the weight must have one value per feature (x: {list(x.shape)}, weight: {list(weight.shape)})"
        )
    if not epsilon >= 0:
        raise ValueError(f"rms_norm: epsilon must be 0 or more, not {epsilon}")
    return kernel(x, weight.astype(jnp.float32), epsilon=float(epsilon), implementation=implementation, hints=hints)


def _xla(x: jax.Array, weight: jax.Array, *, epsilon: float) -> jax.Array:
    wide = x.astype(jnp.float32)
    inverse = lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    return (wide * inverse * lax.broadcast_to_rank(weight, x.ndim)).astype(x.dtype)


def _native(x: jax.Array, weight: jax.Array, *, epsilon: float) -> jax.Array:
    call = library.call("jaxaccel_rms_norm", x.shape)
    return call(x.astype(jnp.float32), weight, epsilon=np.float32(epsilon)).astype(x.dtype)


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None], **params: Any) -> tuple[jax.Array, int]:
    x, weight = operands
    x_axis, weight_axis = axes
    if weight_axis is None:
        assert x_axis is not None
        return kernel(jnp.moveaxis(x, x_axis, 0), weight, **params), 0

    def normalize_then_scale(x: jax.Array, weight: jax.Array) -> jax.Array:
        unit = kernel(x.astype(jnp.float32), jnp.ones(weight.shape, jnp.float32), **params)
        return (unit * lax.broadcast_to_rank(weight, x.ndim)).astype(x.dtype)

    return jax.vmap(normalize_then_scale, in_axes=tuple(axes))(x, weight), 0


kernel = Kernel(
    "rms_norm", xla=_xla, cpu=_native, pallas=pallas_norm, prefers_pallas=False, row_axes=lambda x, weight: (x - 1, 0)
)
kernel.differentiate_through_xla()
batching.primitive_batchers[kernel.primitive] = _batch
