"""The workers of a data-parallel run: the devices along one axis, each with values of its own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, NamedSharding

from jaxaccel.formats import trees

STATIC_ARGS_HINT = "under optax.inject_hyperparams, name it in static_args"
"""The end of the message for an argument that must not be traced."""


@dataclasses.dataclass(frozen=True)
class Workers:
    """The workers of a run, and the collectives among them.

    There are three cases. With a mesh, a value that differs between workers has a leading worker axis outside `run`.
    With only an axis, the caller is inside a `shard_map` already. With neither, there is one worker.

    Attributes:
      mesh: the devices, or None.
      axis: the name of the mesh axis along which the workers lie, or None.
      given_index: this worker's index, inside a nested `shard_map`, where JAX cannot ask for it.
    """

    mesh: Mesh | None
    axis: str | None
    given_index: jax.Array | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, mesh: Mesh | None, axis_name: str | None) -> "Workers":
        """Checks a user's `mesh` and `axis_name`. The default axis is the mesh's only one, or else `"data"`."""
        if axis_name is not None and not isinstance(axis_name, str):
            raise TypeError(f"axis_name must be the name of one mesh axis, not {axis_name!r}")
        if mesh is None:
            return cls(None, axis_name)
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a static jax.sharding.Mesh, not a {type(mesh).__name__}; {STATIC_ARGS_HINT}")
        axis = axis_name or (mesh.axis_names[0] if len(mesh.axis_names) == 1 else "data")
        if axis not in mesh.axis_names:
            raise ValueError(f"the mesh has the axes {mesh.axis_names} and none is {axis!r}; give axis_name=")
        return cls(mesh, axis)

    @property
    def count(self) -> int:
        """The number of workers."""
        if self.mesh is not None:
            return int(self.mesh.shape[self.axis])
        return 1 if self.axis is None else int(lax.axis_size(self.axis))

    @property
    def index(self) -> jax.Array:
        """This worker's index, from 0."""
        if self.given_index is not None:
            return self.given_index
        return jnp.int32(0) if self.axis is None else lax.axis_index(self.axis)

    def sum(self, tree: Any) -> Any:
        """Returns the sum of each leaf over the workers."""
        return tree if self.axis is None else lax.psum(tree, self.axis)

    def mean(self, tree: Any) -> Any:
        """Returns the mean of each leaf over the workers."""
        return self.sum(jax.tree.map(lambda x: x / self.count, tree))

    def gather(self, x: jax.Array) -> jax.Array:
        """Returns every worker's `x`, stacked along a new leading axis."""
        if self.axis is None:
            return x[None]
        return lax.all_gather(x, self.axis, to="invarying" if self.varies(x) else "varying")

    def varies(self, x: Any) -> bool:
        """Whether the type of `x` says that it may differ between workers."""
        return self.axis in jax.typeof(x).manual_axis_type.varying

    def as_invariant(self, counter: jax.Array) -> jax.Array:
        """Returns a counter that is equal on all workers, typed as such even if the caller keeps one for each."""
        return lax.pmax(counter, self.axis) if self.varies(counter) else counter

    def cast_like(self, new: Any, old: Any) -> Any:
        """Returns `new` with the dtypes and varying axes of `old`, as branches and loops require."""

        def cast(x: jax.Array, like: Any) -> jax.Array:
            x = jnp.asarray(x).astype(jax.typeof(like).dtype)
            return lax.pcast(x, self.axis, to="varying") if self.varies(like) and not self.varies(x) else x

        return jax.tree.map(cast, new, old)

    def as_varying(self, tree: Any) -> Any:
        """Returns the tree typed as varying over the workers, if the enclosing `shard_map` tracks such types."""
        if self.axis not in jax.sharding.get_abstract_mesh().manual_axes or not self.varies(self.index):
            return tree
        return jax.tree.map(lambda x: x if self.varies(x) else lax.pcast(x, self.axis, to="varying"), tree)

    def copy_per_worker(self, x: jax.Array) -> jax.Array:
        """Returns a copy of `x` for each worker. With a mesh, the copies lie along a new leading axis."""
        if self.mesh is None:
            return self.as_varying(x)
        sharding = self.sharding_within_worker(x)
        return _jitted_broadcast(sharding.update(spec=jax.P(self.axis, *sharding.spec)), (self.count,))(x)

    def type_per_worker(self, x: jax.Array) -> jax.ShapeDtypeStruct:
        """Returns the type of one worker's entry of `x`."""
        return jax.ShapeDtypeStruct(x.shape[1:], x.dtype, sharding=self.sharding_within_worker(x, drop=1))

    def replicated(self, x: jax.Array) -> jax.Array:
        """Returns `x` replicated over the workers. It keeps its sharding over the mesh's other axes."""
        return x if self.mesh is None else _jitted_broadcast(self.sharding_within_worker(x))(x)

    def placed(self, x: Any) -> Any:
        """Replicates an array that is not on the mesh yet. Otherwise a step would compile again for its result."""
        if self.mesh is None or trees.is_packed(x) or isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
            return x
        return x if isinstance(getattr(x, "sharding", None), NamedSharding) else self.replicated(x)

    def splits(self, x: Any) -> bool:
        """Whether `x` is sharded over the workers' axis."""
        return self.mesh is not None and self.count > 1 and self.axis in jax.tree.leaves(spec_of(x))

    def would_gather(self, x: Any) -> bool:
        """Whether `run` gathers `x`. On a mesh with automatic axes, a `shard_map` keeps no explicit axis sharded."""
        if self.mesh is None or not self.mesh.auto_axes:
            return False
        axes = jax.tree.leaves(tuple(self.sharding_within_worker(x).spec))
        return any(axis in self.mesh.explicit_axes and self.mesh.shape[axis] > 1 for axis in axes)

    def run(self, fn: Callable[[Any, Any], tuple[Any, Any]], shared: Any, split: Any) -> tuple[Any, Any]:
        """Runs `fn(shared, split)` on each worker, in a `shard_map` that leaves the mesh's other axes sharded.

        Each worker gets all of `shared`, and its own slice of `split` along the leading axes. The first result of `fn`
        must be the same on all workers. The second is concatenated along its leading axes.
        """
        assert self.mesh is not None
        if self.axis in self.mesh.explicit_axes:
            shared = jax.tree.map(lambda x: jax.reshard(x, self.sharding_within_worker(x)), shared)
            split = jax.tree.map(lambda x: jax.reshard(x, self._sharding_across_workers(x)), split)
        specs = jax.P(), jax.P(self.axis)
        # Unchecked, gradients stay on their worker, and a model's loops need not declare their carry as varying.
        mapped = jax.shard_map(
            fn, mesh=self.mesh, in_specs=specs, out_specs=specs, axis_names={self.axis}, check_vma=False
        )
        return mapped(shared, split)

    def run_unstacked(self, fn: Callable[[Any, Any], tuple[Any, Any]], shared: Any, stacked: Any) -> tuple[Any, Any]:
        """Like `run`, but the leaves of `stacked` and of the second result have no worker axis inside `fn`."""
        if self.mesh is None:
            return fn(shared, stacked)

        def squeezed(shared: Any, stacked: Any) -> tuple[Any, Any]:
            shared, stacked = fn(shared, jax.tree.map(lambda x: x[0], stacked))
            return shared, jax.tree.map(lambda x: x[None], stacked)

        return self.run(squeezed, shared, stacked)

    def sharding_within_worker(self, x: Any, drop: int = 0) -> NamedSharding:
        """Returns the sharding of `x` over the mesh's other axes, without its first `drop` dimensions."""
        assert self.mesh is not None
        others = set(self.mesh.axis_names) - {self.axis}
        entries = (tuple(axis for axis in jax.tree.leaves(entry) if axis in others) for entry in spec_of(x)[drop:])
        return NamedSharding(self.mesh, jax.P(*(axes or None for axes in entries)))

    def _sharding_across_workers(self, x: Any) -> NamedSharding:
        """Returns the sharding of `x` with its first dimension also sharded over the workers, as the major axis."""
        sharding = self.sharding_within_worker(x)
        first, *rest = tuple(sharding.spec) or (None,)
        return sharding.update(spec=jax.P((self.axis, *jax.tree.leaves(first)), *rest))


def without_axis(spec: jax.P, axis: str) -> jax.P:
    """Returns a `PartitionSpec` with every mention of one mesh axis removed."""

    def kept(entry: Any) -> Any:
        if entry is jax.P.UNCONSTRAINED:
            return entry
        return tuple(name for name in jax.tree.leaves(entry) if name != axis) or None

    partitions = [kept(entry) for entry in spec.partitions]
    return jax.P(*partitions, unreduced=spec.unreduced - {axis}, reduced=spec.reduced - {axis})


def spec_of(x: Any) -> tuple[Any, ...]:
    """Returns the entries of an array's `PartitionSpec`. A traced array shows only its explicit axes."""
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return tuple(getattr(sharding, "spec", ()))


@functools.lru_cache(256)
def _jitted_broadcast(sharding: NamedSharding, leading: tuple[int, ...] = ()) -> Callable[[Any], jax.Array]:
    """Returns a broadcast into a sharding. It is jitted, so that no device ever holds more than its own shard."""
    return jax.jit(lambda x: jnp.broadcast_to(x, (*leading, *jnp.shape(x))), out_shardings=sharding)


def auto_sharded(fn: Callable[..., Any], like: Any) -> Callable[..., Any]:
    """Returns `fn` with the shardings of its operations left to XLA. Its result is sharded as `like` is."""
    shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, like)
    mesh = next((s.mesh for s in jax.tree.leaves(shardings) if s.mesh.explicit_axes), None)
    if mesh is None:
        return fn
    shardings = jax.tree.map(lambda s: NamedSharding(mesh, s.spec), shardings)
    return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=shardings)


def all_finite(tree: Any) -> jax.Array:
    """Returns whether no leaf holds NaN or Inf, as a scalar array."""
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)], bool))


def select(condition: jax.Array, new: Any, old: Any) -> Any:
    """Returns the tree `new` if the scalar `condition` holds, and else `old`."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
