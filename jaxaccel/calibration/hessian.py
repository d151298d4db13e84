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
    """Returns a controller of the loaded BLAS libraries. SciPy's is loaded only now, which keeps our import quick."""
    importlib.import_module("scipy.linalg")
    return importlib.import_module("threadpoolctl").ThreadpoolController()


class Hessian:
    """The Hessian of one matrix's inputs, held in the basis in which they are rounded.

    That internal basis is rotated if the matrix is, padded, and sorted by rising second moment with each group's inputs
    kept together.

    Args:
      moments: the finite `[inputs, inputs]` second moments, not all zero.
      padded_inputs: the number of inputs after the format's padding.
      rotated: whether the matrix is stored after a Hadamard transform.
    """

    def __init__(self, moments: np.ndarray, padded_inputs: int, rotated: bool) -> None:
        self._inputs = len(moments)
        self._padding = padded_inputs - len(moments)
        self._rotated_inputs = len(moments) // hadamard.BLOCK * hadamard.BLOCK if rotated else 0
        unordered = self._rotate_and_pad(self._rotate_and_pad(moments).T)
        sizes = np.diag(unordered).reshape(-1, GROUP)
        groups = np.argsort(sizes.sum(axis=1))
        self._order = (groups[:, None] * GROUP + np.argsort(sizes[groups], axis=1)).astype(np.int32).reshape(-1)
        self._inverse_order = np.argsort(self._order)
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
        """Solves `damped_hessian @ x = right`, and returns `x` as `float32[inputs, n]`."""
        internal = self._rotate_and_pad(right.T).take(self._order, axis=1)
        return self._to_original_basis(scipy.linalg.cho_solve((factor, True), internal.T, check_finite=False).T).T

    def feedback(self, factor: np.ndarray) -> Feedback:
        """Returns GPTQ's error feedback for this Cholesky factor."""
        # With `hessian = factor @ factor.T`, the error of the last input depends on no other, so rounding starts there.
        pivots = np.diag(factor)
        gains = (factor / pivots).T[::-1, ::-1].astype(np.float32)
        np.fill_diagonal(gains, 0)
        return Feedback(self._order[::-1], gains, np.square(pivots[::-1]).astype(np.float32))

    def typical_errors(self, factor: np.ndarray, count: int) -> np.ndarray:
        """Returns `[inputs, count]` simulated weight errors, as this feedback makes them from seeded rounding noise."""
        noise = np.random.default_rng(0).standard_normal((count, len(factor))) * np.diag(factor)
        return self._to_original_basis(
            scipy.linalg.solve_triangular(factor, noise.T, "T", lower=True, check_finite=False).T
        ).T

    def _prior(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the rows, columns and values of what damping adds, in the internal basis.

        Each input is damped by its own second moment, so that a few large ones do not drown the rest. The median is
        added to that, since the smallest may only be small in this sample.
        """
        diagonal = np.pad(sizes + np.median(sizes[sizes > 0]), (0, self._padding), constant_values=1e-12)
        rotated_inputs = self._rotated_inputs
        blocks = diagonal[:rotated_inputs].reshape(-1, hadamard.BLOCK).astype(np.float64)
        values = np.einsum("ki,bk,kj->bij", hadamard.MATRIX, blocks, hadamard.MATRIX)
        places = self._inverse_order[:rotated_inputs].reshape(blocks.shape)
        rows, columns = np.broadcast_arrays(places[:, :, None], places[:, None, :])
        rest = self._inverse_order[rotated_inputs:]
        return np.append(rows, rest), np.append(columns, rest), np.append(values, diagonal[rotated_inputs:])

    def _rotate_and_pad(self, vectors: np.ndarray) -> np.ndarray:
        """Returns `[n, inputs]` as float64 `[n, padded inputs]`, rotated if the matrix is."""
        result = np.zeros((len(vectors), self._inputs + self._padding))
        result[:, : self._inputs] = vectors
        return self._transform_blocks(result, hadamard.MATRIX)

    def _to_original_basis(self, vectors: np.ndarray) -> np.ndarray:
        """Returns vectors of the internal basis as `float32[n, inputs]`."""
        unordered = vectors.take(self._inverse_order, axis=1)
        return self._transform_blocks(unordered, hadamard.MATRIX.T)[:, : self._inputs].astype(np.float32)

    def _transform_blocks(self, vectors: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Multiplies each rotated block of the vectors by `matrix`, in place."""
        if self._rotated_inputs:
            blocks = vectors[:, : self._rotated_inputs]
            blocks[:] = (blocks.reshape(-1, hadamard.BLOCK) @ matrix.astype(np.float64)).reshape(blocks.shape)
        return vectors
