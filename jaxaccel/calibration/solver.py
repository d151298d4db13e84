"""The best packing of one matrix for the rows that it multiplies.

For the rows `x` of the float model and `p` of the model as it is packed so far, the packed matrix `q` should make
`p @ q` close to `x @ w`. So `w` first moves towards the least-squares solution, which makes up for the errors of earlier
layers, and is then rounded with feedback. Rows that took no part in either choose the damping, the length of that move,
and whether the result is kept.
"""

import dataclasses
import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from jaxaccel.calibration.gptq import Feedback, round_with_feedback
from jaxaccel.calibration.statistics import Moments
from jaxaccel.formats import hadamard
from jaxaccel.formats.array import QuantizedArray, Split
from jaxaccel.formats.convert import dequantize, quantize_as
from jaxaccel.formats.spec import FORMATS, GROUP

_DAMPINGS = (2.0, 0.3, 0.04, 0.005)
"""They are tried in this order, for as long as each does better."""
_PROBES = 64
"""Columns of noise that stand for the rounding errors, when dampings are compared."""
_LEAST_GAIN = 0.02
"""The share of plain rounding's squared error that another packing must save."""


def round_plainly(w: jax.Array, format: str, name: str, rotated: bool = False) -> QuantizedArray:
    """Returns `float32[inputs, outputs]` packed without a look at any data. `name` is for errors."""
    packed, _ = quantize_as(hadamard.rotate(w, 0) if rotated else w, format, Split(w.shape, (0,)), name)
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
    if not all(jnp.isfinite(x).all() for x in (*fit, *check)):  # The rows are all zero, or too large to square.
        return plain
    best = plain
    own_loss, loss = _losses(plain, w, check)
    least_loss = loss - _LEAST_GAIN * own_loss
    for rotated in (True, False) if may_rotate and len(w) >= hadamard.BLOCK else (plain.rotated,):
        if best is not plain and not _has_flat_groups(w):
            break
        packed = _calibrated(w, plain.format, fit, check, rotated)
        if packed is not None and (loss := _losses(packed, w, check)[1]) < least_loss:
            best = packed
            least_loss = loss
    return best


def _calibrated(w: jax.Array, format: str, fit: Moments, check: Moments, rotated: bool) -> QuantizedArray | None:
    """Returns None if no damping makes the Hessian positive definite."""
    basis = _Basis(np.asarray(fit.hessian), FORMATS[format].padded_inputs(len(w)), rotated)
    factor = _best_factor(basis, fit, check)
    if factor is None:
        return None
    if jnp.any(fit.drift):
        pull = basis.enter(np.asarray(jnp.dot(fit.drift, w, precision="highest")))
        move = basis.leave(scipy.linalg.cho_solve((factor, True), pull, check_finite=False))
        w = _moved(w, move.astype(np.float32), check)
    # With `hessian = factor @ factor.T`, the error of the last input depends on no other, so rounding starts there.
    pivots = np.diag(factor)
    gains = np.triu((factor / pivots).astype(np.float32).T, 1)
    feedback = Feedback(basis.order[::-1], gains[::-1, ::-1], np.square(pivots[::-1]).astype(np.float32))
    packed = round_with_feedback(hadamard.rotate(w, 0) if rotated else w, feedback, format)
    return dataclasses.replace(packed, rotated=rotated)


class _Basis:
    """The inputs as they are rounded: rotated or not, padded, and in rising order of size, with groups kept together.

    It works in float64, since a rotation spreads an input that may be thousands of times as large as the others.
    """

    def __init__(self, hessian: np.ndarray, padded_inputs: int, rotated: bool) -> None:
        self._inputs = len(hessian)
        self._rotated_inputs = self._inputs // hadamard.BLOCK * hadamard.BLOCK if rotated else 0
        self.order = np.arange(padded_inputs, dtype=np.int32)
        unordered = self.enter_both(hessian)
        sizes = np.diag(unordered).reshape(-1, GROUP)
        groups = np.argsort(sizes.sum(axis=1))
        self.order = (groups[:, None] * GROUP + np.argsort(sizes[groups], axis=1)).astype(np.int32).reshape(-1)
        self.hessian = unordered[self.order][:, self.order]

    def enter(self, rows: np.ndarray) -> np.ndarray:
        """Returns `[inputs, n]` as `[padded inputs, n]` in this basis."""
        padded = np.zeros((len(self.order), rows.shape[1]))
        padded[: self._inputs] = rows
        return self._mixed(padded, hadamard.MATRIX.T)[self.order]

    def enter_both(self, square: np.ndarray) -> np.ndarray:
        return self.enter(self.enter(square).T)

    def leave(self, rows: np.ndarray) -> np.ndarray:
        """Returns what `enter` turns into these rows."""
        return self._mixed(rows[np.argsort(self.order)], hadamard.MATRIX)[: self._inputs]

    def _mixed(self, rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        whole = rows[: self._rotated_inputs]
        whole[:] = (matrix.astype(np.float64) @ whole.reshape(-1, hadamard.BLOCK, rows.shape[1])).reshape(whole.shape)
        return rows


def _factors(basis: _Basis, fit: Moments) -> Iterator[np.ndarray]:
    """Yields the Cholesky factor of the Hessian for each damping, until one has none."""
    # Each input is damped by its own size, so that a few large ones do not drown the rest, and a dead one by a usual size.
    sizes = np.diag(np.asarray(fit.hessian))
    prior = basis.enter_both(np.diag(sizes + np.median(sizes[sizes > 0])))
    padding = np.flatnonzero(np.diag(prior) == 0)
    prior[padding, padding] = 1e-12
    for damping in _DAMPINGS:
        try:
            # Its transpose is the same matrix, in the order that LAPACK overwrites.
            yield scipy.linalg.cholesky((basis.hessian + damping * prior).T, True, overwrite_a=True, check_finite=False)
        except np.linalg.LinAlgError:
            return


def _best_factor(basis: _Basis, fit: Moments, check: Moments) -> np.ndarray | None:
    """Returns the factor whose feedback, from even rounding errors, would leave the least error on `check`."""
    noise = np.random.default_rng(0).standard_normal((len(basis.order), _PROBES))
    best = None
    least_loss = np.inf
    for factor in _factors(basis, fit):
        scaled = np.diag(factor)[:, None] * noise
        errors = basis.leave(scipy.linalg.solve_triangular(factor, scaled, "T", lower=True, check_finite=False))
        errors = errors.astype(np.float32)
        if (loss := np.vdot(errors, np.asarray(check.hessian) @ errors)) >= least_loss:
            break
        best = factor
        least_loss = loss
    return best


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
