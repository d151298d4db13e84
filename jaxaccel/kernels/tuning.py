"""`autotune`: timing a packed matmul's schedules on the present device."""

import functools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxaccel.formats.array import QuantizedArray
from jaxaccel.formats.spec import Activations
from jaxaccel.kernels.matmul import kernel, matmul
from jaxaccel.kernels.pallas import cache, chips, planner
from jaxaccel.kernels.pallas.hints import KernelHints, as_dict
from jaxaccel.kernels.pallas.matmul import problem_of
from jaxaccel.kernels.timing import RepeatedCalls

ROUNDS = 5
MAX_COPIES = 64
COLD_BYTES = 512 << 20
"""A model's other layers push a weight out of the chip's cache, so the timed calls take turns with copies of it."""


def autotune(x: ArrayLike, qw: QuantizedArray, *, activations: Activations = "int8") -> KernelHints:
    """Times `matmul(x, qw)` under about ten schedules on this GPU or TPU, and caches the fastest that is right.

    Programs that are compiled later use it for this chip, format and size of weight, and for up to the next power of
    two of rows. It is kept under `$JAXACCEL_CACHE_DIR`, by default `~/.cache/jaxaccel`.

    Args:
      x: example activations, as for `matmul`.
      qw: a packed weight that is no stack.
      activations: `"int8"` or `"float"`, as for `matmul`.

    Returns:
      The hints of the fastest schedule.

    Raises:
      ValueError: if the default device is a CPU or a chip without kernels, or if the product is empty or not finite.
      TypeError: if `qw` is not packed.
      RuntimeError: if no schedule computes the right product.
      OSError: if the cache cannot be written.
    """
    try:
        chip = chips.present()
    except chips.UnsupportedKernel as error:
        raise ValueError(f"autotune: {error}") from None
    if chip is None:
        raise ValueError("autotune: the default device is a CPU, and only kernels for a GPU or TPU take hints")
    expected = matmul(x, qw, activations="float", implementation="xla")
    if not expected.size or not qw.size or not jnp.isfinite(expected).all():
        raise ValueError("autotune: the product is empty or not finite, so it cannot show which schedules are right")
    _, inputs, outputs = qw.split.matrices
    x = jnp.asarray(x)
    problem = problem_of(x.reshape(-1, inputs), np.int32(0), qw.format, activations, outputs)
    copies = [jax.tree.map(jnp.copy, (x, qw)) for _ in range(min(COLD_BYTES // qw.nbytes + 1, MAX_COPIES))]
    seconds = {}
    for option in planner.candidates(chip, problem):
        hints = KernelHints(**option.hints)
        product = functools.partial(matmul, activations=activations, implementation="pallas", hints=hints)
        calls = RepeatedCalls(product, copies)
        if _is_close(calls.result(), expected):
            seconds[hints] = statistics.median(calls.seconds() for _ in range(ROUNDS))
    if not seconds:
        raise RuntimeError(f"autotune: no schedule gave the right product on {chip.name}; use implementation='xla'")
    best = min(seconds, key=seconds.__getitem__)
    cache.write(problem.key(chip), as_dict(best))
    kernel.forget_eager_calls()
    return best


def _is_close(actual: jax.Array, expected: jax.Array) -> bool:
    a, b = (np.asarray(array).astype(np.float64) for array in (actual, expected))
    return bool(np.linalg.norm(a - b) <= 0.02 * np.linalg.norm(b))
