"""The devices of one worker, along the mesh's other axes, and the shard that each of them holds of a parameter."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jaxaccel.formats.sizes import ceil_div
from jaxaccel.training.workers import Workers, auto_sharded, spec_of

Shape = tuple[int, ...]
Axes = tuple[str, ...]
Spec = tuple[Axes, ...]
"""For each dimension of an array, the mesh axes that it is sharded over."""

_SEEN: dict[tuple[Any, str, Shape], Spec] = {}
"""The sharding that a parameter was last seen with, by mesh, path and shape.

A traced array does not show its `Auto` axes. Any other spec gives a right result too, but moves data inside the site.
"""


def note_shardings(workers: Workers, parameters: Mapping[str, Any]) -> None:
    """Records the shardings of concrete parameters, so that a traced step can look them up."""
    if workers.mesh is None or not workers.mesh.auto_axes:
        return
    for path, x in parameters.items():
        if not isinstance(x, jax.core.Tracer) and isinstance(getattr(x, "sharding", None), NamedSharding):
            _SEEN[workers.mesh, path, x.shape] = _axes_by_dimension(x)


@dataclasses.dataclass(frozen=True)
class Site:
    """The devices that make up one worker, when the mesh has axes for FSDP or tensor parallelism too.

    Attributes:
      workers: all the sites. A device exchanges only with the devices at its own position in the other sites.
      sizes: the sizes of the mesh's other axes. It is empty without a mesh, or on a mesh with a single axis.
    """

    workers: Workers
    sizes: Mapping[str, int]

    @classmethod
    def of(cls, workers: Workers) -> "Site":
        """Returns the site of each of these workers."""
        shape = {} if workers.mesh is None else workers.mesh.shape
        return cls(workers, {axis: size for axis, size in shape.items() if axis != workers.axis})

    def count(self, axes: Axes) -> int:
        """Returns the number of devices along some of the site's axes."""
        return math.prod(self.sizes[axis] for axis in axes)

    def shard_shape(self, shape: Shape, spec: Spec) -> Shape:
        """Returns the shape of one device's shard of an array."""
        return tuple(size // self.count(axes) for size, axes in zip(shape, spec, strict=True))

    def replicated_axes(self, spec: Spec) -> Axes:
        """Returns the axes along which devices hold the same shard."""
        return tuple(axis for axis in self.sizes if not any(axis in axes for axes in spec))

    def spec(self, path: str, x: Any) -> Spec:
        """Returns how one worker's value for a parameter is sharded. If that is unknown, it picks a valid sharding."""
        mesh = self.workers.mesh
        if mesh is None:
            return ((),) * x.ndim
        explicit = [axis for axis in mesh.explicit_axes if axis in self.sizes]
        auto = [axis for axis in mesh.auto_axes if axis in self.sizes]
        spec = [tuple(axis for axis in axes if axis in explicit) for axes in _axes_by_dimension(x)]
        if (seen := _SEEN.get((mesh, path, x.shape))) is not None:
            choices = [(axis, [dimension]) for dimension, axes in enumerate(seen) for axis in axes if axis in auto]
        else:
            largest_first = sorted(range(x.ndim), key=lambda dimension: -x.shape[dimension])
            choices = [(axis, largest_first) for axis in auto if x.ndim > 1]
        for axis, dimensions in choices:
            divisible = [d for d in dimensions if x.shape[d] % self.count((*spec[d], axis)) == 0]
            if divisible:
                spec[divisible[0]] += (axis,)
        return tuple(spec)

    def on_shards(
        self, fn: Callable[..., Any], specs: Mapping[str, Spec], values: dict[str, jax.Array], shared: Any
    ) -> Any:
        """Calls `fn(workers, values, shared)` on each device, with that device's shards of the values.

        Returns:
          The results of `fn`: two dictionaries like `values`, and a third result that is the same on all devices.
        """
        if not self.sizes:
            return auto_sharded(lambda *arrays: fn(self.workers, *arrays), like=(values, values, shared[0]))(
                values, shared
            )

        def on_device(values: Any, shared: Any, index: jax.Array) -> Any:
            return fn(dataclasses.replace(self.workers, given_index=index), values, shared)

        partitions = {path: jax.P(*(axes or None for axes in specs[path])) for path in values}
        mapped = jax.shard_map(
            on_device,
            in_specs=(partitions, jax.P(), jax.P()),
            out_specs=(partitions, partitions, jax.P()),
            axis_names=set(self.sizes),
            check_vma=False,
        )
        explicit = jax.sharding.get_abstract_mesh().explicit_axes
        if not explicit:
            return mapped(values, shared, self.workers.index)
        typed = {p: jax.P(*(tuple(a for a in axes if a in explicit) or None for axes in specs[p])) for p in values}
        means, errors, state = mapped(jax.reshard(values, typed), shared, self.workers.index)
        types = {path: jax.typeof(x).sharding for path, x in values.items()}
        return jax.reshard(means, types), jax.reshard(errors, types), state

    # These run inside `on_shards`.

    def gather(self, x: jax.Array, spec: Spec) -> jax.Array:
        """Returns the whole of a small array, from each device's shard."""
        for dimension, axes in enumerate(spec):
            x = lax.all_gather(x, axes, axis=dimension, tiled=True) if axes else x
        return x

    def shard(self, x: jax.Array, spec: Spec) -> jax.Array:
        """Returns this device's shard of a whole array."""
        for dimension, axes in enumerate(spec):
            size = x.shape[dimension] // self.count(axes)
            x = lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * size, size, dimension) if axes else x
        return x

    def sum(self, x: jax.Array, axes: Axes) -> jax.Array:
        """Returns the sum over the devices along some of the site's axes."""
        return lax.psum(x, axes) if axes else x

    def mean(self, x: jax.Array, spec: Spec) -> jax.Array:
        """Returns the workers' mean of a shard. Devices that hold the same shard each send a part of it."""
        replicated = self.replicated_axes(spec)
        count = self.count(replicated)
        if count == 1:
            return jnp.asarray(self.workers.mean(x))
        padded = jnp.pad(x.reshape(-1), (0, ceil_div(x.size, count) * count - x.size))
        mean = self.gather(self.workers.mean(self.shard(padded, (replicated,))), (replicated,))
        return mean[: x.size].reshape(x.shape)


def _axes_by_dimension(x: Any) -> Spec:
    """Returns the mesh axes that each dimension of an array is sharded over."""
    spec = spec_of(x)
    return tuple(tuple(jax.tree.leaves(entry)) for entry in (*spec, *[None] * (x.ndim - len(spec))))
