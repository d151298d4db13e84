"""The second moments of the rows that one matrix multiplies."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxaccel.calibration.replay import Pair, on_both

_CHECK_PERIOD = 8
"""One use in so many goes to the check."""
_LEAST_ROWS = 256
"""Fewer rows wait for more, since each update reads and writes the whole of the sums."""


class Moments(NamedTuple):
    """For the rows `x` of the float model, and `p` of the model as it is packed so far.

    Attributes:
      hessian: `p.T @ p`.
      drift: `p.T @ (x - p)`.
    """

    hessian: jax.Array
    drift: jax.Array


class Statistics:
    """Moments to round against, and those of other rows to check the result on."""

    def __init__(self, inputs: int) -> None:
        self._fit = _Sums(inputs)
        self._check = _Sums(inputs)
        self._uses = 0

    @staticmethod
    def nbytes(inputs: int) -> int:
        return 4 * inputs * inputs * 4

    def add(self, rows: Pair) -> None:
        """Takes the `[..., inputs]` operand of one use."""
        rows = on_both(lambda x: x.reshape(-1, x.shape[-1]), rows)
        if self._uses == 0:  # There may be no more, so it serves both purposes.
            cut = len(rows.exact) * 3 // 4 or 1
            self._fit.add(on_both(lambda x: x[:cut], rows))
            self._check.add(on_both(lambda x: x[cut:], rows))
        else:
            (self._check if self._uses % _CHECK_PERIOD == 3 else self._fit).add(rows)
        self._uses += 1

    def moments(self) -> tuple[Moments, Moments] | None:
        """Returns those for the fit and for the check, or None if either has no rows."""
        fit, check = self._fit.total(), self._check.total()
        return (fit, check) if fit and check else None


class _Sums:
    def __init__(self, inputs: int) -> None:
        self._inputs = inputs
        self._moments: Moments | None = None
        self._waiting: list[Pair] = []
        self._waiting_rows = 0

    def add(self, rows: Pair) -> None:
        self._waiting.append(rows)
        self._waiting_rows += len(rows.exact)
        if self._waiting_rows >= _LEAST_ROWS:
            self.total()

    def total(self) -> Moments | None:
        if self._waiting_rows:
            shape = self._inputs, self._inputs
            exact, packed = on_both(lambda *parts: jnp.concatenate(parts), *self._waiting)
            moments = self._moments or Moments(jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.float32))
            self._moments = _updated(moments, exact, None if packed is exact else packed)
        self._waiting = []
        self._waiting_rows = 0
        return self._moments


@functools.partial(jax.jit, donate_argnums=0)
def _updated(moments: Moments, exact: jax.Array, packed: jax.Array | None) -> Moments:
    if packed is None:
        return Moments(moments.hessian + jnp.dot(exact.T, exact, precision="highest"), moments.drift)
    # The barrier keeps this out of the transpose, where XLA runs it slowly.
    packed = jax.lax.optimization_barrier(jnp.where(jnp.isfinite(packed), packed, exact))
    hessian = jnp.dot(packed.T, packed, precision="highest")
    drift = jnp.dot(packed.T, exact - packed, precision="highest")
    return Moments(moments.hessian + hessian, moments.drift + drift)
