"""The most arithmetic and memory traffic that a device gives through JAX."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp


class Peak(NamedTuple):
    """FLOP/s and bytes/s."""

    flops: float
    bandwidth: float


def measure_peak() -> Peak:
    """Of the default device: a large matmul, in float32 on a CPU and else in bfloat16, and a read of 512 MiB."""
    return _measure(next(iter(jnp.zeros(()).devices())))


@functools.cache
def _measure(device: Any) -> Peak:
    side, dtype = (1536, jnp.float32) if device.platform == "cpu" else (8192, jnp.bfloat16)
    square, wide = jnp.ones((side, side), dtype, device=device), jnp.ones((65536, 2048), jnp.float32, device=device)
    # XLA's matrix-vector product is faster on some devices, and its reduction on others.
    reads = (_best(jax.jit(read), wide) for read in (jnp.sum, lambda x: x @ x[0], lambda x: x[:, 0] @ x))
    return Peak(2 * side**3 / _best(jax.jit(lambda x: x @ x), square), wide.nbytes / min(reads))


def _best(fn: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        fn(x).block_until_ready()
        times.append(time.perf_counter() - start)
    return min(times)
