"""The two rates of a roofline, and measuring them through JAX."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

_RUNS = 6


class Peak(NamedTuple):
    """The two rates that a roofline compares with.

    Unless you pass your own, they are measured, and are not the hardware's limits. `flops` is then the rate of XLA's
    product of two square matrices: float32 of side 1,536 on a CPU, and else bfloat16 of side 8,192. `bandwidth` is that
    of the fastest of three ways to read 512 MiB. Each is the best of 6 runs. Other kernels, such as int8 ones, can be
    faster.

    Attributes:
      flops: floating-point operations per second.
      bandwidth: bytes of memory traffic per second.
    """

    flops: float
    bandwidth: float


def measure_rates() -> Peak:
    """Returns the rates of the default device, as `Peak` describes them. Each device is measured only once."""
    return _measure(next(iter(jnp.zeros(()).devices())))


@functools.cache
def _measure(device: Any) -> Peak:
    is_cpu = device.platform == "cpu"
    side = 1536 if is_cpu else 8192
    square = jnp.ones((side, side), jnp.float32 if is_cpu else jnp.bfloat16, device=device)
    large = jnp.ones((65536, 2048), jnp.float32, device=device)
    matmul_seconds = _best_seconds(jax.jit(lambda x: x @ x), square)
    # XLA's matrix-vector product is faster on some devices, and its reduction on others.
    reads = (jnp.sum, lambda x: x @ x[0], lambda x: x[:, 0] @ x)
    read_seconds = min(_best_seconds(jax.jit(read), large) for read in reads)
    return Peak(flops=2 * side**3 / matmul_seconds, bandwidth=large.nbytes / read_seconds)


def _best_seconds(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    times = []
    for _ in range(_RUNS):
        start = time.perf_counter()
        fn(x).block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times)
