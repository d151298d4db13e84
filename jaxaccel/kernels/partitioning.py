"""Running native and Pallas code on each device's own shard. XLA gathers all operands of a call that it does not know.

A call names its axes, as an einsum does. Work at different indices of a named axis is independent, so that axis may be
sharded. An axis without a name is whole on each device.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding

from jaxaccel.formats.shards import mesh_axes

Names = tuple[str | None, ...]
"""The name of each axis of one array, or None for an axis that is never sharded."""
Placement = Mapping[str, tuple[Any, ...]]
"""The axes of the mesh that each sharded name is spread over."""
PerDeviceFn = Callable[..., Sequence[jax.Array]]
"""A function of a `Placement`, and then of one device's operands."""


@dataclasses.dataclass(frozen=True)
class Signature:
    """The names of a call's axes.

    Attributes:
      operands: the names in each operand. Axes of one name may differ in size, if the smallest divides the others.
      results: the names in each result. The call sums over the devices of a name that no result has.
      weights: the numbers of the operands that stay where they are, so that the others move to them.
    """

    operands: Sequence[Names]
    results: Sequence[Names]
    weights: Sequence[int] = ()

    def placement(self, mesh: Any, operands: Sequence[Any], results: Sequence[Any] = ()) -> Placement:
        """Returns the placement that follows the weights, then the results, and without those the other operands."""
        sizes = self._sizes(operands)
        by_priority = [(self.operands[number], operands[number]) for number in self.weights]
        if results:
            by_priority += zip(self.results, results, strict=True)
        else:
            by_priority += zip(self.operands, operands, strict=True)
        found: dict[str, tuple[Any, ...]] = {}
        for names, array in by_priority:
            for name, entry in zip(names, getattr(array.sharding, "spec", ()), strict=False):
                taken = [
                    axis for other, axes in found.items() if not self._may_share_axis(name, other) for axis in axes
                ]
                axes = tuple(axis for axis in mesh_axes(entry) if axis not in taken)
                if name and axes and name not in found and sizes[name] % math.prod(map(mesh.shape.get, axes)) == 0:
                    found[name] = axes
        return found

    def rule(self, operands: Sequence[Any], results: Sequence[Any]) -> dict[str, Any]:
        """Returns the arguments of `def_partition` by which shardings pass through the call."""
        sizes = self._sizes(operands)
        replicated: list[str] = []
        compound: dict[str, int] = {}

        def factor(name: str | None, size: int) -> str:
            if name is None:
                replicated.append(f"whole{len(replicated)}")
                return replicated[-1]
            if size == sizes[name]:
                return name
            compound[f"{name}_part{size}"] = size // sizes[name]
            return f"({name} {name}_part{size})"

        def terms(names: Sequence[Names], arrays: Sequence[Any]) -> str:
            pairs = zip(names, arrays, strict=True)
            return ", ".join(" ".join(map(factor, axis_names, array.shape)) for axis_names, array in pairs)

        text = f"{terms(self.operands, operands)} -> {terms(self.results, results)}"
        return {"sharding_rule": text, "need_replication_factors": tuple(replicated), **compound}

    def _may_share_axis(self, name: str | None, other: str) -> bool:
        """Returns whether two names may share an axis of the mesh, as two stacks with separate sums may."""
        is_summed = not any(name in names or other in names for names in self.results)
        return is_summed and not any(name in names and other in names for names in self.operands)

    def _sizes(self, operands: Sequence[Any]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for names, array in zip(self.operands, operands, strict=True):
            for name, size in zip(names, array.shape, strict=True):
                if name:
                    sizes[name] = min(size, sizes.get(name, size))
        return sizes


def row_names(rank: int, rows: int) -> Names:
    """Returns the names of an array's axes, of which the first are rows and the rest are whole."""
    return tuple(f"row{axis}" if axis < rows else None for axis in range(rank))


def spec(names: Names, placement: Placement) -> jax.P:
    """Returns the `PartitionSpec` of an array whose axes have these names."""
    return jax.P(*(placement.get(name) if name else None for name in names))


def by_xla(fn: PerDeviceFn, signature: Signature, *operands: jax.Array) -> Sequence[jax.Array]:
    """Runs `fn` with the shardings that XLA finds. The program must hold a `marker`, and have devices."""

    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        placement = signature.placement(mesh, operands, results)
        in_shardings, out_shardings = (
            tuple(NamedSharding(mesh, spec(names, placement)) for names in side)
            for side in (signature.operands, signature.results)
        )

        def on_one_device(*shards: jax.Array) -> tuple[jax.Array, ...]:
            # XLA asks for this code under the caller's mesh, with operands that have none.
            with jax.sharding.use_abstract_mesh(jax.typeof(shards[0]).sharding.mesh):
                return tuple(fn(placement, *shards))

        return mesh, on_one_device, out_shardings, in_shardings

    # Only its types count, unless there is one device.
    unpartitioned = jax.jit(lambda *operands: tuple(fn({}, *operands)))
    call = custom_partitioning(lambda *operands: unpartitioned(*operands))
    call.def_partition(partition, **signature.rule(operands, unpartitioned.eval_shape(*operands)))
    results: Sequence[jax.Array] = call(*operands)
    return results


def by_types(fn: PerDeviceFn, signature: Signature, mesh: Any, *operands: jax.Array) -> Sequence[jax.Array]:
    """Runs `fn` with the shardings in the operands' types, on a mesh whose axes are all explicit."""
    placement = signature.placement(mesh, list(map(jax.typeof, operands)))
    in_specs, out_specs = (
        tuple(spec(names, placement) for names in side) for side in (signature.operands, signature.results)
    )
    local = jax.shard_map(
        lambda *shards: tuple(fn(placement, *shards)),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=out_specs,
        check_vma=False,
    )
    with jax.sharding.use_abstract_mesh(mesh):
        results: Sequence[jax.Array] = local(*jax.sharding.reshard(operands, in_specs))
    return results


def marker(operands: Sequence[Any]) -> Any:
    """Returns what a primitive keeps among its parameters if XLA may partition it, or else None.

    JAX hands the devices to a lowering only if it finds `custom_partitioning` among the program's jaxprs.
    """
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.abstract_device and mesh.abstract_device.device_kind != jax.devices()[0].device_kind:
        return None  # There are no devices to hand to a lowering for an absent chip.
    # `jit(in_shardings=...)` leaves no mesh on a value, so several devices are reason enough.
    meshes = [jax.typeof(x).sharding.mesh for x in operands]
    has_no_devices = any(not each.empty and each.abstract_device is None for each in (mesh, *meshes))
    is_manual = any(each.manual_axes for each in meshes)
    return _empty_call() if jax.device_count() > 1 and not (is_manual or has_no_devices) else None


@functools.cache
def _empty_call() -> Any:
    identity = custom_partitioning(lambda x: x)
    identity.def_partition(None, sharding_rule="i -> i")
    return jax.make_jaxpr(identity)(jax.ShapeDtypeStruct((1,), "float32"))


def is_left_to_xla(axis_context: Any) -> bool:
    """Returns whether XLA will partition this program for several devices."""
    if hasattr(axis_context, "manual_axes"):
        return not {*axis_context.manual_axes, *axis_context.mesh.manual_axes} >= set(axis_context.mesh.axis_names)
    return bool(getattr(axis_context, "num_devices", 1) > 1)


def can_ask_xla(ctx: Any, marked: Any) -> bool:
    """Returns whether a lowering can use `by_xla`, whose callback needs devices and cannot be exported."""
    module = ctx.module_context
    has_devices = getattr(module.axis_context, "device_assignment", None) is not None
    is_split = is_left_to_xla(module.axis_context)
    return marked is not None and is_split and has_devices and not module.lowering_parameters.for_export
