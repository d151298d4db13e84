"""Asking XLA how it shards the residuals under automatic mesh axes, where no type says so.

The function is compiled with its residuals as further results. For a mesh without devices, only XLA's partitioner runs.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax

from jaxaccel.tape.shardy import PartitionedModule
from jaxaccel.tape.storage import (
    OPERANDS,
    Address,
    Splits,
    Storage,
    has_automatic_axes,
    is_on_abstract_mesh,
    named_shardings,
)
from jaxaccel.tracing import jaxprs
from jaxaccel.tracing.jaxprs import Equation
from jaxaccel.tracing.walker import Body, ScanStep, Site, Walker


def add_xla_splits(
    jaxpr: Any, arguments: Sequence[jax.ShapeDtypeStruct], storages: Sequence[Storage]
) -> tuple[list[Storage], str]:
    """Completes the storages of some values of a jaxpr with the splits that XLA chooses.

    Returns:
      The storages, and the reason why some splits stay unknown, which is empty if none does.
    """
    wanted = {storage.address for storage in storages if storage.address is not None}
    if not wanted or not _is_sharded_by_xla(jaxpr, arguments):
        return list(storages), ""
    try:
        splits = _ask_xla(jaxpr, arguments, wanted)
    except Exception as error:  # such as for another platform's kernel; the FLOPs still hold
        reason = str(error).partition("\n")[0]
        return list(storages), f"only XLA knows how some are sharded, and it cannot compile the function here: {reason}"
    completed = [x.with_splits(splits[x.address]) if x.address in splits else x for x in storages]
    if splits.keys() != wanted:
        return completed, "XLA does not say how it shards those that are made inside some operations"
    return completed, ""


def _is_sharded_by_xla(jaxpr: Any, arguments: Sequence[jax.ShapeDtypeStruct]) -> bool:
    """Returns whether anything is split on a mesh with an automatic axis. From there, XLA may split any value."""
    return any(jaxprs.is_split(x) and has_automatic_axes(x.mesh) for x in named_shardings(jaxpr, arguments))


def _ask_xla(jaxpr: Any, arguments: Sequence[Any], wanted: Collection[Address]) -> dict[Address, Splits]:
    """Compiles a jaxpr with the wanted values as further results. Those that cannot be results are left out."""

    def exposed(*inputs: Any) -> tuple[list[Any], dict[Address, Any]]:
        collector = _ValueCollector(wanted)
        collector.collect((), inputs)
        return collector.walk(jaxpr, inputs), collector.values

    traced = jax.jit(exposed, keep_unused=True).trace(*arguments)
    if is_on_abstract_mesh(arguments) or not _has_concrete_mesh(jaxpr, arguments):
        addresses = sorted(traced.out_info[1])
        splits = PartitionedModule(traced).result_splits()
        return dict(zip(addresses, splits[len(splits) - len(addresses) :], strict=True))
    _, results = traced.lower().compile().out_info
    return {address: Storage.of(x).splits for address, x in results.items()}


def _has_concrete_mesh(jaxpr: Any, arguments: Sequence[Any]) -> bool:
    return any(isinstance(x.mesh, jax.sharding.Mesh) for x in named_shardings(jaxpr, arguments))


class _ValueCollector(Walker[Any]):
    """Traces a jaxpr again, and collects the wanted values. A loop or a branch around them is run once, inline."""

    def __init__(self, wanted: Collection[Address], path: Address = ()) -> None:
        self.values: dict[Address, Any] = {}
        self._wanted = wanted
        self._path = path
        self._enclosing = {address[:end] for address in wanted for end in range(1, len(address) - 1)}
        self._equations = {number for address in wanted for number in address[:-1]}

    def collect(self, path: Address, values: Sequence[Any]) -> None:
        self.values |= {(*path, i): x for i, x in enumerate(values) if (*path, i) in self._wanted}

    def step(self, eqn: Equation, inputs: list[Any]) -> Sequence[Any]:
        outer = self._path
        self._path = *outer, id(eqn)
        results = jaxprs.in_context(super().step)(eqn, inputs)
        self.collect(self._path, results)
        self._path = outer
        return results

    def enters(self, site: Site[Any]) -> bool:
        return self._path in self._enclosing and getattr(site.flow, "length", None) != 0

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
        is_entered = eqn.primitive.name == "shard_map" and self._path in self._enclosing
        return self._run_shard_map(eqn, inputs, self._path) if is_entered else jaxprs.bind(eqn, inputs)

    def _run_shard_map(self, eqn: Equation, inputs: list[Any], path: Address) -> list[Any]:
        """Runs a `shard_map` over only some mesh axes. The wanted values leave it stacked, one for each device."""
        params = eqn.params
        manual = params["newly_manual_axes"]

        def body(*inputs: Any) -> tuple[list[Any], dict[Address, Any]]:
            inner = _ValueCollector(self._wanted, path)
            inner.collect((*path, OPERANDS), inputs)
            results = inner.walk(params["jaxpr"], inputs)
            return results, {address: x[None] for address, x in inner.values.items()}

        results, values = jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=(list(params["out_specs"]), jax.P(tuple(manual))),
            axis_names=manual,
            check_vma=params["check_vma"],
        )(*inputs)
        self.values |= values
        return list(results)
