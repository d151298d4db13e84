"""One value from the workers' own, as near as may be to what one device would give for the whole batch."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxaccel.training.workers import Workers


def is_key(x: Any) -> bool:
    return bool(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))


def returned(x: jax.Array, workers: Workers) -> jax.Array:
    """The mean of floats, the sum of integers, and the first worker's key."""
    if is_key(x):
        data = workers.sum(jnp.where(workers.index == 0, jax.random.key_data(x), 0))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    if x.dtype == bool:
        raise TypeError("a boolean result differs between workers; return it as a float, to get its mean")
    return workers.mean(x) if jnp.issubdtype(x.dtype, jnp.inexact) else workers.sum(x)


def state(variable: nnx.Variable[Any], new: jax.Array, old: jax.Array, differs: bool, workers: Workers) -> jax.Array:
    """For a variable that the call has set."""
    if isinstance(variable, nnx.metrics.MetricState) or (differs and jnp.issubdtype(new.dtype, jnp.integer)):
        return old + workers.sum(new - old)
    mean = returned(new, workers) if differs else new
    # The optimizer will skip a step with NaN or Inf, and running statistics would never recover from it.
    return jnp.where(jnp.isfinite(mean), mean, old) if isinstance(variable, nnx.BatchStat) else mean
