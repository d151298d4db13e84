"""Running a Pallas kernel beside its XLA reference on a device, to see whether it is right and which is faster."""

import concurrent.futures
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp

from jaxaccel.kernels import timing
from jaxaccel.kernels.pallas.samples import MAKERS, Function, Samples, Types

Result = TypeVar("Result")
Outcome = Literal["right", "slower", "wrong", "failed", "out of memory"]

SLOWER = 1.1
"""A kernel is slower if it takes over this many times as long as XLA. Anything less may be noise."""
_WORST_DEVIATION = 7
"""The limit on one element's error, in units of the noise. A normal error exceeds it once in 4e11 elements."""
_ROUNDS = 3
_MAX_COPIES = 8
_COPIED_BYTES = 128 << 20
"""The model is on the device already, so the timed copies of the operands take little."""


@dataclasses.dataclass(frozen=True)
class Call:
    """A kernel at the shapes that one device runs it on.

    Attributes:
      name: the name of its primitive.
      pallas: the kernel, as a function of the operands.
      xla: the reference, as a function of the operands and `params`.
      types: the shapes and dtypes of the operands.
      params: the primitive's own parameters.
    """

    name: str
    pallas: Function
    xla: Function
    types: Types
    params: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a trial found. None stands for what it did not measure.

    Attributes:
      title: names the call.
      outcome: only a kernel that is `"right"` should run.
      error: the kernel's error as a share of the limit, which is what rounding explains.
      seconds: the time of one call of the kernel.
      xla_seconds: the time of one call of the XLA path.
      failure: the exception's type and message.
    """

    title: str
    outcome: Outcome
    error: float | None = None
    seconds: float | None = None
    xla_seconds: float | None = None
    failure: str | None = None

    @classmethod
    def of_exception(cls, title: str, error: Exception) -> "Verdict":
        """Returns the verdict on a call that raised."""
        is_full = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
        message = " ".join(str(error).split())[:500]
        return cls(title, "out of memory" if is_full else "failed", failure=f"{type(error).__name__}: {message}")


def apart(device: Any, work: Callable[[], Result]) -> Result:
    """Returns `work()` on a device, free of the caller's trace, mesh and debugging modes.

    JAX keeps those for each thread, so a new thread can compute while this one is in the middle of a lowering.
    """

    def run() -> Result:
        with (
            jax.default_device(device),
            jax.enable_x64(False),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.transfer_guard("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return work()

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def judge(call: Call, *, timed: bool) -> Verdict:
    """Runs a kernel on random operands on the default device. Call it through `apart`.

    Args:
      call: the kernel and its shapes, none of them empty.
      timed: whether to time a kernel that is right against XLA.

    Returns:
      The verdict, also if the kernel raises.
    """
    title = call.name
    try:
        samples = MAKERS[call.name](call.xla, call.types, **call.params)
        title = samples.title
        error = _error(call.pallas, samples)
        if error > 1:
            return Verdict(title, "wrong", error)
        if not (timed and samples.fits_xla):
            return Verdict(title, "right", error)
        seconds, xla_seconds = _times(call, samples)
    except Exception as failure:  # Pallas, Mosaic and XLA raise errors of every type.
        return Verdict.of_exception(title, failure)
    return Verdict(title, "slower" if seconds > SLOWER * xla_seconds else "right", error, seconds, xla_seconds)


def _error(pallas: Function, samples: Samples) -> float:
    """Returns the kernel's error as a share of the limit: in the mean, or in its worst element if that is more."""
    kernel = jax.jit(pallas)

    @jax.jit
    def compare(actual: jax.Array, *operands: jax.Array) -> jax.Array:
        expected, sizes = samples.expect(*operands)
        if (actual.shape, actual.dtype) != (expected.shape, operands[0].dtype):
            return jnp.array(jnp.inf)
        noise = samples.noise * jnp.maximum(jnp.maximum(sizes, jnp.abs(expected)), 1e-20)
        deviations = jnp.abs(actual.astype(jnp.float32) - expected) / noise
        deviations = jnp.where(jnp.isnan(deviations), jnp.inf, deviations)
        # The mean of few elements is uncertain, and that of one is as uncertain as the worst.
        mean_limit = 1 + (_WORST_DEVIATION - 1) / math.sqrt(deviations.size)
        return jnp.maximum(jnp.sqrt(jnp.square(deviations).mean()) / mean_limit, deviations.max() / _WORST_DEVIATION)

    sets = map(jax.device_put, samples.operands)
    return max(float(compare(kernel(*operands), *operands)) for operands in sets)


def _times(call: Call, samples: Samples) -> tuple[float, float]:
    """Returns the seconds of the kernel and of the XLA path, which take turns."""
    operands = samples.operands[0]
    count = min(max(_COPIED_BYTES // sum(operand.nbytes for operand in operands), 1), _MAX_COPIES)
    copies = [[jnp.array(operand) for operand in operands] for _ in range(count)]
    kernel = timing.RepeatedCalls(call.pallas, copies)
    xla = timing.RepeatedCalls(functools.partial(call.xla, **call.params), copies)
    rounds = [(kernel.seconds(), xla.seconds())]
    if rounds[0][1] < 2 * rounds[0][0]:  # A clear win needs no second look.
        rounds += [(kernel.seconds(), xla.seconds()) for _ in range(_ROUNDS - 1)]
    seconds, xla_seconds = map(statistics.median, zip(*rounds, strict=True))
    return seconds, xla_seconds
