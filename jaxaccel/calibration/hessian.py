"""The damped Hessian of one matrix's inputs, factored in the order and the basis in which they are rounded.

This runs on the host in float64, since a rotation mixes inputs whose sizes may differ a thousandfold.
"""

import contextlib
import functools
import importlib
from typing import Any

import numpy as np
import scipy

from jaxaccel.calibration.gptq import Feedback
from jaxaccel.formats import hadamard
from jaxaccel.formats.spec import GROUP

_THREADED_INPUTS = 4096


def limited_threads(inputs: int) -> contextlib.AbstractContextManager[Any]:
    """Keeps BLAS to one thread for all but large matrices. Its threads spin, so a busy core makes it 10x slower."""
    return _thread_pools().limit(limits=1 if inputs < _THREADED_INPUTS else None, user_api="blas")


@functools.cache
def _thread_pools() -> Any:
    """Finds the libraries that are loaded. SciPy loads its own only when asked, which keeps our import quick."""
    importlib.import_module("scipy.linalg")
    return importlib.import_module("threadpoolctl").ThreadpoolController()


class Hessian:
    """Its own basis is rotated or not, padded, and in rising order of size, with each group's inputs together.

    Args:
      moments: `[inputs, inputs]`, finite and not all zero.
      padded_inputs: of the format.
      rotated: whether the matrix is.
    """

    def __init__(self, moments: np.ndarray, padded_inputs: int, rotated: bool) -> None:
        self._inputs = len(moments)
        self._padding = padded_inputs - len(moments)
        self._rotated_inputs = len(moments) // hadamard.BLOCK * hadamard.BLOCK if rotated else 0
        unordered = self._rotated(self._rotated(moments).T)
        sizes = np.diag(unordered).reshape(-1, GROUP)
        groups = np.argsort(sizes.sum(axis=1))
        self._order = (groups[:, None] * GROUP + np.argsort(sizes[groups], axis=1)).astype(np.int32).reshape(-1)
        self._places = np.argsort(self._order)
        self._ordered = unordered.take(self._order, axis=0).take(self._order, axis=1)
        self._damped_entries = self._prior(np.diag(moments))

    def factor(self, damping: float) -> np.ndarray:
        """Returns the Cholesky factor that the other methods take. It raises `LinAlgError` if there is none."""
        rows, columns, prior = self._damped_entries
        damped = self._ordered.copy()
        damped[rows, columns] += damping * prior
        # Its transpose is the same matrix, in the order that LAPACK overwrites.
        factor: np.ndarray = scipy.linalg.cholesky(damped.T, lower=True, overwrite_a=True, check_finite=False)
        return factor

    def solve(self, factor: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Returns the float32 `[inputs, n]` that the damped Hessian multiplies to `right`."""
        own = self._rotated(right.T).take(self._order, axis=1)
        return self._restored(scipy.linalg.cho_solve((factor, True), own.T, check_finite=False).T).T

    def feedback(self, factor: np.ndarray) -> Feedback:
        # With `hessian = factor @ factor.T`, the error of the last input depends on no other, so rounding starts there.
        pivots = np.diag(factor)
        gains = (factor / pivots).T[::-1, ::-1].astype(np.float32)
        np.fill_diagonal(gains, 0)
        return Feedback(self._order[::-1], gains, np.square(pivots[::-1]).astype(np.float32))

    def typical_errors(self, factor: np.ndarray, count: int) -> np.ndarray:
        """Returns `[inputs, count]` errors of weights, as this feedback makes them from seeded rounding noise."""
        noise = np.random.default_rng(0).standard_normal((count, len(factor))) * np.diag(factor)
        return self._restored(scipy.linalg.solve_triangular(factor, noise.T, "T", lower=True, check_finite=False).T).T

    def _prior(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the rows, columns and values of what damping adds, in the Hessian's own basis.

        Each input is damped by its own size, so that a few large ones do not drown the rest, and by a usual size, since
        the smallest may only seem so.
        """
        diagonal = np.pad(sizes + np.median(sizes[sizes > 0]), (0, self._padding), constant_values=1e-12)
        mixed = self._rotated_inputs
        blocks = diagonal[:mixed].reshape(-1, hadamard.BLOCK).astype(np.float64)
        values = np.einsum("ki,bk,kj->bij", hadamard.MATRIX, blocks, hadamard.MATRIX)
        places = self._places[:mixed].reshape(blocks.shape)
        rows, columns = np.broadcast_arrays(places[:, :, None], places[:, None, :])
        rest = self._places[mixed:]
        return np.append(rows, rest), np.append(columns, rest), np.append(values, diagonal[mixed:])

    def _rotated(self, vectors: np.ndarray) -> np.ndarray:
        """Returns `[n, inputs]` as float64 `[n, padded inputs]`, rotated if the matrix is."""
        result = np.zeros((len(vectors), self._inputs + self._padding))
        result[:, : self._inputs] = vectors
        return self._mixed(result, hadamard.MATRIX)

    def _restored(self, vectors: np.ndarray) -> np.ndarray:
        """Returns vectors of the Hessian's own basis as float32 `[n, inputs]`."""
        unordered = vectors.take(self._places, axis=1)
        return self._mixed(unordered, hadamard.MATRIX.T)[:, : self._inputs].astype(np.float32)

    def _mixed(self, vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        if self._rotated_inputs:
            whole = vectors[:, : self._rotated_inputs]
            whole[:] = (whole.reshape(-1, hadamard.BLOCK) @ matrix.astype(np.float64)).reshape(whole.shape)
        return vectors
