"""Tracing a function that names a mesh's axes, where the caller has set no mesh or is in no `shard_map`."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType

from jaxaccel.formats import shards, trees
from jaxaccel.tracing import calls

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class MeshContext:
    """The mesh and the `shard_map` that a function needs around it.

    Attributes:
      mesh: the mesh to set, or None to leave the context as it is.
      worker_axes: the axes that its collectives name. It runs on each worker's examples, as with `per_worker=True`.
    """

    mesh: AbstractMesh | None = None
    worker_axes: tuple[str, ...] = ()

    def run_pure(self, fn: Callable[..., Any], frame: calls.Frame, *arrays: Any) -> tuple[Any, dict[int, Any]]:
        """Calls `calls.run_pure` in this context."""
        with jax.sharding.use_abstract_mesh(self.mesh) if self.mesh else contextlib.nullcontext():
            if self.worker_axes:
                return _on_each_worker(fn, frame, arrays, self.worker_axes)
            return calls.run_pure(fn, frame, *arrays)


def trace_with_mesh(trace: Callable[[MeshContext], Result], arguments: Any, one_worker: bool = False) -> Result:
    """Returns the result of `trace` in the first context where it succeeds, starting with the caller's own.

    Args:
      trace: traces the function through `MeshContext.run_pure`.
      arguments: the function's arguments. Unless a mesh is set, the mesh of their shardings is used.
      one_worker: whether an unbound axis has size 1 if there is no mesh at all. Otherwise that is an error.
    """
    # On a mesh without devices the function runs nowhere yet, so it is traced as it will run: with the mesh set.
    planned = next((x for x in _meshes_of(arguments) if isinstance(x, AbstractMesh)), None)
    context = MeshContext(planned if jax.sharding.get_abstract_mesh().empty else None)
    while True:
        try:
            return trace(context)
        except Exception as error:  # without a mesh JAX fails in many ways, and not all of them say so
            mesh = _available_mesh(arguments)
            unbound = re.search(r"unbound axis name: (.+?)\.(?: |$)", str(error), re.IGNORECASE)
            if unbound and unbound[1] not in context.worker_axes:
                context = _with_workers((*context.worker_axes, unbound[1]), mesh, one_worker, error)
            elif mesh and not context.mesh and jax.sharding.get_abstract_mesh().empty:
                context = MeshContext(mesh)
            else:
                raise


def _available_mesh(arguments: Any) -> AbstractMesh | None:
    meshes = [jax.sharding.get_abstract_mesh(), *_meshes_of(arguments)]
    return next((mesh.abstract_mesh for mesh in meshes if not mesh.empty), None)


def _meshes_of(arguments: Any) -> Iterator[Any]:
    trees.check_acyclic(arguments)
    for x in jax.tree.leaves(arguments):
        sharding = None if isinstance(x, jax.core.Tracer) or not trees.is_array(x) else getattr(x, "sharding", None)
        if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty:
            yield sharding.mesh


def _with_workers(axes: tuple[str, ...], mesh: AbstractMesh | None, one_worker: bool, error: Exception) -> MeshContext:
    """Returns the context that binds these axes, or raises if the mesh lacks the last of them."""
    if mesh is None and one_worker:
        mesh = AbstractMesh((1,) * len(axes), axes, axis_types=(AxisType.Auto,) * len(axes))
    if mesh is None:
        raise ValueError(
            f"the function uses a collective over the axis {axes[-1]!r}, and no mesh is in reach; call it under "
            "jax.set_mesh, or give an argument a NamedSharding"
        ) from error
    if axes[-1] not in mesh.axis_names:
        raise ValueError(
            f"the function uses a collective over the axis {axes[-1]!r}, and the mesh has the axes {mesh.axis_names}"
        ) from error
    return MeshContext(mesh, tuple(axis for axis in mesh.axis_names if axis in axes))


def _on_each_worker(
    fn: Callable[..., Any], frame: calls.Frame, arrays: Sequence[Any], axes: tuple[str, ...]
) -> tuple[Any, dict[int, Any]]:
    """Runs `fn` in a `shard_map`. Scalar results and the state are all-reduced, and other results concatenated."""
    batch = _batch(frame, arrays, axes)
    specs = tuple(jax.P(axes) if number in batch else jax.P() for number in range(len(arrays)))
    structure: Any = None
    static_leaves: dict[int, Any] = {}

    def on_worker(*local_arrays: Any) -> tuple[dict[int, Any], dict[int, Any], dict[int, Any]]:
        nonlocal structure
        result, changes = calls.run_pure(fn, frame, *local_arrays)
        leaves, structure = jax.tree.flatten(result)
        static_leaves.update({i: x for i, x in enumerate(leaves) if not trees.is_array(x)})
        scalars = {i: _all_reduced(x, axes) for i, x in enumerate(leaves) if i not in static_leaves and not x.ndim}
        per_example = {i: x for i, x in enumerate(leaves) if i not in static_leaves and x.ndim}
        state = jax.tree.map(lambda x: _all_reduced(x, axes) if jnp.issubdtype(x.dtype, jnp.inexact) else x, changes)
        return scalars, per_example, state

    out_specs = jax.P(), jax.P(axes), jax.P()
    mapped = jax.shard_map(on_worker, in_specs=specs, out_specs=out_specs, axis_names=set(axes), check_vma=False)
    scalars, per_example, changes = mapped(*(_resharded(x, axes, number in batch) for number, x in enumerate(arrays)))
    leaves = [x for _, x in sorted((static_leaves | scalars | per_example).items())]
    return jax.tree.unflatten(structure, leaves), changes


def _all_reduced(x: jax.Array, axes: tuple[str, ...]) -> Any:
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return lax.pmean(x, axes)
    return lax.psum(x, axes) if jnp.issubdtype(x.dtype, jnp.integer) else x


def _batch(frame: calls.Frame, arrays: Sequence[Any], axes: tuple[str, ...]) -> set[int]:
    """Returns the indices of the arrays after the parameters that have as many rows as the first of them."""
    args, kwargs = frame.unflatten(arrays)
    params_and_state = {id(x) for x in trees.flatten([args[0], calls.variables((args, kwargs))])[0]}
    rows = {
        number: x.shape[0] for number, x in enumerate(arrays) if id(x) not in params_and_state and _may_hold_examples(x)
    }
    examples = next(iter(rows.values()), 0)
    workers = math.prod(jax.sharding.get_abstract_mesh().shape[axis] for axis in axes)
    if examples % workers:
        raise ValueError(f"the batch has {examples} examples, which {workers} workers cannot share equally")
    return {number for number, count in rows.items() if count == examples}


def _may_hold_examples(x: Any) -> bool:
    is_raw_key = x.shape == (2,) and x.dtype == jnp.uint32
    return bool(x.shape) and not (trees.is_stored(x) or is_raw_key)


def _resharded(x: Any, axes: tuple[str, ...], is_batch: bool) -> Any:
    """Reshards an input as its spec says, which `shard_map` requires on explicit axes."""
    explicit = tuple(axis for axis in axes if axis in jax.sharding.get_abstract_mesh().explicit_axes)
    if not explicit or trees.is_stored(x):
        return x
    entries = [tuple(a for a in shards.mesh_axes(entry) if a not in axes) for entry in jax.typeof(x).sharding.spec]
    if is_batch:
        entries[:1] = [explicit + (entries[0] if entries else ())]
    return jax.reshard(x, jax.P(*(entry or None for entry in entries)))
