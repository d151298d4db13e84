"""Adapting an optimizer state that was saved with another number of workers.

Each new worker starts from the mean of the saved workers' values. That mean is the update that is still pending, so
none of it is lost.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxaccel.training.workers import Workers


def resize_state(state: Any, workers: Workers, *fields: str) -> Any:
    """Returns a state that was saved with any number of workers as a state for `workers`.

    Args:
      state: a `CompressionState` or a `LocalState`.
      workers: the workers of the current run.
      *fields: the names of the fields that have a worker axis. The last one shows the saved number of workers.
    """
    if workers.mesh is None:
        return state
    fits = all(len(x) == workers.count for x in jax.tree.leaves(getattr(state, fields[-1])))
    # Without error feedback, only the mesh that a state is on shows the number.
    if fits and not _has_other_worker_count(state.step, workers):
        return state
    state = jax.tree.map(functools.partial(_move_to_mesh, workers=workers), state)
    return state._replace(**{field: resize_worker_axis(getattr(state, field), workers) for field in fields})


def resize_worker_axis(tree: Any, workers: Workers) -> Any:
    """Returns a tree whose leaves have one entry for each of `workers`, with the same mean as before."""
    if workers.mesh is None:
        return tree

    def resize(x: Any) -> Any:
        # A scalar from `optax.tree.set` has no worker axis yet.
        if jnp.ndim(x) == 0 or len(x) == workers.count:
            return x
        return workers.copy_per_worker(_merge_workers(x, workers))

    return jax.tree.map(resize, tree)


def _has_other_worker_count(x: Any, workers: Workers) -> bool:
    """Whether an array is still on a mesh with another number of workers."""
    if isinstance(x, jax.core.Tracer) or not isinstance(getattr(x, "sharding", None), NamedSharding):
        return False
    return bool(x.sharding.mesh.shape.get(workers.axis, workers.count) != workers.count)


def _merge_workers(x: Any, workers: Workers) -> jax.Array:
    """Returns the mean over the worker axis. Counters, keys and values on which all agree are the first worker's."""

    def merge(x: jax.Array) -> jax.Array:
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return x[0]
        return jnp.where((x == x[:1]).all(axis=0), x[0], x.mean(axis=0))

    x = _move_to_mesh(x, workers)
    sharding = workers.sharding_within_worker(x, drop=1)
    if not (explicit := jax.typeof(x).sharding.mesh.explicit_axes):
        return merge(x)
    return jax.sharding.auto_axes(merge, axes=explicit, out_sharding=sharding)(x)


def _move_to_mesh(x: Any, workers: Workers) -> Any:
    """Returns an array from the host or from another mesh on the workers' mesh, and any other leaf as it is."""
    if isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array | np.ndarray):
        return x
    is_on_mesh = getattr(getattr(x, "sharding", None), "mesh", None) == workers.mesh
    return x if is_on_mesh else jax.device_put(x, workers.sharding_within_worker(x))
