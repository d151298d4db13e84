"""The workers of a data-parallel run: the devices along one axis, each with values of its own."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding

from jaxaccel.formats import trees

STATIC = "under optax.inject_hyperparams, name it in static_args"


@dataclasses.dataclass(frozen=True)
class Workers:
    """With a mesh, what differs between workers has a leading axis outside `run`. With only an axis, the caller is
    in a `shard_map` already. With neither, there is one worker.

    Attributes:
      given_index: this worker's number, inside a further `shard_map`, where JAX cannot ask for it.
    """

    mesh: Mesh | None
    axis: str | None
    given_index: jax.Array | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, mesh: Mesh | None, axis_name: str | None) -> "Workers":
        if axis_name is not None and not isinstance(axis_name, str):
            raise TypeError(f"axis_name must be the name of one mesh axis, not {axis_name!r}")
        if mesh is None:
            return cls(None, axis_name)
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a static jax.sharding.Mesh, not a {type(mesh).__name__}; {STATIC}")
        axis = axis_name or (mesh.axis_names[0] if len(mesh.axis_names) == 1 else "data")
        if axis not in mesh.axis_names:
            raise ValueError(f"the mesh has the axes {mesh.axis_names} and none is {axis!r}; give axis_name=")
        return cls(mesh, axis)

    @property
    def count(self) -> int:
        if self.mesh is not None:
            return int(self.mesh.shape[self.axis])
        return 1 if self.axis is None else int(lax.axis_size(self.axis))

    @property
    def index(self) -> jax.Array:
        if self.given_index is not None:
            return self.given_index
        return jnp.int32(0) if self.axis is None else lax.axis_index(self.axis)

    def sum(self, tree: Any) -> Any:
        return tree if self.axis is None else lax.psum(tree, self.axis)

    def mean(self, tree: Any) -> Any:
        return self.sum(jax.tree.map(lambda x: x / self.count, tree))

    def gather(self, x: jax.Array) -> jax.Array:
        return (
            x[None]
            if self.axis is None
            else lax.all_gather(x, self.axis, to="invarying" if self.varies(x) else "varying")
        )

    def varies(self, x: Any) -> bool:
        return self.axis in jax.typeof(x).manual_axis_type.varying

    def agreed(self, counter: jax.Array) -> jax.Array:
        """A counter that is equal everywhere, in a type that says so even if the caller keeps one for each worker."""
        return lax.pmax(counter, self.axis) if self.varies(counter) else counter

    def like(self, new: Any, old: Any) -> Any:
        """`new` in the types of `old`, as branches and loops need."""

        def one(x: jax.Array, like: Any) -> jax.Array:
            x = jnp.asarray(x).astype(jax.typeof(like).dtype)
            return lax.pcast(x, self.axis, to="varying") if self.varies(like) and not self.varies(x) else x

        return jax.tree.map(one, new, old)

    def own(self, tree: Any) -> Any:
        """In the type of values that differ between workers, where `shard_map` keeps such types."""
        if self.axis not in jax.sharding.get_abstract_mesh().manual_axes or not self.varies(self.index):
            return tree
        return jax.tree.map(lambda x: x if self.varies(x) else lax.pcast(x, self.axis, to="varying"), tree)

    def copies(self, x: jax.Array) -> jax.Array:
        """`x` for each worker."""
        if self.mesh is None:
            return self.own(x)
        sharding = self._sharding(x)
        return _spread(sharding.update(spec=jax.P(self.axis, *sharding.spec)), (self.count,))(x)

    def type_of_one(self, x: jax.Array) -> jax.ShapeDtypeStruct:
        """Returns the type of one worker's entry of `x`."""
        return jax.ShapeDtypeStruct(x.shape[1:], x.dtype, sharding=self._sharding(x, drop=1))

    def resized(self, tree: Any) -> Any:
        """Returns the state of any number of workers as that of these. What is pending, their mean, stays the same."""
        if self.mesh is None:
            return tree

        def resized(x: Any) -> Any:
            # A scalar from `optax.tree.set` has no axis of workers yet.
            return x if jnp.ndim(x) == 0 or len(x) == self.count else self.copies(self._merged(x))

        return jax.tree.map(resized, tree)

    def were_others(self, x: Any) -> bool:
        """Whether an array is still on a mesh with another number of workers."""
        if isinstance(x, jax.core.Tracer) or not isinstance(getattr(x, "sharding", None), NamedSharding):
            return False
        return bool(x.sharding.mesh.shape.get(self.axis, self.count) != self.count)

    def _merged(self, x: Any) -> jax.Array:
        """Returns the workers' mean. Of counters, keys and values on which all agree, it returns the first worker's."""

        def merged(x: jax.Array) -> jax.Array:
            if not jnp.issubdtype(x.dtype, jnp.inexact):
                return x[0]
            return jnp.where((x == x[:1]).all(axis=0), x[0], x.mean(axis=0))

        x = self.brought(x)
        sharding = self._sharding(x, drop=1)
        if not (explicit := jax.typeof(x).sharding.mesh.explicit_axes):
            return merged(x)
        return jax.sharding.auto_axes(merged, axes=explicit, out_sharding=sharding)(x)

    def replicated(self, x: jax.Array) -> jax.Array:
        return x if self.mesh is None else _spread(self._sharding(x))(x)

    def placed(self, x: Any) -> Any:
        """An array that is not on the mesh yet, replicated there. A step would else compile again for its result."""
        if self.mesh is None or trees.is_packed(x) or isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
            return x
        return x if isinstance(getattr(x, "sharding", None), NamedSharding) else self.replicated(x)

    def brought(self, x: Any) -> Any:
        """An array from the host or from another mesh, on this one."""
        if self.mesh is None or isinstance(x, jax.core.Tracer) or not isinstance(x, jax.Array | np.ndarray):
            return x
        is_here = getattr(getattr(x, "sharding", None), "mesh", None) == self.mesh
        return x if is_here else jax.device_put(x, self._sharding(x))

    def splits(self, x: Any) -> bool:
        """Whether each worker holds only a part of `x`."""
        return self.mesh is not None and self.count > 1 and self.axis in jax.tree.leaves(spec_of(x))

    def gathers(self, x: Any) -> bool:
        """Whether `run` gathers `x`. On a mesh with automatic axes, a `shard_map` keeps no explicit axis sharded."""
        if self.mesh is None or not self.mesh.auto_axes:
            return False
        axes = jax.tree.leaves(tuple(self._sharding(x).spec))
        return any(axis in self.mesh.explicit_axes and self.mesh.shape[axis] > 1 for axis in axes)

    def run(self, fn: Callable[[Any, Any], tuple[Any, Any]], shared: Any, split: Any) -> tuple[Any, Any]:
        """`fn(shared, split)` on each worker, which gets a part of the leading axes of `split` and gives one back.

        The other axes of the mesh stay sharded.
        """
        assert self.mesh is not None
        if self.axis in self.mesh.explicit_axes:
            shared = jax.tree.map(lambda x: jax.reshard(x, self._sharding(x)), shared)
            split = jax.tree.map(lambda x: jax.reshard(x, self._split(x)), split)
        specs = jax.P(), jax.P(self.axis)
        # Unchecked, gradients stay on their worker, and a model's loops need not declare their carry as varying.
        mapped = jax.shard_map(
            fn, mesh=self.mesh, in_specs=specs, out_specs=specs, axis_names={self.axis}, check_vma=False
        )
        return mapped(shared, split)

    def each(self, fn: Callable[[Any, Any], tuple[Any, Any]], shared: Any, own: Any) -> tuple[Any, Any]:
        """`run`, for values that have a worker axis outside and none inside."""
        if self.mesh is None:
            return fn(shared, own)

        def squeezed(shared: Any, own: Any) -> tuple[Any, Any]:
            shared, own = fn(shared, jax.tree.map(lambda x: x[0], own))
            return shared, jax.tree.map(lambda x: x[None], own)

        return self.run(squeezed, shared, own)

    def _sharding(self, x: Any, drop: int = 0) -> NamedSharding:
        """As `x` is sharded over the other axes, without its first `drop` dimensions."""
        assert self.mesh is not None
        others = set(self.mesh.axis_names) - {self.axis}
        entries = (tuple(axis for axis in jax.tree.leaves(entry) if axis in others) for entry in spec_of(x)[drop:])
        return NamedSharding(self.mesh, jax.P(*(axes or None for axes in entries)))

    def _split(self, x: Any) -> NamedSharding:
        """With the first dimension sharded over the workers, and within each over the axes that it has now."""
        sharding = self._sharding(x)
        first, *rest = tuple(sharding.spec) or (None,)
        return sharding.update(spec=jax.P((self.axis, *jax.tree.leaves(first)), *rest))


def without_axis(spec: jax.P, axis: str) -> jax.P:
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
def _spread(sharding: NamedSharding, leading: tuple[int, ...] = ()) -> Callable[[Any], jax.Array]:
    """Jitted, so that no device ever holds more than its own part."""
    return jax.jit(lambda x: jnp.broadcast_to(x, (*leading, *jnp.shape(x))), out_shardings=sharding)


def freely(fn: Callable[..., Any], like: Any) -> Callable[..., Any]:
    """`fn`, with the sharding of its own steps left to XLA. Its result is sharded as `like` is."""
    shardings = jax.tree.map(lambda x: jax.typeof(x).sharding, like)
    mesh = next((s.mesh for s in jax.tree.leaves(shardings) if s.mesh.explicit_axes), None)
    if mesh is None:
        return fn
    shardings = jax.tree.map(lambda s: NamedSharding(mesh, s.spec), shardings)
    return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=shardings)


def all_finite(tree: Any) -> jax.Array:
    return jnp.all(jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)], bool))


def select(condition: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), new, old)
