"""The second moments of the rows that one matrix multiplies."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.calibration.replay import Pair
from jaxaccel.formats.shards import unsharded

_CHECK_PERIOD = 8
"""One use in so many goes to the check."""
_FIRST_CHECK = 3
_LEAST_ROWS = 256
"""Fewer rows wait for more, since each update reads and writes the whole of the sums."""


class Moments(NamedTuple):
    """For the rows `p` of the model as it is packed so far.

    Attributes:
      hessian: `p.T @ p`.
      pull: `p.T @ missing`, where `missing` is what `p @ w` would have to gain for the float model's result.
      rows: how many there were.
    """

    hessian: np.ndarray
    pull: np.ndarray
    rows: int


class _Rows(NamedTuple):
    """Some rows, with the float model's less these, and the same difference of the residual. None stands for zeros."""

    packed: jax.Array
    drift: jax.Array | None
    residual_drift: jax.Array | None


class Statistics:
    """Moments to round `float32[inputs, outputs]` against, and those of other rows to check the result on.

    Args:
      w: the matrix.
      least_uses: how many uses with rows are sure to come. The rows of one use may be much alike, so it serves both
        the fit and the check only if there may be no other.

    Attributes:
      rows: how many it has taken.
    """

    def __init__(self, w: jax.Array, least_uses: int = 1) -> None:
        self._cuts_first = least_uses < 2
        self._first_check = _FIRST_CHECK if self._cuts_first else min(_FIRST_CHECK, least_uses - 1)
        self._fit = _Sums(w)
        self._check = _Sums(w)
        self._uses = 0
        self.rows = 0

    @staticmethod
    def nbytes(inputs: int, outputs: int) -> int:
        return 4 * inputs * (4 * inputs + 3 * outputs)

    def add(self, operand: Pair, residual: Pair | None, count: int) -> None:
        """Takes the `[..., inputs]` operand of one use, and any value that its product is added to.

        Rows after the first `count` are zeros, and do not count.
        """
        if not operand.exact.size:
            return
        if residual is not None and residual.exact is residual.packed:
            residual = None
        rows = _as_rows(operand.exact, None if operand.exact is operand.packed else operand.packed, residual)
        if self._uses == 0 and self._cuts_first:
            fit_count = count * 3 // 4 or 1
            first, last = _cut(rows, fit_count) if count == len(rows.packed) else _cut_by_zeros(rows, fit_count)
            self._fit.add(first, fit_count)
            self._check.add(last, count - fit_count)
        else:
            (self._check if self._uses % _CHECK_PERIOD == self._first_check else self._fit).add(rows, count)
        self._uses += 1
        self.rows += count

    def moments(self) -> tuple[Moments, Moments] | None:
        """Returns those for the fit and for the check, or None if either has no rows."""
        fit, check = self._fit.total(), self._check.total()
        return (fit, check) if fit.rows and check.rows else None


class _Totals(NamedTuple):
    """The pull is `of_inputs @ w + of_outputs`. Each update adds to the one that takes less work."""

    hessian: jax.Array
    of_inputs: jax.Array
    of_outputs: jax.Array


class _Sums:
    def __init__(self, w: jax.Array) -> None:
        self._w = w
        self._totals = _zeros(w)
        self._rows = 0
        self._waiting: list[_Rows] = []
        self._waiting_rows = 0

    def add(self, rows: _Rows, count: int) -> None:
        self._rows += count
        if self._waiting and [x is None for x in rows] != [x is None for x in self._waiting[0]]:
            self._flush()
        self._waiting.append(rows)
        self._waiting_rows += len(rows.packed)
        if self._waiting_rows >= _LEAST_ROWS:
            self._flush()

    def total(self) -> Moments:
        self._flush()
        return Moments(np.asarray(self._totals.hessian), np.asarray(_pull(self._totals, self._w)), self._rows)

    def _flush(self) -> None:
        if self._waiting_rows:
            self._totals = _updated(self._totals, self._waiting, self._w)
        self._waiting = []
        self._waiting_rows = 0


_dot = functools.partial(jnp.dot, precision="highest")


@jax.jit
def _as_rows(exact: jax.Array, packed: jax.Array | None, residual: Pair | None) -> _Rows:
    """Differences that are not finite, as those of a mask are, count as none."""

    def difference(exact: jax.Array, packed: jax.Array) -> jax.Array:
        change = (exact.astype(jnp.float32) - packed.astype(jnp.float32)).reshape(len(rows), -1)
        return jnp.where(jnp.isfinite(change), change, 0)

    exact, packed, residual = jax.tree.map(unsharded, (exact, packed, residual))
    rows = exact.reshape(-1, exact.shape[-1])
    drift = None if packed is None else difference(exact, packed)
    return _Rows(rows if drift is None else rows - drift, drift, difference(*residual) if residual else None)


@functools.partial(jax.jit, static_argnums=1)
def _cut(rows: _Rows, count: int) -> tuple[_Rows, _Rows]:
    return jax.tree.map(lambda x: x[:count], rows), jax.tree.map(lambda x: x[count:], rows)


@jax.jit
def _cut_by_zeros(rows: _Rows, count: jax.Array) -> tuple[_Rows, _Rows]:
    """Both parts keep the whole shape, so that one program serves every count."""
    is_first = jnp.arange(len(rows.packed))[:, None] < count
    first = jax.tree.map(lambda x: jnp.where(is_first, x, 0), rows)
    last = jax.tree.map(lambda x: jnp.where(is_first, 0, x), rows)
    return first, last


@jax.jit
def _zeros(w: jax.Array) -> _Totals:
    square = jnp.zeros((len(w), len(w)), w.dtype)
    return _Totals(square, square, jnp.zeros_like(w))


@functools.partial(jax.jit, donate_argnums=0)
def _updated(totals: _Totals, parts: list[_Rows], w: jax.Array) -> _Totals:
    packed, drift, missing = jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
    hessian, of_inputs, of_outputs = totals
    inputs, outputs = w.shape
    if drift is not None and inputs < outputs * (2 if missing is None else 1):
        of_inputs += _dot(packed.T, drift)
    elif drift is not None:
        missing = _dot(drift, w) + (0 if missing is None else missing)
    if missing is not None:
        of_outputs += _dot(packed.T, missing)
    return _Totals(hessian + _dot(packed.T, packed), of_inputs, of_outputs)


@jax.jit
def _pull(totals: _Totals, w: jax.Array) -> jax.Array:
    return _dot(totals.of_inputs, w) + totals.of_outputs
