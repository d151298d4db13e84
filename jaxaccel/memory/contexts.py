"""How the arguments of a call are sharded, as far as their types and the mesh around the call tell."""

import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxaccel.memory import shards
from jaxaccel.tracing import calls
from jaxaccel.training.split.batch import find_batch
from jaxaccel.training.workers import Workers


def shape_of(x: Any) -> jax.ShapeDtypeStruct:
    """Returns the shape of an example, with its sharding on a mesh."""
    aval = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    if isinstance(x, jax.core.Tracer):
        return sharded_like(aval, None)
    sharding = getattr(x, "sharding", None)
    named = sharding if isinstance(sharding, jax.NamedSharding) else None
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=named)


def sharded_like(aval: Any, like: jax.ShapeDtypeStruct | None) -> jax.ShapeDtypeStruct:
    """Returns the shape of a tracer. Under automatic mesh axes its type has no sharding, so it gets the example's."""
    sharding = aval.sharding if shards.split_of(aval.sharding) else None
    if like is not None and like.sharding is not None and like.ndim == aval.ndim:
        mesh = like.sharding.mesh
        divides = all(aval.shape[axis] % size == 0 for (_, size), axis in shards.split_of(like.sharding).items())
        if mesh.abstract_mesh == aval.sharding.mesh and (sharding or mesh.explicit_axes):
            sharding = jax.NamedSharding(mesh, aval.sharding.spec)
        elif mesh.abstract_mesh == aval.sharding.mesh and divides:
            sharding = like.sharding
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)


def is_split_as_much(avals: Sequence[Any], shapes: Sequence[jax.ShapeDtypeStruct]) -> bool:
    """Returns whether the arguments are still split over the explicit mesh axes that `shapes` were planned with."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return all(
        shards.split_of(aval.sharding).get((name, size)) == axis
        for aval, x in zip(avals, shapes, strict=True)
        for (name, size), axis in shards.split_of(x.sharding).items()
        if name in x.sharding.mesh.explicit_axes and name not in manual
    )


def worker_count(avals: Sequence[Any]) -> int:
    """Returns how many workers may share these arguments.

    `worker_value_and_grad` traces a loss for the whole batch, inside a `shard_map` with `check_vma=False`.
    """
    mesh = jax.sharding.get_abstract_mesh()
    is_checked = any(x.manual_axis_type.varying for x in avals)
    return 1 if is_checked else math.prod(mesh.shape[name] for name in mesh.manual_axes)


def is_whole_batch(avals: Sequence[Any], example: Sequence[jax.ShapeDtypeStruct]) -> bool:
    """Returns whether these arguments are the whole batch of which `example` is one worker's share."""
    count = worker_count(avals)
    if count == 1 or len(avals) != len(example):
        return False
    pairs = list(zip(avals, example, strict=True))
    differing = [(aval.shape, x.shape) for aval, x in pairs if aval.shape != x.shape]
    is_scaled = all(share and whole == (count * share[0], *share[1:]) for whole, share in differing)
    return bool(differing) and is_scaled and all(aval.dtype == x.dtype for aval, x in pairs)


def worker_shapes(frame: calls.Frame, arrays: list[Any], team: Workers, replicated: calls.Statics) -> list[Any]:
    """Returns the shapes of a call's arrays on one worker, which gets the `replicated` arguments whole."""
    batch = find_batch(frame, arrays, replicated, team.count)

    def per_worker(x: Any, divisor: int) -> jax.ShapeDtypeStruct:
        aval = jax.typeof(x)
        shape = (aval.shape[0] // divisor, *aval.shape[1:]) if aval.ndim else ()
        spec = [
            tuple(name for name in jax.tree.leaves(names) if name != team.axis) or None for names in aval.sharding.spec
        ]
        sharding = jax.NamedSharding(team.mesh, jax.P(*spec)) if team.mesh and any(spec) else None
        return jax.ShapeDtypeStruct(shape, aval.dtype, weak_type=aval.weak_type, sharding=sharding)

    return [
        per_worker(x, team.count) if number in batch else jax.tree.map(lambda leaf: per_worker(leaf, 1), x)
        for number, x in enumerate(arrays)
    ]
