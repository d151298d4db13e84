"""The second moments of the rows that one matrix multiplies."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.calibration.replay import Pair
from jaxaccel.formats.shards import unsharded

_VALIDATION_PERIOD = 8
"""One use in this many supplies validation rows."""
_FIRST_VALIDATION = 3
_MIN_ROWS = 256
"""Rows are buffered until there are this many, since each update reads and writes the whole of the sums."""


class Moments(NamedTuple):
    """The second moments of the rows `p` that a matrix `w` gets in the model as it is packed so far.

    Attributes:
      hessian: `p.T @ p`.
      cross: `p.T @ deficit`, where `deficit` is the float model's result minus `p @ w`.
      rows: the number of rows.
    """

    hessian: np.ndarray
    cross: np.ndarray
    rows: int


class _Rows(NamedTuple):
    """Some input rows of the packed model, and how far the float model's are from them. None stands for zeros.

    Attributes:
      packed: the rows of the packed model.
      drift: the float model's rows minus those.
      residual_drift: the same difference for the value that the product is added to.
    """

    packed: jax.Array
    drift: jax.Array | None
    residual_drift: jax.Array | None


class Statistics:
    """Accumulates the moments of one matrix's inputs, split into rows to fit and rows to validate on.

    Args:
      w: the matrix, as `float32[inputs, outputs]`.
      min_uses: how many uses with rows are sure to come. The rows of one use may be much alike, so a use is split
        between fitting and validation only if there may be no other.

    Attributes:
      rows: how many rows have been added.
    """

    def __init__(self, w: jax.Array, min_uses: int = 1) -> None:
        self._splits_first_use = min_uses < 2
        self._first_validation = _FIRST_VALIDATION if self._splits_first_use else min(_FIRST_VALIDATION, min_uses - 1)
        self._fit = _Sums(w)
        self._validation = _Sums(w)
        self._uses = 0
        self.rows = 0

    @staticmethod
    def nbytes(inputs: int, outputs: int) -> int:
        """Returns the memory that the statistics of a matrix of this shape take."""
        return 4 * inputs * (4 * inputs + 3 * outputs)

    def add(self, operand: Pair, residual: Pair | None, count: int) -> None:
        """Adds the `[..., inputs]` operand of one use, and any value that its product is added to.

        Rows after the first `count` are zeros, and do not count.
        """
        if not operand.exact.size:
            return
        if residual is not None and residual.exact is residual.packed:
            residual = None
        rows = _as_rows(operand.exact, None if operand.exact is operand.packed else operand.packed, residual)
        if self._uses == 0 and self._splits_first_use:
            fit_count = count * 3 // 4 or 1
            has_padding = count != len(rows.packed)
            first, last = _split_by_mask(rows, fit_count) if has_padding else _split_rows(rows, fit_count)
            self._fit.add(first, fit_count)
            self._validation.add(last, count - fit_count)
        elif self._uses % _VALIDATION_PERIOD == self._first_validation:
            self._validation.add(rows, count)
        else:
            self._fit.add(rows, count)
        self._uses += 1
        self.rows += count

    def moments(self) -> tuple[Moments, Moments] | None:
        """Returns the moments to fit and those to validate on, or None if either has no rows."""
        fit = self._fit.total()
        validation = self._validation.total()
        return (fit, validation) if fit.rows and validation.rows else None


class _Totals(NamedTuple):
    """Running sums. The cross moment is `of_inputs @ w + of_outputs`, and each update adds to the cheaper one."""

    hessian: jax.Array
    of_inputs: jax.Array
    of_outputs: jax.Array


class _Sums:
    """Running sums over rows, which are buffered to make the updates fewer."""

    def __init__(self, w: jax.Array) -> None:
        self._w = w
        self._totals = _zeros(w)
        self._rows = 0
        self._pending: list[_Rows] = []
        self._pending_rows = 0

    def add(self, rows: _Rows, count: int) -> None:
        self._rows += count
        if self._pending and [x is None for x in rows] != [x is None for x in self._pending[0]]:
            self._flush()
        self._pending.append(rows)
        self._pending_rows += len(rows.packed)
        if self._pending_rows >= _MIN_ROWS:
            self._flush()

    def total(self) -> Moments:
        self._flush()
        return Moments(np.asarray(self._totals.hessian), np.asarray(_cross_moment(self._totals, self._w)), self._rows)

    def _flush(self) -> None:
        if self._pending_rows:
            self._totals = _updated(self._totals, self._pending, self._w)
        self._pending = []
        self._pending_rows = 0


_dot = functools.partial(jnp.dot, precision="highest")


@jax.jit
def _as_rows(exact: jax.Array, packed: jax.Array | None, residual: Pair | None) -> _Rows:
    """Flattens an operand to rows and takes its drift. Non-finite differences, as a mask has, count as zero."""

    def difference(exact: jax.Array, packed: jax.Array) -> jax.Array:
        change = (exact.astype(jnp.float32) - packed.astype(jnp.float32)).reshape(len(rows), -1)
        return jnp.where(jnp.isfinite(change), change, 0)

    exact, packed, residual = jax.tree.map(unsharded, (exact, packed, residual))
    rows = exact.reshape(-1, exact.shape[-1])
    drift = None if packed is None else difference(exact, packed)
    return _Rows(rows if drift is None else rows - drift, drift, difference(*residual) if residual else None)


@functools.partial(jax.jit, static_argnums=1)
def _split_rows(rows: _Rows, count: int) -> tuple[_Rows, _Rows]:
    return jax.tree.map(lambda x: x[:count], rows), jax.tree.map(lambda x: x[count:], rows)


@jax.jit
def _split_by_mask(rows: _Rows, count: jax.Array) -> tuple[_Rows, _Rows]:
    """Splits rows by zeroing the others. Both parts keep the whole shape, so that one program serves every count."""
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
    packed, drift, deficit = jax.tree.map(lambda *each: jnp.concatenate(each), *parts)
    hessian, of_inputs, of_outputs = totals
    inputs, outputs = w.shape
    if drift is not None and inputs < outputs * (2 if deficit is None else 1):
        of_inputs += _dot(packed.T, drift)
    elif drift is not None:
        deficit = _dot(drift, w) + (0 if deficit is None else deficit)
    if deficit is not None:
        of_outputs += _dot(packed.T, deficit)
    return _Totals(hessian + _dot(packed.T, packed), of_inputs, of_outputs)


@jax.jit
def _cross_moment(totals: _Totals, w: jax.Array) -> jax.Array:
    return _dot(totals.of_inputs, w) + totals.of_outputs
