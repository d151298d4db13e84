"""Where a value is stored: how it is split over devices, and whether it is offloaded to the host.

An argument's sharding, a `shard_map` and the types under an explicit mesh say how a value is split. Under automatic
mesh axes only XLA knows, and `xla_shards.py` asks it.
"""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType

from jaxaccel.tape.entries import Value
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation

Splits = tuple[int, ...]
"""The number of shards along each of the last axes. Counting from the end makes them fit a stack and its slices."""

Address = tuple[int, ...]
"""Identifies a value: the `id`s of the enclosing equations and of its producer, then its index among the outputs."""

OPERANDS = 0
"""Stands for the producer in the `Address` of an input of the body of a `shard_map`."""


class Storage(NamedTuple):
    """Where a value is stored.

    Attributes:
      splits: the splits that are known without XLA.
      on_host: whether it is in the host's memory.
      address: identifies the value when XLA is asked for further splits, or is None if there can be none. The address
        of an argument is just its index.
    """

    splits: Splits = ()
    on_host: bool = False
    address: Address | None = None

    @classmethod
    def of(cls, x: Any, address: Address | None = None) -> "Storage":
        """Returns the storage that a type, a `ShapeDtypeStruct` or an array declares."""
        sharding: Any = getattr(x, "sharding", None)
        splits = _splits_between(x.shape, sharding.shard_shape(x.shape)) if jaxprs.is_split(sharding) else ()
        in_host_space = getattr(x, "memory_space", None) == jax.memory.Space.Host
        return cls(splits, in_host_space or getattr(sharding, "memory_kind", None) == "pinned_host", address)

    def with_splits(self, splits: Splits) -> "Storage":
        """Returns a copy that has at least these splits."""
        pairs = itertools.zip_longest(reversed(self.splits), reversed(splits), fillvalue=1)
        return self._replace(splits=tuple(map(max, pairs))[::-1])

    def shard_of(self, value: Value) -> Value:
        """Returns `value` with the shape and the size of one device's shard."""
        splits = ((1,) * len(value.shape) + self.splits)[len(self.splits) :]
        shape = tuple(size // count for size, count in zip(value.shape, splits, strict=True))
        return value._replace(shape=shape, nbytes=value.nbytes // math.prod(splits))


def outside_shard_map(outer: Any, inner: Any, address: Address | None) -> Storage:
    """Returns the storage of an input or output of a `shard_map`, from its types outside and inside."""
    return Storage.of(outer, address).with_splits(_splits_between(outer.shape, inner.shape))


def leaves_axes_to_xla(shard_map: Equation) -> bool:
    """Returns whether XLA may split values inside a `shard_map`, over mesh axes that stay automatic."""
    return has_automatic_axes(shard_map.params["mesh"], shard_map.params["newly_manual_axes"])


def _splits_between(whole: Sequence[int], shard: Sequence[int]) -> Splits:
    return tuple(size // shard_size if shard_size else 1 for size, shard_size in zip(whole, shard, strict=True))


def has_automatic_axes(mesh: Any, manual: Collection[str] = ()) -> bool:
    """Returns whether a mesh has an automatic axis of several devices, apart from the `manual` ones."""
    axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
    return any(size > 1 and kind == AxisType.Auto and name not in manual for name, size, kind in axes)


def is_on_abstract_mesh(arguments: Any) -> bool:
    """Returns whether any of these shapes is on a mesh without devices."""
    return any(isinstance(getattr(x.sharding, "mesh", None), AbstractMesh) for x in jax.tree.leaves(arguments))


def named_shardings(jaxpr: Any, arguments: Sequence[jax.ShapeDtypeStruct]) -> Iterator[jax.NamedSharding]:
    """Yields every `NamedSharding` of the arguments, of the jaxpr's constants and in its equations."""

    def shardings() -> Iterator[Any]:
        yield from (x.sharding for x in arguments)
        yield from (x.sharding for x in jaxpr.consts if is_concrete(x))
        for eqn in jaxprs.equations(jaxpr):
            yield from map(eqn.params.get, ("sharding", "out_sharding", "dst_sharding"))
            for name in ("in_shardings", "out_shardings", "devices"):
                yield from eqn.params.get(name) or ()
            if eqn.primitive.name == "shard_map":
                mesh = eqn.params["mesh"]
                yield jax.NamedSharding(mesh, jax.P(mesh.axis_names))

    return (x for x in shardings() if isinstance(x, jax.NamedSharding))


def is_concrete(x: Any) -> bool:
    """Returns whether `x` is a JAX array with values, and not a tracer."""
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
