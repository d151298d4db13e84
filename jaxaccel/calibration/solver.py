"""The best packing of one matrix for the rows that it multiplies.

For the rows `x` of the float model and `p` of the model as it is packed so far, the packed matrix `q` should make
`p @ q` close to `x @ w`. So `w` first moves towards the least-squares solution, which makes up for the errors of
earlier layers, and is then rounded with feedback. Rows that took no part in either choose the dampings, the length of
that move, and whether the result is kept.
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
"""They are tried in this order, for as long as each does better."""
_PROBES = 64
"""The columns on which dampings are compared."""
_CAUTION = 0.6
"""The share that is taken of the move that is best for one product. Later layers make up for the same errors.

Where rows are few, all of it is: earlier layers were then fitted to the check's rows too, which shortens it already.
"""
_LEAST_GAIN = 0.02
"""The share of plain rounding's squared error that another packing must save, beyond chance."""
_AMPLE_ROWS = 8
"""With fewer rows than this for each input, those of the check are too valuable to leave out of the final fit."""

_dot = functools.partial(jnp.dot, precision="highest")


class _Recipe(NamedTuple):
    """How to pack a matrix. `length` is the share of the move that is taken."""

    rotated: bool
    feedback_damping: float
    move_damping: float
    length: float


def round_plainly(w: jax.Array, format: str, name: str, rotated: bool = False) -> QuantizedArray:
    """Returns `float32[inputs, outputs]` packed without a look at any data. `name` is for errors."""
    packed, _ = quantize_as(_rotate(w) if rotated else w, format, Split(w.shape, (0,)), name)
    return dataclasses.replace(packed, rotated=rotated)


def solve(
    w: jax.Array, plain: QuantizedArray, fit: Moments, check: Moments, *, may_rotate: bool, has_other_uses: bool
) -> QuantizedArray:
    """Returns a packing by the recipe with the least error on the rows of `check`, or `plain` if that is as good.

    Args:
      w: `float32[inputs, outputs]`.
      plain: `w` from `round_plainly`, in the format that is wanted.
      fit: the moments to round against.
      check: those of other rows.
      may_rotate: whether the result may be rotated though `plain` is not. Otherwise it is as `plain` is.
      has_other_uses: whether the matrix is also looked up or multiplied from its other side. The error of its own
        values then counts as much as that of the product.
    """
    unit = np.abs(np.asarray(w)).max()
    both = Moments(fit.hessian + check.hessian, fit.pull + check.pull, fit.rows + check.rows)
    is_dead = np.diag(both.hessian) == 0
    fit, check, both = (_normalized(moments, unit, has_other_uses, is_dead) for moments in (fit, check, both))
    if not all(np.isfinite(x).all() for x in (*fit, *check, *both)):  # All is zero, or too large to square.
        return plain

    has_ample_rows = fit.rows >= _AMPLE_ROWS * len(w)
    best = plain
    best_recipe = None
    own_loss, loss = _losses(plain, w, check)
    # By chance alone, two packings' losses differ by about 2 / sqrt(values of the product), relative to either.
    least_loss = loss - own_loss * min(_LEAST_GAIN + 6 / (check.rows * w.shape[1]) ** 0.5, 0.6)
    with limited_threads(len(w)), contextlib.suppress(np.linalg.LinAlgError):
        for rotated in (True, False) if may_rotate and len(w) >= hadamard.BLOCK else (plain.rotated,):
            if best_recipe and not _has_flat_groups(w):
                break
            hessian = Hessian(fit.hessian, plain.spec.padded_inputs(len(w)), rotated)
            recipe = _choose_recipe(hessian, fit, check, rotated)
            if has_ample_rows:
                recipe = recipe._replace(length=_CAUTION * recipe.length)
            packed = _follow(recipe, hessian, w, fit.pull * unit, plain.format)
            if (loss := _losses(packed, w, check)[1]) < least_loss:
                best = packed
                best_recipe = recipe
                least_loss = loss
        if best_recipe and not has_ample_rows:
            hessian = Hessian(both.hessian, plain.spec.padded_inputs(len(w)), best_recipe.rotated)
            best = _follow(best_recipe, hessian, w, both.pull * unit, plain.format)
    return best


def survives_rotation(w: jax.Array, format: str, name: str) -> bool:
    """Returns whether plain rounding loses no more after a rotation than without one, beyond chance."""
    rotated_loss, _ = squares(round_plainly(w, format, name, rotated=True), w)
    loss, _ = squares(round_plainly(w, format, name), w)
    return rotated_loss <= loss * (1 + 6 / w.size**0.5)


def squares(packed: QuantizedArray, w: jax.Array) -> tuple[float, float]:
    """Returns the sums of the squares of a packed matrix's errors, and of its float values."""
    values = np.asarray(w)
    lost = np.asarray(dequantize(packed)) - values
    return float(np.square(lost, dtype=np.float64).sum()), float(np.square(values, dtype=np.float64).sum())


def _normalized(moments: Moments, unit: float, has_other_uses: bool, is_dead: np.ndarray) -> Moments:
    """Returns them for inputs with a mean square of 1 and weights up to 1.

    Other uses add white noise of that size to every input. A dead input gets noise of a usual size, or feedback would
    move errors there that other data may meet.
    """
    with np.errstate(all="ignore"):
        size = np.diag(moments.hessian).mean()
        hessian = moments.hessian / size
        usual = 0 if is_dead.all() else np.median(np.diag(hessian)[~is_dead])
        hessian[np.diag_indices_from(hessian)] += has_other_uses + is_dead * usual
        return Moments(hessian, moments.pull / size / unit, moments.rows)


def _choose_recipe(hessian: Hessian, fit: Moments, check: Moments, rotated: bool) -> _Recipe:
    """Returns the one that should do best on `check`, by a sample of the columns."""
    columns = slice(None, None, max(fit.pull.shape[1] // _PROBES, 1))
    recipe = _Recipe(rotated, _DAMPINGS[0], _DAMPINGS[0], 0.0)
    least_noise = np.inf
    best_gain = 0.0
    for damping in _DAMPINGS:
        before = recipe
        factor = hessian.factor(damping)
        errors = hessian.typical_errors(factor, _PROBES)
        if (noise := np.vdot(errors, check.hessian @ errors)) < least_noise:
            recipe = recipe._replace(feedback_damping=damping)
            least_noise = noise
        move = hessian.solve(factor, fit.pull[:, columns])
        slope = np.vdot(move, check.pull[:, columns])
        curvature = np.vdot(move, check.hessian @ move)
        length = min(slope / curvature, 1.0) if slope > 0 and curvature > 0 else 0.0
        if (gain := length * (2 * slope - length * curvature)) > best_gain:
            recipe = recipe._replace(move_damping=damping, length=float(length))
            best_gain = gain
        if recipe is before:
            break
    return recipe


def _follow(recipe: _Recipe, hessian: Hessian, w: jax.Array, pull: np.ndarray, format: str) -> QuantizedArray:
    factor = functools.lru_cache(1)(hessian.factor)
    if recipe.length:
        w = w + np.float32(recipe.length) * hessian.solve(factor(recipe.move_damping), pull)
    feedback = hessian.feedback(factor(recipe.feedback_damping))
    packed = round_with_feedback(_rotate(w) if recipe.rotated else w, feedback, format)
    return dataclasses.replace(packed, rotated=recipe.rotated)


def _losses(packed: QuantizedArray, w: jax.Array, check: Moments) -> tuple[jax.Array, jax.Array]:
    """Returns the squared error of the product from the packing alone, and its whole squared error less a constant."""
    return _losses_of(dequantize(packed), w, check.hessian, check.pull)


@jax.jit
def _losses_of(values: jax.Array, w: jax.Array, hessian: jax.Array, pull: jax.Array) -> tuple[jax.Array, jax.Array]:
    error = (values - w) / jnp.abs(w).max()
    own = jnp.sum(error * _dot(hessian, error))
    return own, own - 2 * jnp.sum(error * pull)


@jax.jit
def _rotate(w: jax.Array) -> jax.Array:
    return hadamard.rotate(w, axis=0)


def _has_flat_groups(w: jax.Array) -> bool:
    """Whether rotating raises the groups' peaks, and so coarsens their steps, as it does for uniform weights."""

    def squared_peaks(x: jax.Array) -> float:
        groups = np.asarray(x)[: len(w) // GROUP * GROUP].reshape(-1, GROUP, w.shape[1])
        return float(np.square(np.abs(groups).max(axis=1), dtype=np.float64).sum())

    return squared_peaks(w) < 0.9 * squared_peaks(_rotate(w))
