"""The best packing of one matrix for the rows that it multiplies.

For the rows `x` of the float model and `p` of the model as it is packed so far, the packed matrix `q` should make
`p @ q` close to `x @ w`. So `w` first moves towards the least-squares solution, which makes up for the errors of earlier
layers, and is then rounded with feedback. Rows that took no part in either choose the damping, the length of that move,
and whether the result is kept.
"""

import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.calibration.gptq import round_with_feedback
from jaxaccel.calibration.hessian import Hessian, limited_threads
from jaxaccel.calibration.statistics import Moments
from jaxaccel.formats import hadamard
from jaxaccel.formats.array import QuantizedArray, Split
from jaxaccel.formats.convert import dequantize, quantize_as
from jaxaccel.formats.spec import FORMATS, GROUP

_LEAST_GAIN = 0.02
"""The share of plain rounding's squared error that another packing must save."""


def round_plainly(w: jax.Array, format: str, name: str, rotated: bool = False) -> QuantizedArray:
    """Returns `float32[inputs, outputs]` packed without a look at any data. `name` is for errors."""
    packed, _ = quantize_as(_rotate(w) if rotated else w, format, Split(w.shape, (0,)), name)
    return dataclasses.replace(packed, rotated=rotated)


def solve(
    w: jax.Array, plain: QuantizedArray, fit: Moments, check: Moments, *, may_rotate: bool, has_other_uses: bool
) -> QuantizedArray:
    """Returns the packing with the least error on the rows of `check`, which may be `plain`.

    Args:
      w: `float32[inputs, outputs]`.
      plain: `w` from `round_plainly`, in the format that is wanted.
      fit: the moments to round against.
      check: those of other rows.
      may_rotate: whether the result may be rotated though `plain` is not. Otherwise it is as `plain` is.
      has_other_uses: whether the matrix is also looked up or multiplied from its other side. The error of its own
        values then counts as much as that of the product.
    """
    fit, check = (_normalized(moments, has_other_uses) for moments in (fit, check))
    if not all(np.isfinite(x).all() for x in (*fit, *check)):  # The rows are all zero, or too large to square.
        return plain
    best = plain
    own_loss, loss = _losses(plain, w, check)
    least_loss = loss - _LEAST_GAIN * own_loss
    for rotated in (True, False) if may_rotate and len(w) >= hadamard.BLOCK else (plain.rotated,):
        if best is not plain and not _has_flat_groups(w):
            break
        with limited_threads(len(w)):
            packed = _calibrated(w, plain.format, fit, check, rotated)
        if packed is not None and (loss := _losses(packed, w, check)[1]) < least_loss:
            best = packed
            least_loss = loss
    return best


def _calibrated(w: jax.Array, format: str, fit: Moments, check: Moments, rotated: bool) -> QuantizedArray | None:
    """Returns None if rounding in its sums left the Hessian without a Cholesky factor."""
    try:
        hessian = Hessian(*(np.asarray(x.hessian) for x in (fit, check)), FORMATS[format].padded_inputs(len(w)), rotated)
    except np.linalg.LinAlgError:
        return None
    if np.asarray(fit.drift).any():
        w = _moved(w, hessian.solve(np.asarray(jnp.dot(fit.drift, w, precision="highest"))), check)
    packed = round_with_feedback(_rotate(w) if rotated else w, hessian.feedback(), format)
    return dataclasses.replace(packed, rotated=rotated)


@jax.jit
def _rotate(w: jax.Array) -> jax.Array:
    return hadamard.rotate(w, axis=0)


@jax.jit
def _normalized(moments: Moments, has_other_uses: bool) -> Moments:
    """Returns moments whose inputs have a mean square of 1. Other uses count as rows of white noise of that size."""
    size = jnp.diag(moments.hessian).mean()
    identity = jnp.eye(len(moments.hessian), dtype=jnp.float32)
    return Moments(moments.hessian / size + jnp.where(has_other_uses, identity, 0), moments.drift / size)


@jax.jit
def _moved(w: jax.Array, move: jax.Array, check: Moments) -> jax.Array:
    """Returns `w` plus as much of `move` as does best on `check`."""
    unit = jnp.abs(w).max()
    direction = move / unit
    slope = jnp.vdot(direction, jnp.dot(check.drift, w / unit, precision="highest"), precision="highest")
    curvature = jnp.vdot(direction, jnp.dot(check.hessian, direction, precision="highest"), precision="highest")
    length = jnp.minimum(slope / curvature, 1) * float(os.environ.get("ALPHA", 1))
    return jnp.where(length > 0, w + length * move, w)


@jax.jit
def _losses(packed: QuantizedArray, w: jax.Array, check: Moments) -> tuple[jax.Array, jax.Array]:
    """Returns `|p @ (q - w)|²`, and `|p @ q - x @ w|²` less a constant, both in units of the largest weight."""
    unit = jnp.abs(w).max()
    error = (dequantize(packed) - w) / unit
    own = jnp.vdot(error, jnp.dot(check.hessian, error, precision="highest"), precision="highest")
    return own, own - 2 * jnp.vdot(error, jnp.dot(check.drift, w / unit, precision="highest"), precision="highest")


@jax.jit
def _has_flat_groups(w: jax.Array) -> jax.Array:
    """Whether rotating raises the groups' peaks, and so coarsens their steps, as it does for uniform weights."""
    whole = w[: len(w) // GROUP * GROUP] / jnp.abs(w).max()
    before, after = (jnp.square(x).reshape(-1, GROUP, w.shape[1]).max(axis=1).sum() for x in (whole, hadamard.rotate(whole, 0)))
    return before < 0.9 * after


def squares(packed: QuantizedArray, w: jax.Array) -> tuple[float, float]:
    """Returns the sums of the squares of a packed matrix's errors, and of its float values."""
    unit, lost, whole = map(float, _scaled_squares(packed, w))
    return lost * unit**2, whole * unit**2


@jax.jit
def _scaled_squares(packed: QuantizedArray, w: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    unit = jnp.maximum(jnp.abs(w).max(), jnp.finfo(w.dtype).tiny)
    return unit, jnp.square((dequantize(packed) - w) / unit).sum(), jnp.square(w / unit).sum()
