"""What one device holds of the residuals: a shard of each, and nothing of those that are offloaded to the host.

An argument's sharding, a `shard_map` and the types under an explicit mesh say how a value is split. Under automatic
mesh axes only XLA knows, so it is asked, or for a mesh without devices the partitioner that it would run.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType

from jaxaccel.tape import shardy
from jaxaccel.tape.entries import Value
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.walker import Body, ScanStep, Site, Walker

Splits = tuple[int, ...]
"""Into how many parts each of the last axes is split. So they also fit a slice of a stack, and a stack of slices."""

Address = tuple[int, ...]
"""The `id` of each equation around a value and of the one that makes it, then its number among that one's outputs."""

OPERANDS = 0
"""In an `Address`, it stands for the equation that makes the inputs of the body of a `shard_map`."""


class Storage(NamedTuple):
    """Where a value lies.

    Attributes:
      splits: those that are known without XLA.
      address: by which XLA can be asked for more, or None if there are no more. An argument's is its number.
    """

    splits: Splits = ()
    on_host: bool = False
    address: Address | None = None

    @classmethod
    def of(cls, x: Any, address: Address | None = None) -> "Storage":
        """Returns what a type, a `ShapeDtypeStruct` or an array says of itself."""
        sharding: Any = getattr(x, "sharding", None)
        splits = _splits_between(x.shape, sharding.shard_shape(x.shape)) if jaxprs.is_split(sharding) else ()
        in_host_space = getattr(x, "memory_space", None) == jax.memory.Space.Host
        return cls(splits, in_host_space or getattr(sharding, "memory_kind", None) == "pinned_host", address)

    def split(self, splits: Splits) -> "Storage":
        """Returns it with at least these splits."""
        pairs = itertools.zip_longest(reversed(self.splits), reversed(splits), fillvalue=1)
        return self._replace(splits=tuple(map(max, pairs))[::-1])

    def shard_of(self, value: Value) -> Value:
        splits = ((1,) * len(value.shape) + self.splits)[len(self.splits) :]
        shape = tuple(size // count for size, count in zip(value.shape, splits, strict=True))
        return value._replace(shape=shape, nbytes=value.nbytes // math.prod(splits))


def outside_shard_map(outer: Any, inner: Any, address: Address | None) -> Storage:
    """Returns the storage of an input or output of a `shard_map`, from its types outside and inside."""
    return Storage.of(outer, address).split(_splits_between(outer.shape, inner.shape))


def leaves_axes_to_xla(shard_map: Equation) -> bool:
    return _has_automatic_axes(shard_map.params["mesh"], shard_map.params["newly_manual_axes"])


def completed(
    jaxpr: Any, arguments: Sequence[jax.ShapeDtypeStruct], storages: Sequence[Storage]
) -> tuple[list[Storage], str]:
    """Returns the storages of some values of a jaxpr with XLA's splits, and why some are not known, if so."""
    wanted = {storage.address for storage in storages if storage.address is not None}
    if not wanted or not _is_sharded_by_xla(jaxpr, arguments):
        return list(storages), ""
    try:
        found = _ask_xla(jaxpr, arguments, wanted)
    except Exception as error:  # such as for another platform's kernel; the FLOPs still hold
        reason = str(error).partition("\n")[0]
        return list(storages), f"only XLA knows how some are sharded, and it cannot compile the function here: {reason}"
    why = "" if found.keys() == wanted else "XLA does not say how it shards those that are made inside some operations"
    return [x.split(found[x.address]) if x.address in found else x for x in storages], why


def _splits_between(whole: Sequence[int], shard: Sequence[int]) -> Splits:
    return tuple(size // part if part else 1 for size, part in zip(whole, shard, strict=True))


def _has_automatic_axes(mesh: Any, manual: Collection[str] = ()) -> bool:
    axes = zip(mesh.axis_names, mesh.axis_sizes, mesh.axis_types, strict=True)
    return any(size > 1 and kind == AxisType.Auto and name not in manual for name, size, kind in axes)


def _is_sharded_by_xla(jaxpr: Any, arguments: Sequence[jax.ShapeDtypeStruct]) -> bool:
    """Returns whether anything is split on a mesh with an automatic axis. From there, XLA may split any value."""
    return any(jaxprs.is_split(x) and _has_automatic_axes(x.mesh) for x in named_shardings(jaxpr, arguments))


def is_on_abstract_mesh(arguments: Any) -> bool:
    """Returns whether any of these shapes is on a mesh without devices."""
    return any(isinstance(getattr(x.sharding, "mesh", None), AbstractMesh) for x in jax.tree.leaves(arguments))


def named_shardings(jaxpr: Any, arguments: Sequence[jax.ShapeDtypeStruct]) -> Iterator[jax.NamedSharding]:
    """Yields those that the arguments have and that the function states."""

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


def _ask_xla(jaxpr: Any, arguments: Sequence[Any], wanted: Collection[Address]) -> dict[Address, Splits]:
    """Compiles a jaxpr with the wanted values as further results. Those that cannot be results are left out."""

    def exposed(*inputs: Any) -> tuple[list[Any], dict[Address, Any]]:
        replay = _Replay(wanted)
        replay.note((), inputs)
        return replay.walk(jaxpr, inputs), replay.found

    traced = jax.jit(exposed, keep_unused=True).trace(*arguments)
    if is_on_abstract_mesh(arguments) or not _names_devices(jaxpr, arguments):
        addresses = sorted(traced.out_info[1])
        splits = shardy.Module(traced).result_splits()
        return dict(zip(addresses, splits[len(splits) - len(addresses) :], strict=True))
    _, results = traced.lower().compile().out_info
    return {address: Storage.of(x).splits for address, x in results.items()}


def _names_devices(jaxpr: Any, arguments: Sequence[Any]) -> bool:
    return any(isinstance(x.mesh, jax.sharding.Mesh) for x in named_shardings(jaxpr, arguments))


class _Replay(Walker[Any]):
    """Traces a jaxpr again, and collects the wanted values. A loop or a branch around them is run once, inline."""

    def __init__(self, wanted: Collection[Address], path: Address = ()) -> None:
        self.found: dict[Address, Any] = {}
        self._wanted = wanted
        self._path = path
        self._around = {address[:end] for address in wanted for end in range(1, len(address) - 1)}
        self._equations = {number for address in wanted for number in address[:-1]}

    def note(self, path: Address, values: Sequence[Any]) -> None:
        self.found |= {(*path, i): x for i, x in enumerate(values) if (*path, i) in self._wanted}

    def step(self, eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        outer = self._path
        self._path = *outer, id(eqn)
        results = jaxprs.in_context(super().step)(eqn, inputs)
        self.note(self._path, results)
        self._path = outer
        return results

    def enters(self, site: Site[Any]) -> bool:
        return self._path in self._around and getattr(site.flow, "length", None) != 0

    def sharded(self, value: Any, aval: Any, sharding: Any) -> Any:
        return jax.lax.with_sharding_constraint(value, sharding)

    def scan(self, site: Site[Any], step: ScanStep[Any], carry: list[Any], stacks: list[Any]) -> list[Any]:
        carry, results = step(carry, [x[0] for x in stacks])
        return carry + [None if y is None else jax.lax.broadcast(y, (site.flow.length,)) for y in results]

    def while_loop(self, site: Site[Any], condition: Body[Any], body: Body[Any], carry: list[Any]) -> list[Any]:
        return body(carry)

    def cond(self, site: Site[Any], branches: Sequence[Callable[[], list[Any]]]) -> list[Any]:
        is_counted = [any(id(eqn) in self._equations for eqn in jaxprs.opened(x).eqns) for x in site.flow.branches]
        return branches[is_counted.index(max(is_counted))]()

    def primitive(self, eqn: Equation, inputs: list[Any]) -> list[Any]:
        is_entered = eqn.primitive.name == "shard_map" and self._path in self._around
        return self._map(eqn, inputs, self._path) if is_entered else jaxprs.bind(eqn, inputs)

    def _map(self, eqn: Equation, inputs: list[Any], here: Address) -> list[Any]:
        """Runs a `shard_map` over only some axes. The wanted values leave it stacked, one for each device."""
        params = eqn.params
        manual = params["newly_manual_axes"]

        def body(*inputs: Any) -> tuple[list[Any], dict[Address, Any]]:
            inner = _Replay(self._wanted, here)
            inner.note((*here, OPERANDS), inputs)
            results = inner.walk(params["jaxpr"], inputs)
            return results, {address: x[None] for address, x in inner.found.items()}

        results, found = jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=(list(params["out_specs"]), jax.P(tuple(manual))),
            axis_names=manual,
            check_vma=params["check_vma"],
        )(*inputs)
        self.found |= found
        return list(results)


def is_concrete(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
