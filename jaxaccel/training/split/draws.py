"""Random numbers for one worker's examples."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.random import threefry2x32_p

from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation

_DRAWS = ("random_bits", "random_gamma", "random_poisson", "raw_bits")


def is_key(x: Any) -> bool:
    """Whether an array or a type holds typed PRNG keys."""
    return bool(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key))


def draws_numbers(eqn: Equation) -> bool:
    """Whether an equation, or any inside it, draws random numbers."""
    return any(e.primitive.name in _DRAWS for e in (eqn, *jaxprs.within(eqn)))


def shares_one_stream(eqn: Equation) -> bool:
    """Whether the equation uses `rbg` keys. For an array of those, JAX draws all numbers from the first."""
    return eqn.primitive.name in (*_DRAWS, "random_fold_in", "random_split") and "rbg" in str(eqn.invars[0].aval.dtype)


def folded(keys: jax.Array, worker: jax.Array) -> jax.Array:
    """Returns each of an array of keys with the worker's index folded in."""
    fold: Callable[[jax.Array], jax.Array] = functools.partial(jax.random.fold_in, data=worker)
    for _ in range(keys.ndim):
        fold = jax.vmap(fold)
    return fold(keys)


def can_draw_part(eqn: Equation, key: Any) -> bool:
    """Whether the equation's bits depend only on the key and their position, as with JAX's default generator."""
    return (
        eqn.primitive.name == "random_bits"
        and key.ndim == 0
        and str(jax.random.key_impl(key)) == "threefry2x32"
        and jax.threefry_partitionable.value
        and eqn.params["bit_width"] <= 32
        and eqn.params.get("num_streams", 1) == 1
        and eqn.params.get("out_sharding") is None
        and math.prod(eqn.params["shape"]) < 2**32
    )


def draw_part(eqn: Equation, key: jax.Array, axis: int, rows: jax.Array) -> jax.Array:
    """Returns the bits that the equation would draw at `rows` along `axis`, and computes no others."""
    full_shape = eqn.params["shape"]
    shape = (*full_shape[:axis], len(rows), *full_shape[axis + 1 :])
    counters = jnp.zeros(shape, jnp.uint32)
    for other, size in enumerate(shape):
        along = rows.astype(jnp.uint32) if other == axis else lax.iota(jnp.uint32, size)
        counters += lax.broadcast_in_dim(along * jnp.uint32(math.prod(full_shape[other + 1 :])), shape, (other,))
    first, second = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(counters), counters)
    bits: jax.Array = (first ^ second).astype(eqn.outvars[0].aval.dtype)
    return bits
