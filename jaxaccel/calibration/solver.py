"""The best packing of one matrix for the rows that it multiplies.

For the rows `x` of the float model and `p` of the model as it is packed so far, the packed matrix `q` should make
`p @ q` close to `x @ w`. So `w` first gets a correction towards the least-squares solution, which compensates for the
errors of earlier layers, and is then rounded with GPTQ. Validation rows, which take no part in either, choose the
dampings, the step size of the correction, and whether the result is kept.
"""

import contextlib
import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.calibration.gptq import round_with_feedback
from jaxaccel.calibration.hessian import Hessian, limited_threads
from jaxaccel.calibration.statistics import Moments
from jaxaccel.formats import hadamard
from jaxaccel.formats.array import QuantizedArray, Split
from jaxaccel.formats.convert import dequantize, quantize_as
from jaxaccel.formats.spec import GROUP

_DAMPINGS = (4.0, 1.0, 0.25, 0.06, 0.015, 0.004)
"""The dampings of the Hessian are tried in this order, for as long as each does better."""
_SAMPLED_COLUMNS = 64
"""The number of columns on which dampings are compared."""
_SHRINKAGE = 0.6
"""The step size that is best for one product is scaled by this, since later layers compensate for the same errors.

With few rows it is not scaled. Earlier layers were then fitted to the validation rows too, which shrinks it already.
"""
_MIN_GAIN = 0.02
"""The share of plain rounding's squared error that another packing must save, beyond chance."""
_AMPLE_ROWS = 8
"""With fewer rows than this for each input, the validation rows are too valuable to leave out of the final fit."""

_dot = functools.partial(jnp.dot, precision="highest")


class _Recipe(NamedTuple):
    """The hyperparameters for packing one matrix. `step_size` is the share of the correction that is applied."""

    rotated: bool
    feedback_damping: float
    correction_damping: float
    step_size: float


def round_plainly(w: jax.Array, format: str, name: str, rotated: bool = False) -> QuantizedArray:
    """Packs `float32[inputs, outputs]` by rounding to nearest, with no data. `name` is for error messages."""
    packed, _ = quantize_as(_rotate(w) if rotated else w, format, Split(w.shape, (0,)), name)
    return dataclasses.replace(packed, rotated=rotated)


def solve(
    w: jax.Array, plain: QuantizedArray, fit: Moments, validation: Moments, *, may_rotate: bool, has_other_uses: bool
) -> QuantizedArray:
    """Packs a matrix with the recipe that has the least error on the validation rows.

    Args:
      w: the matrix, as `float32[inputs, outputs]`.
      plain: `w` from `round_plainly`, in the format that is wanted.
      fit: the moments to round against.
      validation: the moments of other rows.
      may_rotate: whether the result may be rotated though `plain` is not. Otherwise it is rotated only if `plain` is.
      has_other_uses: whether the matrix is also looked up or multiplied transposed. The error of its own values then
        counts as much as that of the product.

    Returns:
      The packed matrix, which is `plain` itself if no recipe is clearly better.
    """
    peak = np.abs(np.asarray(w)).max()
    both = Moments(fit.hessian + validation.hessian, fit.cross + validation.cross, fit.rows + validation.rows)
    is_dead = np.diag(both.hessian) == 0
    fit = _normalized(fit, peak, has_other_uses, is_dead)
    validation = _normalized(validation, peak, has_other_uses, is_dead)
    both = _normalized(both, peak, has_other_uses, is_dead)
    if not all(np.isfinite(x).all() for x in (*fit, *validation, *both)):  # All is zero, or too large to square.
        return plain

    has_ample_rows = fit.rows >= _AMPLE_ROWS * len(w)
    best = plain
    best_recipe = None
    rounding_loss, loss = _losses(plain, w, validation)
    # By chance alone, two packings' losses differ by about 2 / sqrt(values of the product), relative to either.
    best_loss = loss - rounding_loss * min(_MIN_GAIN + 6 / (validation.rows * w.shape[1]) ** 0.5, 0.6)
    with limited_threads(len(w)), contextlib.suppress(np.linalg.LinAlgError):
        for rotated in (True, False) if may_rotate and len(w) >= hadamard.BLOCK else (plain.rotated,):
            if best_recipe and not _has_flat_groups(w):
                break
            hessian = Hessian(fit.hessian, plain.spec.padded_inputs(len(w)), rotated)
            recipe = _choose_recipe(hessian, fit, validation, rotated)
            if has_ample_rows:
                recipe = recipe._replace(step_size=_SHRINKAGE * recipe.step_size)
            packed = _pack_by(recipe, hessian, w, fit.cross * peak, plain.format)
            _, loss = _losses(packed, w, validation)
            if loss < best_loss:
                best = packed
                best_recipe = recipe
                best_loss = loss
        if best_recipe and not has_ample_rows:
            hessian = Hessian(both.hessian, plain.spec.padded_inputs(len(w)), best_recipe.rotated)
            best = _pack_by(best_recipe, hessian, w, both.cross * peak, plain.format)
    return best


def survives_rotation(w: jax.Array, format: str, name: str) -> bool:
    """Returns whether plain rounding loses no more after a rotation than without one, beyond chance."""
    rotated_loss, _ = squared_sums(round_plainly(w, format, name, rotated=True), w)
    loss, _ = squared_sums(round_plainly(w, format, name), w)
    return rotated_loss <= loss * (1 + 6 / w.size**0.5)


def squared_sums(packed: QuantizedArray, w: jax.Array) -> tuple[float, float]:
    """Returns the sum of a packed matrix's squared errors, and the sum of its squared float values."""
    values = np.asarray(w)
    errors = np.asarray(dequantize(packed)) - values
    return float(np.square(errors, dtype=np.float64).sum()), float(np.square(values, dtype=np.float64).sum())


def _normalized(moments: Moments, peak: float, has_other_uses: bool, is_dead: np.ndarray) -> Moments:
    """Returns the moments, rescaled to inputs with a mean square of 1 and to weights of at most 1.

    Other uses count as white noise of that size on every input. A dead input gets noise of the median size, since
    feedback would otherwise pile up errors there, which other data may then meet.
    """
    with np.errstate(all="ignore"):
        size = np.diag(moments.hessian).mean()
        hessian = moments.hessian / size
        median = 0 if is_dead.all() else np.median(np.diag(hessian)[~is_dead])
        hessian[np.diag_indices_from(hessian)] += has_other_uses + is_dead * median
        return Moments(hessian, moments.cross / size / peak, moments.rows)


def _choose_recipe(hessian: Hessian, fit: Moments, validation: Moments, rotated: bool) -> _Recipe:
    """Returns the recipe that should do best on the validation rows, judged on a sample of the columns."""
    columns = slice(None, None, max(fit.cross.shape[1] // _SAMPLED_COLUMNS, 1))
    recipe = _Recipe(rotated, _DAMPINGS[0], _DAMPINGS[0], 0.0)
    best_noise = np.inf
    best_gain = 0.0
    for damping in _DAMPINGS:
        before = recipe
        factor = hessian.factor(damping)
        errors = hessian.typical_errors(factor, _SAMPLED_COLUMNS)
        noise = np.vdot(errors, validation.hessian @ errors)
        if noise < best_noise:
            recipe = recipe._replace(feedback_damping=damping)
            best_noise = noise
        correction = hessian.solve(factor, fit.cross[:, columns])
        slope = np.vdot(correction, validation.cross[:, columns])
        curvature = np.vdot(correction, validation.hessian @ correction)
        step_size = min(slope / curvature, 1.0) if slope > 0 and curvature > 0 else 0.0
        gain = step_size * (2 * slope - step_size * curvature)
        if gain > best_gain:
            recipe = recipe._replace(correction_damping=damping, step_size=float(step_size))
            best_gain = gain
        if recipe is before:
            break
    return recipe


def _pack_by(recipe: _Recipe, hessian: Hessian, w: jax.Array, cross: np.ndarray, format: str) -> QuantizedArray:
    """Corrects `w`, rotates it if the recipe says so, and rounds it with feedback."""
    factor = functools.lru_cache(1)(hessian.factor)
    if recipe.step_size:
        w = w + np.float32(recipe.step_size) * hessian.solve(factor(recipe.correction_damping), cross)
    feedback = hessian.feedback(factor(recipe.feedback_damping))
    packed = round_with_feedback(_rotate(w) if recipe.rotated else w, feedback, format)
    return dataclasses.replace(packed, rotated=recipe.rotated)


def _losses(packed: QuantizedArray, w: jax.Array, validation: Moments) -> tuple[jax.Array, jax.Array]:
    """Returns the product's squared error from rounding alone, and its total squared error up to a constant."""
    return _losses_of(dequantize(packed), w, validation.hessian, validation.cross)


@jax.jit
def _losses_of(values: jax.Array, w: jax.Array, hessian: jax.Array, cross: jax.Array) -> tuple[jax.Array, jax.Array]:
    error = (values - w) / jnp.abs(w).max()
    rounding = jnp.sum(error * _dot(hessian, error))
    return rounding, rounding - 2 * jnp.sum(error * cross)


@jax.jit
def _rotate(w: jax.Array) -> jax.Array:
    return hadamard.rotate(w, axis=0)


def _has_flat_groups(w: jax.Array) -> bool:
    """Whether rotating raises the groups' peaks, and so coarsens their steps, as it does for uniform weights."""

    def squared_peaks(x: jax.Array) -> float:
        groups = np.asarray(x)[: len(w) // GROUP * GROUP].reshape(-1, GROUP, w.shape[1])
        return float(np.square(np.abs(groups).max(axis=1), dtype=np.float64).sum())

    return squared_peaks(w) < 0.9 * squared_peaks(_rotate(w))
