"""Cutting, resizing and inventing the arrays of a batch, on the host where possible and keeping their sharding."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxaccel.formats import shards


def array_module(arrays: Sequence[Any]) -> Any:
    """Returns NumPy if the arrays are in host memory, since JAX would compile for each new length, and else `jnp`."""
    on_host = all(not isinstance(x, jax.core.Tracer) and isinstance(x.dtype, np.dtype) for x in arrays)
    return np if on_host and jax.default_backend() == "cpu" else jnp


def gathered(x: Any) -> Any:
    """Returns `x` unsharded, as an array of its `array_module`, so that it can be sliced anywhere."""
    return shards.on_host(x) if array_module([x]) is np else shards.unsharded(jnp.asarray(x))


def first_rows(x: Any, axis: int, rows: int) -> Any:
    """Returns the first `rows` entries of `x` along `axis`."""
    return gathered(x)[(slice(None),) * axis + (slice(rows),)]


def mesh_sharding(x: Any, shape: Sequence[int] | None = None) -> jax.NamedSharding | None:
    """Returns an array's sharding if it is on a mesh, without the entries that do not divide the axes of `shape`."""
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    if not isinstance(sharding, jax.NamedSharding) or sharding.mesh.empty:
        return None
    pairs = zip(x.shape if shape is None else shape, sharding.spec, strict=False)
    entries = [None if size % shards.device_count(sharding.mesh, entry) else entry for size, entry in pairs]
    return sharding.update(spec=jax.P(*entries))


def sharded_like(x: Any, like: Any) -> Any:
    """Returns `x` with the sharding of `like`, as far as its shape allows."""
    sharding = mesh_sharding(like, x.shape)
    if sharding is None:
        return x
    if isinstance(x, jax.core.Tracer) or not isinstance(sharding.mesh, jax.sharding.Mesh):
        return shards.with_sharding(x, sharding, automatic=False) if sharding.mesh.explicit_axes else x
    return jax.device_put(x, sharding)


def resized(x: Any, axis: int, rows: int) -> jax.ShapeDtypeStruct:
    """Returns the type that `x` would have with `rows` entries along `axis`."""
    shape = (*x.shape[:axis], rows, *x.shape[axis + 1 :])
    if isinstance(x, jax.ShapeDtypeStruct):
        return x.update(shape=shape, sharding=mesh_sharding(x, shape) or x.sharding)
    return jax.ShapeDtypeStruct(shape, x.dtype, sharding=mesh_sharding(x, shape))


def with_values(x: Any, random: np.random.Generator) -> Any:
    """Returns a random array for a `ShapeDtypeStruct`, and anything else unchanged."""
    if not isinstance(x, jax.ShapeDtypeStruct):
        return x
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    values = random.random(x.shape) if is_float else random.integers(0, 2, x.shape)
    return sharded_like(values.astype(x.dtype), x)


def perturbed(x: Any, axis: int, rows: int, random: np.random.Generator) -> Any:
    """Returns `rows` rows that differ from each other, with values near those of `x` so that they are still valid."""
    x = jnp.take(gathered(x), np.arange(rows) % x.shape[axis], axis)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    x = shards.on_host(x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        scaled = x * random.uniform(0.5, 1, x.shape)
        return (scaled if x.any() else random.random(x.shape)).astype(x.dtype)
    values = np.unique(x)
    return random.choice(values if len(values) > 1 else np.array([0, 1, *values], x.dtype), x.shape)
